"""Every command: the module that has it, what it does, and an example.

That module has a function of the command's name and, if it takes arguments, `NAME_arguments`. The
function for a keyword is `NAME_`.
"""

COMMANDS = {
    "submit": ("launch", "queue a job and print its id", "submit --time 2h --memory 4G -- ./train.sh"),
    "run": ("attached", "run a job attached; Ctrl-C cancels it", "run --cpus 2 -- make -j2"),
    "attach": ("joining", "join a job that has a terminal or stdin", "attach 12"),
    "rerun": ("launch", "submit a job like a finished one, and print its id", "rerun --failed 12 --memory 8G"),
    "ps": ("listing", "list jobs", "ps --all --label team=ml"),
    "top": ("top", "watch the node, its jobs and its services on one screen", "top --host gpu01"),
    "show": ("listing", "show all about a job", "show 12"),
    "logs": ("logs", "write the output of jobs or services", "logs -f --tail 20 web worker"),
    "wait": ("control", "wait for jobs, and exit with their status", "wait 12 13"),
    "cancel": ("control", "end jobs: SIGTERM, a grace, SIGKILL", "cancel --grace 30s 12"),
    "hold": ("control", "keep jobs from starting", "hold '12_[3-7]'"),
    "unhold": ("control", "let jobs start that are held", "unhold --name sweep"),
    "requeue": ("control", "stop jobs, and run them again under the same id", "requeue 12"),
    "signal": ("control", "send a signal to jobs", "signal USR1 12"),
    "update": ("control", "change a job's limits or time", "update 12 --memory 8G --time 4h"),
    "prune": ("control", "delete finished jobs and their logs", "prune --older-than 7d --user ann"),
    "suspend": ("control", "freeze jobs, and return once they are frozen", "suspend 12"),
    "resume": ("control", "thaw jobs, if the preresume hooks accept", "resume 12"),
    "pids": ("listing", "list every process of a job", "pids 12"),
    "usage": ("listing", "sum up what finished jobs have used", "usage --since 30d --by user --csv"),
    "events": ("listing", "follow what happens", "events --cursor 0 --json"),
    "services": ("services", "list services", "services web"),
    "start": ("services", "start services and wait until they are ready, or run a schedule", "start web worker"),
    "stop": ("services", "stop services, until they are started", "stop worker"),
    "restart": ("services", "replace the instances of services, or roll back", "restart web worker"),
    "releases": ("services", "list the deploys of a service", "releases web"),
    "rollback": ("services", "deploy the previous good release of services", "rollback web worker"),
    "abort": ("services", "roll back the deploy in progress", "abort web"),
    "scale": ("services", "set the number of a service's instances", "scale worker 4"),
    "schedules": ("schedules", "list schedules, with their next and last run", "schedules"),
    "import": ("importing", "print our config for a supervisord.conf or a Procfile", "import procfile Procfile"),
    "slurm": ("slurm", "run one of Slurm's commands, or link them all into a folder", "slurm link ~/.local/bin"),
    "status": ("node", "show the daemon", "status --json"),
    "drain": ("node", "start no more jobs", "drain --reason 'new driver' --wait"),
    "undrain": ("node", "start jobs again", "undrain"),
    "reconfigure": ("node", "hand over to a fresh daemon, or roll back", "reconfigure --dry-run"),
    "history": ("node", "list starts and reconfigures", "history --limit 5"),
    "metrics": ("node", "print the Prometheus metrics", "metrics"),
    "doctor": ("node", "say what is enforced here, and how to fix what is not", "doctor"),
    "shutdown": ("node", "stop the daemon, and leave jobs running", "shutdown --kill"),
    "bridge": ("bridge", "speak Varlink on stdin and stdout, for --host", "bridge"),
    "relay": ("bridge", "run one request, for --nodelist (private)", "relay"),
    "completion": ("completion", "print the completion script for a shell", "completion bash >> ~/.bash_completion"),
}
PRIVATE = ("relay",)
LOCAL = ("run", "attach", "top", "bridge", "relay", "completion", "import")  # They refuse --nodelist.
# Other options that a command parses only to say why it refuses them.
REFUSED = {"run": ("array", "sweep", "each"), "top": ("json",)}
ALIASES = {"reload": "reconfigure"}

# They exit with a job's status, so a failure of ours needs a status that jobs rarely have.
EXITS_AS_JOB = ("run", "wait", "attach")
OWN_FAILURE = 125
