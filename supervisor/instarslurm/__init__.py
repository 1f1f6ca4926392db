"""Slurm's commands, for one node. They are a client of the RPC, and keep no state.

The commands are public, and these modules are private. What Slurm knows of a job and instar does not, such as its
comment, is in the job's labels: see `labels`.
"""

COMMANDS = ("sbatch", "srun", "salloc", "squeue", "sacct", "scancel", "scontrol", "sinfo", "sacctmgr")
CLUSTER, PARTITION = "instar", "main"
SLURM_VERSION = "22.05.8"  # The release whose answers ours are compared with. Tools choose their options by it.
