"""The front: the one pid that a shell, a container or systemd watches.

The first release's front keeps its code until a restart, so the protocol changes only by addition. Daemons
share one socket to it, on which they send JSON packets with an `op` and their `pid`:

    candidate   I am a successor that `parent` started
    serving     the first daemon is up
    alive       restart me if I am silent for more than `within` seconds
    promote     my generation is applied, so I am the daemon instead of `parent`
    reopens     SIGUSR2 makes me reopen the log; it would kill a daemon of the first release
    reopen      I have reopened the log, and so should you
    stopping    do not restart me, and exit with `status`
    upgrade     exec `python` on the archive that comes with this, whose `identity` is its version and digest
    listener    the RPC socket was deleted, and its successor comes with this
    mend        take the locks and write the pidfile anew, where they were deleted

The front never writes there, so the socket turns readable only when the front dies. Each SIGHUP becomes
a byte in a second pipe, which only an idle daemon reads: one that arrives in mid-handoff, or between a
crash and the restart, waits there.
"""

PROTOCOL = 1
