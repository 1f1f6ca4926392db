# Who gets which signal, and a job that requeues itself.
cat >listen <<'END'
trap "echo $1 >>heard" USR1
trap "echo $1 >>synced" USR2
touch $1.up
while :; do sleep 0.1; done
END
cat >job.sh <<'END'
#!/bin/bash
srun bash -c 'bash listen child & source listen task' &
source listen batch
END
sbatch -Q -t 10 job.sh
await '[[ -e batch.up && -e task.up && -e child.up ]]'
run 'scancel -s USR1 1'
await '[[ $(wc -l <heard) == 2 ]]'
run 'scancel --batch --signal=SIGUSR2 1'
await '[[ -s synced ]]'
run 'sort heard; cat synced; rm heard'
run 'scancel --full -s USR1 1'
await '[[ $(sort -u heard | wc -l) == 3 ]]'
sleep 1 # A second one would have come by now.
run 'sort heard; rm heard'
run 'scancel 1.0'
accounted_as 1.0 CANCELLED
run 'squeue -h -o %T; scancel 1; rm *.up'

mkdir other && cp listen other
sbatch -Q -t 1 --signal=USR1@48 job.sh
sbatch -Q -t 1 --signal B:USR1@48 -D other job.sh
await '[[ $(wc -l <heard) == 2 ]]'
run 'sort heard; scancel 2; rm heard'
await '[[ -s other/heard ]]'
run 'cat other/heard; scancel 3'

cat >again.sh <<'END'
#!/bin/bash
#SBATCH --open-mode=append -o again
echo "job $SLURM_JOB_ID, restart ${SLURM_RESTART_COUNT-none}"
[[ $SLURM_RESTART_COUNT ]] || { scontrol requeue $SLURM_JOB_ID; exec sleep 600; }
END
run 'sbatch -W again.sh; grep ^job again'
run 'sbatch --no-requeue --wrap "sh until go"'
queued_as 5 RUNNING
run 'scontrol requeue 5'
touch go
all_ended
run 'sacct -X -n -P -j 4 -o JobID,State; sacct -D -X -n -P -j 4 -o JobID,State'
