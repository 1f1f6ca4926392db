"""The keeper: the parent of every job, because only a parent learns an exit status.

It has no policy. It runs from an archive that the daemon builds of this folder and `SHARED_MODULES`,
on the standard library alone. It imports `typing` only for the type checker, as each fork copies its memory.
Its link carries JSON lines with an `op`, and changes only by addition.

A *child* is a process that the keeper forks and follows. A daemon or keeper of an older release depends on the words
of the link, the journal and the snapshot, so some of those differ from the code's:

    task, tasks     a child, and the children; never the element of an array
    drain, drained  close a child's output, and whether it is closed; nothing to do with draining a node
    hold            the offset that a child's attached reader has reached; nothing to do with a held job
    held_leftovers  processes that outlived a child had to wait for that reader
    holds_cgroups   the keeper's presence keeps the jobs' cgroups in being

From the daemon:

    attach   `epoch`: drop older links, and answer with `state`. With `holds_cgroups`, stay until every
             exit is recorded: systemd would remove the empty scope, and with it the jobs' OOM counts.
             `caps` has the bytes to leave free, and those for the logs of each user and of all
    launch   start child `id`, unless it is known already; answered by `task`. In probation the keeper
             may be older than the daemon, which must hold back a launch whose fields it would ignore. The
             answer may wait for `patience` seconds, so that a short child takes one report and not two
    adopt    watch a process that the journal has lost; answered by `task`
    report   answer with `task`
    watch    answer with `output` once the log `id` has grown beyond `end`
    hold     the attached reader of child `id` has reached `offset`
    socket   keep the listener that comes with this message for `address`; with none, close it
    drain    flush and close the output of a child that has ended, and answer with `task`; `killed` says that
             the daemon had to kill its leftovers
    forget   the daemon has recorded the end of child `id`; with `logs`, delete those too
    input    write `data` at `offset` of the child's stdin, and perhaps `close` it; answered by `input`
    resize   set the size of the child's `terminal`
    upgrade  exec the archive that comes with this message
    release  exit as soon as no child runs

From the keeper:

    state    who it is, the ids that are `running`, a report on each child that has `ended`, when each
             became `ready`, and its `sockets`
    no_room  the launch of `id` was dropped, and `why`: the keeper cannot write its files
    ready    child `id` has sent READY=1
    task     a report, sent whenever a child starts or ends, with the `end` of its own log and the bytes `kept`
    output   see `watch`; with `gap`, the log has lost output up to that offset, and cannot show it yet
    input    the `offset` that stdin has reached, and whether it is `closed`
"""

PROTOCOL = 1
# What a launch may ask for that the first release's keeper would ignore. PROTOCOL cannot say so: a daemon
# refuses a keeper with a higher one.
ABILITIES = ("rlimits", "runs", "append", "folders")
SOCKET_NAME = "keeper.sock"
SHARED_MODULES = ("__init__", "frames", "linux", "stderr")
