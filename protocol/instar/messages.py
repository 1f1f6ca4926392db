"""The objects of the `io.instar` interface. On the wire their fields are in camelCase.

Replies ignore fields that they do not know, so an old client can read a newer daemon. Requests refuse
them, so an old daemon never ignores a limit. Times named `..._at` are Unix time. Arguments,
environments and paths are wire text: see `instar.text`. `Reply`, `Request`, `LimitsRequest` and `Nothing`
are private.

The string below a request's field documents it in the clients, where `make interface` makes it a keyword.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from instar._units import MAX_BYTES, MAX_INSTANCES, MAX_RETRIES, MAX_SECONDS

ACTIVE_STATES = ("queued", "starting", "running", "suspended", "stopping")
FINAL_STATES = ("succeeded", "failed", "cancelled", "timeout", "oom", "lost")


_Seconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
_Name = Annotated[str, Meta(min_length=1, max_length=256)]
_Signal = Annotated[int, Meta(ge=1, le=64)]
_Count = Annotated[int, Meta(ge=0, le=MAX_BYTES)]
_Text = Annotated[str, "wire text"]  # The clients also take bytes or a path for it.
_Amount = Annotated[str, "amount"]  # The clients also take a number for it.
_Value = Annotated[str, "value"]  # The clients take either of those for it.
_Script = Annotated[bytes, "script"]  # The clients also take a string for it.
_Labels = Annotated[dict[_Name, Annotated[str, Meta(max_length=1024)]], Meta(max_length=64)]
_Ids = Annotated[list[_Name], Meta(max_length=1000)]
_Gpus = Annotated[int, Meta(ge=0, le=4096)]
_Retries = Annotated[int, Meta(ge=0, le=MAX_RETRIES)]
_Moment = Annotated[float, Meta(ge=0, le=1e10)]
_Inherited = Annotated[list[Literal["rlimits", "groups", "nice"]], Meta(max_length=16)]


class Reply(Struct, rename="camel"):
    pass


class Request(Struct, rename="camel", forbid_unknown_fields=True):
    pass


class Usage(Reply):
    """What a job has used. A field is null where the cgroup backend cannot measure it."""

    cpu_seconds: float | None = None
    memory_bytes: int | None = None
    cache_bytes: int | None = None
    peak_memory_bytes: int | None = None
    read_bytes: int | None = None
    write_bytes: int | None = None
    oom_kills: int | None = None


class Limits(Reply):
    """What the kernel holds a job to. Null is no limit."""

    memory_bytes: int | None = None
    swap_bytes: int | None = None
    cpus: float | None = None
    cpuset: str | None = None
    max_pids: int | None = None
    denied_devices: list[str] | None = None


class ArraySummary(Reply):
    """limit tasks run at once. counts has the tasks by state; running includes starting and stopping. GetJob and
    ListJobs give reached: how many of the indices, in their order, have had their turn."""

    indices: str
    limit: int
    tasks: int
    counts: dict[str, int]
    numbered: bool = False
    reached: int | None = None


class StepShare(Reply):
    """What a step has of its job. gpuPositions count from 0 among the job's GPUs."""

    cpus: float
    memory_bytes: int
    gpu_positions: list[int]


class HookResult(Reply):
    """outcome is accepted, rejected, timeout, crashed or lost."""

    event: str
    name: str
    outcome: str
    message: str | None = None


class Job(Reply):
    """state is queued, starting, running, suspended or stopping, and at the end succeeded, failed,
    cancelled, timeout, oom or lost. reason says in plain words why it waits or why it ended. output
    and error are the files that take its stdout and stderr.

    An array has array. Its tasks have parent and arrayIndex, and a step has parent alone. processes is
    the number that were frozen, while it is suspended. elapsedSeconds is how long it has run, by the monotonic
    clock and without suspensions. killedLeftovers counts the processes that were killed after the main one had
    exited. rlimits has those that were chosen for it.

    run counts from 1, and the process, the exit and the usage are that run's. A job that waits only for room has a
    position in the queue, from 1. expectedStartAt follows from the time limits, and is null where those do not tell.
    With script, command starts with the script's name. variables has a task's values from sweep and each.

    number is that of a task of a numbered array. GetJob and ListJobs give steps: how many it has had, from ID.1 on.
    With notify, its user is told when it ends; a task is told of through its array."""

    id: str
    name: str
    user: str
    uid: int
    state: str
    command: list[str]
    labels: dict[str, str]
    submitted_at: float
    limits: Limits
    usage: Usage
    reason: str | None = None
    cwd: str | None = None
    output: str | None = None
    error: str | None = None
    time_seconds: float | None = None
    pid: int | None = None
    cgroup: str | None = None
    exit_code: int | None = None
    signal: int | None = None
    started_at: float | None = None
    finished_at: float | None = None
    dropped_output_bytes: int | None = None
    priority: int = 0
    gpus: int = 0
    gpu_devices: list[str] = []
    after_any: list[str] = []
    after_ok: list[str] = []
    warn_signal: int | None = None
    warn_seconds: float | None = None
    array: ArraySummary | None = None
    parent: str | None = None
    array_index: int | None = None
    processes: int | None = None
    suspended_seconds: float = 0.0
    hooks: list[HookResult] = []
    service: str | None = None
    service_index: int | None = None
    nodes: str | None = None
    rank: int | None = None
    elapsed_seconds: float | None = None
    killed_leftovers: int = 0
    rlimits: dict[str, str] = {}
    run: int = 1
    position: int | None = None
    expected_start_at: float | None = None
    retries: int = 0
    retry_delay_seconds: float = 0.0
    preemptible: bool = False
    held_by: str | None = None
    begin_at: float | None = None
    after_fail: list[str] = []
    warn_to: str = "main"
    append: bool = False
    script: bool = False
    terminal: bool = False
    variables: dict[str, str] = {}
    schedule: str | None = None
    number: int | None = None
    steps: int | None = None
    share: StepShare | None = None
    notify: bool = False


class Schedule(Reply):
    """nextAt is its next slot. lastId is the job that it submitted last, at lastAt, and lastState that job's state.
    skipped counts the slots since then that found it unfinished."""

    name: str
    cron: str
    timezone: str
    next_at: float | None = None
    last_at: float | None = None
    last_id: str | None = None
    last_state: str | None = None
    skipped: int = 0


class Instance(Reply):
    """state is waiting, starting, running, suspended, stopping, backoff, exited or failed. id is its job's,
    or that of the last one. startedMonotonic is its start by the node's monotonic clock. recentRestarts counts
    the restarts in a row, as max_restarts does, and is 0 once it has been up for restart_window. port is its own,
    behind a proxy."""

    index: int
    state: str
    restarts: int
    id: str | None = None
    pid: int | None = None
    started_at: float | None = None
    reason: str | None = None
    started_monotonic: float | None = None
    recent_restarts: int = 0
    port: int | None = None


class DeployProgress(Reply):
    """How many instances of the release that is being deployed are ready."""

    release: int
    ready: int
    wanted: int


class Service(Reply):
    """state is deploying, stopped, or that of the instance that is worst off. cwd is resolved. release is the
    live one's number, proxy is http or tcp, and proxyId is the job of that HAProxy."""

    name: str
    state: str
    wanted: int
    ready: int
    instances: list[Instance]
    listen: list[str]
    cwd: str | None = None
    reason: str | None = None
    release: int | None = None
    proxy: str | None = None
    proxy_id: str | None = None
    warnings: list[str] = []
    deploy: DeployProgress | None = None


class ServiceRelease(Reply):
    """What a deploy did to a service. action is boot, reconfigure, restart, start, scale, rollback, watch or unknown,
    and user is "-" where nobody called. changes names keys, and cwd is resolved. verdict is pending, applied,
    rolled_back, or taken_back for one that was applied until a rollback."""

    number: int
    user: str
    action: str
    changes: list[str]
    verdict: str
    is_live: bool
    at: float | None = None
    cwd: str | None = None
    message: str | None = None


class ServiceEvent(Reply):
    """what is deploying, canary, applied or rolled_back for a deploy; taken_back for a release; ready, not_ready or
    stopped for the service; waiting, restarting, unhealthy, ended, gave_up or drain_expired for an instance;
    proxy_ended; or warning."""

    name: str
    what: str
    message: str | None = None
    release: int | None = None


class NodeEvent(Reply):
    """what is drained or undrained, and message says by whom."""

    what: str
    message: str


class Change(Reply):
    """kind is added, removed or changed, and secret values read "***". For what happens to a service, kind
    is start, replace, update or stop, and new says why."""

    kind: str
    key: str
    old: str | None = None
    new: str | None = None


class Attempt(Reply):
    """A start or a reconfigure. trigger is start, restart, rpc or sighup; verdict is pending, applied
    or rolled_back; generation is the one in force after it. user is "-" where nobody called, and reason
    is one word for the cause of a rollback."""

    id: int
    started_at: float
    user: str
    trigger: str
    verdict: str
    generation: int
    changes: list[Change]
    phase: str | None = None
    reason: str | None = None
    message: str | None = None
    duration_seconds: float | None = None
    pause_seconds: float | None = None


class Event(Reply):
    """type is job, reconfigure, service or node, and names the field that is set. Skip types that you do not know."""

    cursor: int
    type: str
    at: float
    job: Job | None = None
    reconfigure: Attempt | None = None
    service: ServiceEvent | None = None
    node: NodeEvent | None = None


class CgroupStatus(Reply):
    backend: str
    root: str | None
    controllers: list[str]


class Resources(Reply):
    cpus: float
    memory_bytes: int
    gpus: int = 0


class Status(Reply):
    """jobs counts those not yet pruned, by state. drained says who drained the node and why, or is null.
    problems says in plain words what delays or refuses work just now. frontIsOld means that the front does not run
    the daemon's code. The default and the maximum of a job's time are null if they are unlimited."""

    generation: int
    pid: int
    front_pid: int
    keeper_pid: int | None
    version: str
    front_version: str
    keeper_version: str | None
    plugins: list[str]
    cgroup: CgroupStatus
    jobs: dict[str, int]
    total: Resources
    free: Resources
    cursor: int
    drained: str | None = None
    problems: list[str] = []
    front_is_old: bool = False
    default_time_seconds: float | None = None
    max_time_seconds: float | None = None


class GpuLoad(Reply):
    """job and user are those that run on it, and service is the one that has reserved it. busy is the share of the
    time in which it worked, from 0 to 1. That and the memory are null where its driver does not tell."""

    device: str
    job: str | None = None
    user: str | None = None
    service: str | None = None
    busy: float | None = None
    used_memory_bytes: int | None = None
    memory_bytes: int | None = None


class Load(Reply):
    """The whole host, with what runs outside instar, and the GPUs that can be booked. cpuSeconds is the work of all
    CPUs since the boot: its growth between two calls, over that of nowMonotonic, is how many were busy."""

    host: str
    now_monotonic: float
    cpus: int
    cpu_seconds: float
    memory_bytes: int
    used_memory_bytes: int
    gpus: list[GpuLoad]


class Nothing(Request):
    pass


class LimitsRequest(Request, kw_only=True):
    priority: Annotated[int, Meta(ge=-(10**6), le=10**6)] | None = None
    """Higher starts first. Only admins raise it."""
    time_seconds: _Seconds | None = None
    """End the job once it has run this long."""
    unlimited_time: bool = False
    """Have no time limit, whatever the node's default."""
    memory_bytes: _Count | None = None
    """The memory to book, and to hold the job to."""
    swap_bytes: _Count | None = None
    """The swap that it may use on top of its memory limit."""
    cpus: Annotated[float, Meta(ge=0.01, le=1e6)] | None = None
    """The CPUs to book, and to cap it to. Fractions work too."""
    cpuset: _Name | None = None
    """Run on these CPUs only, as in "0-3,8"."""
    max_pids: Annotated[int, Meta(ge=1, le=4194304)] | None = None
    """The most processes and threads that it may have."""


class Terminal(Request):
    rows: Annotated[int, Meta(ge=0, le=65535)]
    columns: Annotated[int, Meta(ge=0, le=65535)]


class Part(Request):
    """Makes a job this node's part of one on several nodes, whose names have commas between. It is booked at
    once or refused, runs its prolog, and then waits up to holdSeconds for Release. Its name serves as an id."""

    nodes: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.:@,-]+\Z", max_length=100_000)]
    hold_seconds: Annotated[float, Meta(gt=0, le=3600)] = 60.0


class Share(Request):
    """What a step books of its job. It is held to the job's limits alone."""

    cpus: Annotated[float, Meta(ge=0, le=1e6)] = 0.0
    memory_bytes: _Count = 0
    gpus: _Gpus = 0


class Axis(Request):
    """A variable of a sweep. The last changes fastest."""

    name: _Name
    values: list[_Value]


class SubmitRequest(LimitsRequest):
    """Queue a job. Sending the same key again returns the same id and starts nothing. env is laid
    over baseEnv, which may differ between two such calls. With stdin or terminal, it reads what Input sends.
    With attached, it waits for an attached Logs call rather than rotate its log past it. inherit names what
    it takes from the calling process in place of a fixed default: rlimits, groups or nice. rlimits chooses
    some, as in {"nofile": "65536", "stack": "32M:unlimited"}."""

    command: Annotated[list[_Text], Meta(min_length=1)]
    """The program and its arguments. No shell reads them."""
    name: _Name | None = None
    """By default, the program's name."""
    labels: _Labels = {}
    """Names and values to find the job by."""
    key: _Name | None = None
    """A retry key: the same key returns the same id, and starts nothing."""
    cwd: _Text | None = None
    """An absolute path. By default, its user's home."""
    env: dict[_Text, _Text] = {}
    """Variables to set, over the defaults and `base_env`."""
    base_env: dict[_Text, _Text] = {}
    """An environment to start from. It may differ between two calls with one key."""
    umask: Annotated[int, Meta(ge=0, le=0o777)] = 0o022
    """By default, 0o022."""
    user: _Name | None = None
    """Run it as this user. For admins only."""
    output: _Text | None = None
    """A file for stdout, in place of its log. %j is the id, and %a the array index."""
    error: _Text | None = None
    """The same for stderr. By default, it goes with `output`."""
    nice: Annotated[int, Meta(ge=-20, le=19)] = 0
    """By default, 0. Less is for admins only."""
    gpus: _Gpus | None = None
    """How many GPUs to book."""
    array: Annotated[str, Meta(max_length=4096)] | None = None
    """Run a task for each of these indices, as in "0-999%16", "1,5,7" or "0-100:10". With `sweep` or `each`, "%4"
    is enough."""
    after_any: _Ids = []
    """Start once these jobs have ended."""
    after_ok: _Ids = []
    """Start once these jobs have succeeded, and be cancelled if one does not."""
    in_job: _Name | None = None
    """Run as a step of that job, inside its cgroup and limits."""
    now: bool = False
    """Start at once, or be refused."""
    warn_signal: _Signal | None = None
    """The signal that warns it of its time limit."""
    warn_seconds: _Seconds | None = None
    """How long before the time limit to send `warn_signal`."""
    part: Part | None = None
    """Make it this node's part of a job on several nodes."""
    attached: bool = False
    """Make it wait for an attached reader of its log, rather than rotate unread output away."""
    stdin: bool = False
    """Give it a stdin to write to, in place of /dev/null."""
    terminal: Terminal | None = None
    """Give it a terminal of this size."""
    inherit: _Inherited = []
    """What it takes from the calling process, in place of a fixed default."""
    rlimits: Annotated[dict[str, _Amount], Meta(max_length=16)] = {}
    """Resource limits, as in {"nofile": "65536", "stack": "32M:unlimited"}."""
    as_service: _Name | None = None
    """Run it with the user, live cwd, environment and umask of this service. For admins only."""
    script: _Script | None = None
    """The text of a script, up to 1 MiB, to run a copy of. `command` then has its name and its arguments."""
    append: bool = False
    """Do not truncate `output` and `error`. Later runs never do."""
    retries: _Retries = 0
    """Run it again up to this many times, after failed, oom or lost."""
    retry_delay_seconds: _Seconds = 0.0
    """How long to wait before each retry."""
    preemptible: bool = False
    """Let a job of higher priority stop it. It goes back to the queue, at no cost in retries."""
    warn_to: Literal["main", "all", "steps"] = "main"
    """Who gets `warn_signal`: its main process, all of its processes, or those of its steps."""
    begin_at: _Moment | None = None
    """Start no sooner than this Unix time."""
    begin_seconds: _Seconds | None = None
    """Start no sooner than this long from now."""
    hold: bool = False
    """Keep it from starting until `unhold`."""
    after_fail: _Ids = []
    """Start once these jobs have ended without success, and be cancelled if one succeeds."""
    sweep: Annotated[list[Axis], Meta(max_length=32)] = []
    """Run a task for each combination of these values. It gets {NAME} in the command, and the variable NAME."""
    each: list[_Value] | None = None
    """Run a task for each of these items. It gets {} in the command, and the variable INSTAR_ITEM."""
    run_env: dict[_Text, _Text] = {}
    """Variables for each run to fill in, as in "%{index}". One that comes out empty is unset. They outlive the job,
    so they are no place for secrets."""
    make_folders: bool = False
    """Make the folders of `output` and `error` if they are missing."""
    numbered: bool = False
    """Set a job number aside for each task of the array: those after its own, and its own for the last."""
    share: Share | None = None
    """For a step: wait until its job's other steps leave this much, and book it."""
    notify: bool = False
    """Tell its user when it ends, once for an array. It is refused where no plugin would."""


class RerunRequest(LimitsRequest):
    """Queue a new job like a finished one. Fields that are left out are as they were, but it waits for nothing that
    the first did. The same key returns the same id."""

    id: _Name
    failed: bool = False
    """Only what did not succeed. Of an array, that is those tasks."""
    key: _Name | None = None
    """A retry key: the same key returns the same id, and starts nothing."""
    name: _Name | None = None
    """Another name."""
    labels: _Labels = {}
    """Labels to add."""
    cwd: _Text | None = None
    """Another directory, as an absolute path."""
    env: dict[_Text, _Text] = {}
    """Variables to set, over those that it had."""
    base_env: dict[_Text, _Text] = {}
    """The environment to start from if its own is no longer kept."""
    output: _Text | None = None
    """Another file for stdout."""
    error: _Text | None = None
    """Another file for stderr."""
    append: bool | None = None
    """Whether to keep what is in those files."""
    nice: Annotated[int, Meta(ge=-20, le=19)] | None = None
    """Another niceness."""
    inherit: _Inherited = []
    """What it takes from the calling process, in place of a fixed default."""
    rlimits: Annotated[dict[str, _Amount], Meta(max_length=16)] = {}
    """Resource limits, over those that it had."""
    gpus: _Gpus | None = None
    """How many GPUs to book."""
    array: Annotated[str, Meta(max_length=4096)] | None = None
    """Other indices, or how many tasks run at once, as in "%4"."""
    warn_signal: _Signal | None = None
    """The signal that warns it of its time limit."""
    warn_seconds: _Seconds | None = None
    """How long before the time limit to send `warn_signal`."""
    warn_to: Literal["main", "all", "steps"] | None = None
    """Who gets `warn_signal`."""
    retries: _Retries | None = None
    """Run it again up to this many times, after failed, oom or lost."""
    retry_delay_seconds: _Seconds | None = None
    """How long to wait before each retry."""
    preemptible: bool | None = None
    """Whether a job of higher priority may stop it."""
    begin_at: _Moment | None = None
    """Start no sooner than this Unix time."""
    begin_seconds: _Seconds | None = None
    """Start no sooner than this long from now."""
    hold: bool = False
    """Keep it from starting until `unhold`."""
    after_any: _Ids = []
    """Start once these jobs have ended."""
    after_ok: _Ids = []
    """Start once these jobs have succeeded."""
    after_fail: _Ids = []
    """Start once these jobs have ended without success."""
    now: bool = False
    """Start at once, or be refused."""
    notify: bool | None = None
    """Whether to tell its user when it ends."""


class Submitted(Reply):
    """warnings says how the job will differ from the same command in the caller's shell."""

    id: str
    warnings: list[str] = []


class ReleaseRequest(Request):
    """Start a part that is held. Returns once it runs."""

    id: _Name
    rank: Annotated[int, Meta(ge=0, le=100_000)]


class JobRequest(Request):
    id: _Name


class JobReply(Reply):
    job: Job


class ListJobsRequest(Request):
    """A page of jobs, oldest first: the unfinished ones, unless all or states is given. Pass a reply's
    next as after to get the following page. An array stands for its tasks; tasks adds those that have
    left the queue."""

    all: bool = False
    """Finished jobs too."""
    states: Annotated[list[str], Meta(max_length=32)] = []
    """Only jobs in these states."""
    user: _Name | None = None
    """Only the jobs of this user name or uid."""
    labels: Annotated[dict[str, str], Meta(max_length=64)] = {}
    """Only jobs that have all of these labels."""
    after: _Name | None = None
    """The `next` of the page before."""
    limit: Annotated[int, Meta(ge=1, le=1000)] = 200
    """The most jobs in the page: 200 by default, and up to 1,000."""
    tasks: bool = False
    """An array's tasks too, once they have left the queue."""
    name: _Name | None = None
    """Only jobs of this name."""
    ids: _Ids = []
    """Only these, in this order, finished or not. "12_[3-7]" stands for those tasks, started or not."""
    controllable: bool = False
    """Only jobs that the caller may cancel."""
    since_at: _Moment | None = None
    """Of the finished jobs, only those that ended at this Unix time or later."""


class Runs(Reply):
    """The job as each of its last 100 runs ended, oldest first, and then as it is."""

    runs: list[Job]


class RequeueRequest(Request):
    """Stop the run of an unfinished job as Cancel does, and queue it for another under the same id. Of an array, that
    is each task that has started. Returns at once. The same key requeues only once."""

    id: _Name
    grace_seconds: _Seconds | None = None
    """The time between SIGTERM and SIGKILL. By default, jobs.grace in the config."""
    hold: bool = False
    """Keep the next run from starting until `unhold`."""
    key: _Name | None = None
    """A retry key: the same key requeues only once."""


class StartScheduleRequest(Request):
    """Submit a schedule's job now. The same key returns the same id."""

    name: _Name
    key: _Name | None = None
    """A retry key: the same key returns the same id, and starts nothing."""


class Schedules(Reply):
    schedules: list[Schedule]


class JobPage(Reply):
    jobs: list[Job]
    cursor: int
    next: str | None = None


class CancelRequest(Request):
    """Send SIGTERM to every process of a job, and SIGKILL after the grace. Returns at once. With hangUp, SIGHUP
    follows the SIGTERM, which an interactive shell ignores."""

    id: _Name
    grace_seconds: _Seconds | None = None
    """The time between SIGTERM and SIGKILL. By default, jobs.grace in the config."""
    hang_up: bool = False
    """Send SIGHUP after the SIGTERM, which an interactive shell ignores."""


class SignalRequest(Request):
    """Signal a job's main process, or all of them. The same key signals only once."""

    id: _Name
    signal: _Signal
    all: bool = False
    """Signal every process of the job."""
    key: _Name | None = None
    """A retry key: the same key signals only once."""


class UpdateRequest(LimitsRequest):
    """Change the limits of an unfinished job. Fields that are left out stay as they are."""

    id: _Name
    array_limit: Annotated[int, Meta(ge=1, le=9_999_999)] | None = None
    """How many tasks of an array run at once. A lower number stops none."""
    name: _Name | None = None
    """Another name."""


class PruneRequest(Request):
    """Delete finished jobs and their logs: those with these ids, or all that ended at least olderThanSeconds ago.
    That is everyone's for admins, else the caller's."""

    ids: Annotated[list[_Name], Meta(max_length=1000)] = []
    """Jobs or arrays that have finished."""
    older_than_seconds: _Seconds | None = None
    """All that ended at least this long ago. 0 is all."""
    user: _Name | None = None
    """With `older_than_seconds`, only the jobs of this user name or uid."""


class Pruned(Reply):
    jobs: int


class Suspended(Reply):
    job: Job
    processes: int


class ResumeRequest(Request):
    """Run the preresume hooks, and thaw the job if all accept. With the vote that VoteResume gave, thaw
    it without running them again. force skips them, and is for admins."""

    id: _Name
    force: bool = False
    """Skip the hooks. For admins only."""
    vote: _Name | None = None
    """An earlier vote, which stands in for running the hooks again."""
    key: _Name | None = None
    """A retry key: the same key returns the same verdict."""


class VoteRequest(Request):
    """Run the preresume hooks, and leave the job suspended."""

    id: _Name
    key: _Name | None = None
    """A retry key: the same key returns the same verdict."""


class Vote(Reply):
    vote: str
    expires_seconds: float


class InputRequest(Request):
    """Write to a job's stdin. data is base64, and starts at offset in the whole input, so sending it
    again writes nothing twice. close ends the input once all of data is written."""

    id: _Name
    offset: _Count = 0
    """Where `data` starts in the whole input, so that sending it again writes nothing twice."""
    data: Annotated[bytes, Meta(max_length=65536)] = b""
    """Up to 64 KiB."""
    close: bool = False
    """End the input once all of `data` is written."""
    terminal: Terminal | None = None
    """A new size for the job's terminal."""


class InputTaken(Reply):
    """Go on from offset, which may be short of the end of data."""

    offset: int
    closed: bool


class DrainRequest(Request):
    """Start no more jobs. With wait, return once none runs."""

    reason: _Name | None = None
    """Shown for each job that waits."""
    wait: bool = False
    """Return only once no job runs."""


class Drained(Reply):
    jobs_left: int


class Process(Reply):
    pid: int
    parent_pid: int
    state: str
    name: str


class Processes(Reply):
    processes: list[Process]


class UsageRequest(Request):
    """Sum the jobs that finished in the last sinceSeconds: everyone's for admins, else the caller's."""

    since_seconds: _Seconds | None = None
    """Only jobs that finished this recently."""
    by: Literal["user", "name", "state"] = "user"
    """What each row stands for. By default, a user."""


class UsageRow(Reply):
    """jobs counts each run. gpuSeconds is how long GPUs were booked, times their number."""

    key: str
    jobs: int
    wall_seconds: float
    cpu_seconds: float
    peak_memory_bytes: int
    read_bytes: int
    write_bytes: int
    oom_kills: int
    gpu_seconds: float = 0.0


class UsageReport(Reply):
    rows: list[UsageRow]


class Finding(Reply):
    """level is ok, warning or error."""

    subject: str
    level: str
    message: str


class Diagnosis(Reply):
    findings: list[Finding]


class LogsRequest(Request):
    """A job's output from the cursor on: all of it with more, one chunk without. id may be a service or
    an instance. Without a cursor, tail starts that many lines from the end. With timestamps, what was written
    at different times comes in different chunks."""

    id: _Name
    stream: Literal["stdout", "stderr", "both"] = "stdout"
    """By default, stdout."""
    follow: bool = False
    """Go on until the job ends."""
    cursor: Annotated[str, Meta(min_length=1, max_length=4096)] | None = None
    """Go on after the chunk that had this cursor."""
    tail: _Count | None = None
    """Without a cursor, start this many lines from the end."""
    since_at: Annotated[float, Meta(ge=0)] | None = None
    """Start at this Unix time."""
    timestamps: bool = False
    """Put what was written at different times in different chunks."""
    attached: bool = False
    """Be the reader that an attached job waits for."""
    until_at: Annotated[float, Meta(ge=0)] | None = None
    """End at this Unix time, also when following."""
    also: Annotated[list[_Name], Meta(max_length=63)] = []
    """More jobs, services or instances, merged with `id` in time order. `tail` counts for each."""
    contains: Annotated[_Text, Meta(min_length=1, max_length=1024)] | None = None
    """Only the lines that hold this plain text. `tail` counts those."""
    run: Annotated[int, Meta(ge=1, le=MAX_BYTES)] | None = None
    """Only this run of a job. By default, all."""


class LogChunk(Reply):
    """data is base64. It is empty at the end of the output, and with gap, which stands where output is
    missing; reason then says why. A stream that goes on may send an empty chunk for its cursor. id is the job that
    wrote it. With also, source is the name that it was asked for by, and writer is that or an instance, as web:0."""

    stream: str
    data: bytes
    cursor: str
    at: float | None = None
    id: str | None = None
    gap: bool = False
    reason: str | None = None
    source: str | None = None
    writer: str | None = None


class ListServicesRequest(Request):
    names: Annotated[list[_Name], Meta(max_length=1000)] = []


class ServicesRequest(Request):
    """Returns once it is so. A start or restart is all or nothing; the same key returns the same verdict."""

    names: Annotated[list[_Name], Meta(min_length=1, max_length=1000)]
    key: _Name | None = None
    """A retry key: the same key returns the same verdict."""


class RestartRequest(Request):
    """Replace the instances of services, all or nothing. The same key returns the same verdict."""

    names: Annotated[list[_Name], Meta(max_length=1000)] = []
    key: _Name | None = None
    """A retry key: the same key returns the same verdict."""
    all: bool = False
    """In place of names, every service that is not stopped."""


class RollbackRequest(ServicesRequest):
    """Deploy the previous good release of each, all or nothing. The same key returns the same verdict."""

    to: _Count | None = None
    """The number of another release."""


class ServiceRequest(Request):
    name: _Name


class AbortRequest(ServiceRequest):
    """Roll back the deploy that a service is in, and return once that is done."""

    key: _Name | None = None
    """A retry key: the same key aborts no later deploy."""


class Releases(Reply):
    """Oldest first."""

    releases: list[ServiceRelease]


class ScaleRequest(Request):
    name: _Name
    instances: Annotated[int, Meta(ge=0, le=MAX_INSTANCES)]
    key: _Name | None = None
    """A retry key: the same key returns the same verdict."""


class Services(Reply):
    """nowMonotonic, less an instance's startedMonotonic, is how long that has been up."""

    services: list[Service]
    now_monotonic: float | None = None


class EventsRequest(Request):
    """Every event after the cursor, or from now on. Needs more."""

    cursor: _Count | None = None


class ReconfigureRequest(Request):
    """Hand over to a fresh daemon, and return the verdict. The same key returns the same verdict."""

    dry_run: bool = False
    """Load everything and return the changes, but apply nothing."""
    if_changed: bool = False
    """Do nothing if the config, the plugins and the code are the same."""
    probation_seconds: _Seconds | None = None
    """How long the new daemon must stay healthy. By default, reconfigure.probation in the config."""
    to: _Count | None = None
    """Apply the stored config of this generation."""
    key: _Name | None = None
    """A retry key: the same key returns the same verdict."""


class Reconfigured(Reply):
    """applied is false after a dry run, and when ifChanged found no change."""

    generation: int
    changes: list[Change]
    applied: bool
    pause_seconds: float | None = None


class HistoryRequest(Request):
    """The latest starts and reconfigures, oldest first. before is the id of an attempt."""

    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    """The most attempts: 100 by default, and up to 1,000."""
    before: _Count | None = None
    """Only attempts before the one with this id."""


class History(Reply):
    attempts: list[Attempt]


class Metrics(Reply):
    text: str


class ShutdownRequest(Request):
    """Stop the daemon. With kill, also end every job and the keeper, and remove the cgroups."""

    kill: bool = False
    """Also end every job and the keeper, and remove the cgroups."""


class Stopped(Reply):
    jobs_left: int
