# Arrays and dependencies.
show='echo $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID $SLURM_JOB_ID $SLURM_ARRAY_TASK_COUNT $SLURM_ARRAY_TASK_MIN'
show+=' $SLURM_ARRAY_TASK_MAX $SLURM_ARRAY_TASK_STEP'
run 'sbatch -W -a 1-5:2 --wrap "$show"; cat slurm-1_*'
run 'sbatch -W --array=7,1,4-5%1 -o "t-%A-%3a-%j" --wrap "$show"; grep . t-*'

run 'sbatch -a 0-4%2 --wrap "sh until go"'
queued_as 8_1 RUNNING
run 'squeue -o "%i %t %A %K"; squeue -h -r -o %i; squeue -h -j 10 -o %i'
run 'scancel 8_0'
queued_as 8_2 RUNNING
run 'squeue -h -o "%i %t"'
touch go
all_ended
await '[[ $(sacct -X -n -j 8 -o JobID | grep -c 8_) == 5 ]]'
run 'sacct -X -n -P -j 8 -o JobID,JobIDRaw,State'

run 'sbatch -H --wrap "echo first >>order; exit 1"'
run 'sbatch -d afterany:13 --wrap "echo any >>order"'
run 'sbatch --dependency=afternotok:13,afterok:14 --wrap "echo not ok >>order"'
run 'sbatch -d afterok:13 --kill-on-invalid-dep=yes --wrap "echo ok >>order"'
run 'sbatch -J chain -d 15 --wrap "echo chain 1 >>order"'
run 'sbatch -J chain -d singleton --wrap "echo chain 2 >>order"'
queued_as 18 Dependency
run 'scontrol release 13'
all_ended
run 'cat order; squeue -h -t all -j 16 -o %T'
