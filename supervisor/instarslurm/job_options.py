"""The options of sbatch, salloc and srun, and the variables that stand for them."""

import os

from instarslurm.failure import Failure
from instarslurm.options import Given, Syntax

_HONOURED = """
    b:begin= D:chdir|workdir= comment= cpus-per-gpu= c:cpus-per-task= d:dependency= x:exclude= exclusive? gpu-bind=
    G:gpus= gpus-per-node= gpus-per-task= gres= H:hold J:job-name= mem= mem-per-cpu= mem-per-gpu= mincpus= nice?
    w:nodelist= N:nodes= n:ntasks= ntasks-per-gpu= ntasks-per-node|tasks-per-node= O:overcommit priority= Q:quiet
    signal= t:time= uid=
"""
_ACCEPTED = """
    A:account= acctg-freq= cluster-constraint= M:clusters|cluster= C:constraint= contiguous S:core-spec=
    cores-per-socket= cpu-freq= delay-boot= m:distribution= B:extra-node-info= gpu-freq= gres-flags= hint= mail-type=
    mail-user= mcs-label= mem-bind|mem_bind= network= k:no-kill? ntasks-per-core= ntasks-per-socket= s:oversubscribe
    p:partition= power= prefer= profile= q:qos= reservation= sockets-per-node= spread-job switches= thread-spec=
    threads-per-core= time-min= tmp= use-min-nodes v:verbose wckey=
"""
_REFUSED = "bb= bbf= container= deadline= gid= gpus-per-socket= L:licenses= F:nodefile= reboot"
_FILES = "e:error= export= i:input= open-mode= o:output= propagate?"
_OWN = {
    "sbatch": (
        f"{_FILES} a:array= get-user-env? ignore-pbs kill-on-invalid-dep= no-requeue parsable requeue test-only W:wait"
        " wrap=",
        "batch= wait-all-nodes=",
        "export-file=",
    ),
    "salloc": ("I:immediate? no-shell", "bell no-bell wait-all-nodes=", "K:kill-command? x11?"),
    "srun": (
        f"{_FILES} I:immediate? jobid= K:kill-on-bad-exit? l:label mpi= multi-prog overlap pty u:unbuffered W:wait=",
        "accel-bind= bcast? bcast-exclude= compress? cpu-bind|cpu_bind= X:disable-status exact msg-timeout="
        " E:preserve-env quit-on-interrupt r:relative= resv-ports? send-libs? slurmd-debug= T:threads= whole",
        "epilog= het-group= Z:no-allocate prolog= task-epilog= task-prolog= test-only x11?",
    ),
}

_NAMED_ALIKE = """
    account clusters constraint container cpus-per-gpu error exclusive export get-user-env gpu-bind gpus gpus-per-node
    gpus-per-task gres ignore-pbs immediate input job-name mem-per-cpu mem-per-gpu no-requeue open-mode output
    overcommit partition qos requeue reservation signal wait wckey
"""
_SUFFIXES = {name.upper().replace("-", "_"): name for name in _NAMED_ALIKE.split()}
_SUFFIXES |= {"ARRAY_INX": "array", "BURST_BUFFER": "bb", "MEM_PER_NODE": "mem", "TIMELIMIT": "time"}
_OF_SRUN = {
    "SLURM_ACCOUNT": "account",
    "SLURM_EXPORT_ENV": "export",
    "SLURM_GPU_BIND": "gpu-bind",
    "SLURM_KILL_BAD_EXIT": "kill-on-bad-exit",
    "SLURM_LABELIO": "label",
    "SLURM_MPI_TYPE": "mpi",
    "SLURM_OPEN_MODE": "open-mode",
    "SLURM_OVERCOMMIT": "overcommit",
    "SLURM_OVERLAP": "overlap",
    "SLURM_PARTITION": "partition",
    "SLURM_QOS": "qos",
    "SLURM_SIGNAL": "signal",
    "SLURM_TIMELIMIT": "time",
    "SLURM_UNBUFFEREDIO": "unbuffered",
    "SRUN_CPUS_PER_TASK": "cpus-per-task",
    "SRUN_ERROR": "error",
    "SRUN_EXPORT_ENV": "export",
    "SRUN_INPUT": "input",
    "SRUN_OUTPUT": "output",
}
_OF_A_NEW_JOB = {  # Inside a job, these describe that job.
    **{f"SLURM_{end}": name for end, name in _SUFFIXES.items() if name.startswith(("gpus", "gres", "mem", "cpus"))},
    "SLURM_CPUS_PER_TASK": "cpus-per-task",
    "SLURM_DEPENDENCY": "dependency",
    "SLURM_EXCLUSIVE": "exclusive",
    "SLURM_IMMEDIATE": "immediate",
    "SLURM_JOB_NAME": "job-name",
    "SLURM_JOB_NUM_NODES": "nodes",
    "SLURM_NNODES": "nodes",
    "SLURM_NPROCS": "ntasks",
    "SLURM_NTASKS": "ntasks",
    "SLURM_NTASKS_PER_GPU": "ntasks-per-gpu",
    "SLURM_NTASKS_PER_NODE": "ntasks-per-node",
}
_SWITCHES = ("label", "overcommit", "overlap", "unbuffered", "wait", "requeue", "no-requeue", "ignore-pbs")
_RIVALS = (("mem", "mem-per-cpu", "mem-per-gpu"), ("cpus-per-task", "cpus-per-gpu"))


def syntax(command: str) -> Syntax:
    honoured, accepted, refused = _OWN[command]
    return Syntax(f"{_HONOURED} {honoured}", f"{_ACCEPTED} {accepted}", f"{_REFUSED} {refused}")


def from_variables(command: str, known: Syntax, *, is_step: bool = False) -> Given:
    if command == "srun":
        names = _OF_SRUN if is_step else _OF_A_NEW_JOB | _OF_SRUN
    else:
        names = {f"{command.upper()}_{end}": name for end, name in _SUFFIXES.items()}
    given = Given()
    for variable, name in names.items():
        value = os.environ.get(variable)
        is_off = (name in _SWITCHES and value in ("0", "no")) or (name not in _SWITCHES and value == "")
        if value is not None and not is_off and known.knows(name):
            known.check(name)
            given[name] = value
    return given


def merged(*sources: Given) -> Given:
    """A later source overrides an earlier one, also with a rival option."""
    given = Given()
    for source in sources:
        for rivals in _RIVALS:
            if len(named := [name for name in rivals if name in source]) > 1:
                raise Failure(f"give only one of --{' and --'.join(named)}")
            if named:
                given = {name: value for name, value in given.items() if name not in rivals}
        given = {name: value for name, value in given.items() if name not in source} | source
    return given
