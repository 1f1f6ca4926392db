# Scripts, their directives, their files and their variables.
cat >job.sh <<'END'
#!/bin/bash
#SBATCH --job-name="my job"   # A comment.

# Another comment.
#SBATCH -t 1-2:03 --cpus-per-task 2
#SBATCH -n2
#SBATCH --comment=a\#b
##SBATCH --mem=9G
 #SBATCH --mem=9G
#SBATCH --mem=300MB --out=%x-%j.log --err=%5j-%u-%N.err
#SBATCH --mail-type=END,FAIL --mail-user=someone@localhost -p main --qos=normal --hint=nomultithread
echo "arguments: $*, line $LINENO, in $PWD"
#SBATCH --mem=9G
echo to stderr >&2
squeue -h -j $SLURM_JOB_ID -o '%l|%m|%C|%k|%j'
for name in JOB_ID JOBID JOB_NAME NTASKS NPROCS CPUS_PER_TASK CPUS_ON_NODE JOB_CPUS_PER_NODE TASKS_PER_NODE \
    MEM_PER_NODE JOB_NUM_NODES NNODES JOB_NODELIST NODELIST JOB_PARTITION JOB_QOS JOB_USER JOB_UID JOB_GID SUBMIT_DIR \
    SUBMIT_HOST CLUSTER_NAME PROCID LOCALID NODEID GTIDS RESTART_COUNT ARRAY_TASK_ID GPUS JOB_GPUS STEP_ID; do
    variable=SLURM_$name
    echo "$name=${!variable-unset}"
done
echo "$SLURMD_NODENAME $ENVIRONMENT $TMPDIR"
exit 3
END
run 'sbatch --wait job.sh one "two words" -x'
run 'cat "my job-1.log" 00001-root-*.err'
run 'SBATCH_JOB_NAME=variable SBATCH_TIMELIMIT=0:10 sbatch -W --mem 1G -t 90 -o both -e both job.sh; head -3 both'
run 'SBATCH_TIMELIMIT=0:10 sbatch -W --parsable -o short job.sh; head -2 short'

# The script is copied, and may come from stdin.
printf '#!/bin/sh\necho first\n' >changed.sh
run 'sbatch -H changed.sh; rm changed.sh; scontrol release 4'
queued_as 4 COMPLETED
run 'cat slurm-4.out'
run 'printf "#!/usr/bin/env python3\nimport os; print(os.environ[\"SLURM_JOB_ID\"])\n" | sbatch -W; cat slurm-5.out'
run 'printf "#!/bin/sh\necho \$1\n" | sbatch -WQ /dev/stdin word; cat slurm-6.out'

mkdir sub
run 'sbatch -W -D sub -o "%A-%a-%J-%n-%s-%t-%%-%q" --wrap "pwd; echo \$SLURM_SUBMIT_DIR"; ls sub; cat sub/*'
run 'echo old >log; sbatch -WQ -o log --open-mode=append --wrap "echo new"; cat log'
run 'sbatch -WQ -o log --wrap "echo only"; cat log'
run 'sbatch -W --wrap "kill -9 \$\$" 2>/dev/null'
run 'sbatch -W -M instar --parsable --wrap true'

export KEPT=1 OTHER=2
greet() { echo "a function"; }
export -f greet
show='echo ${KEPT-none} ${OTHER-none} ${SET-none} ${HOME+home}'
for export in ALL NONE KEPT KEPT,SET=3 ALL,SET=3; do
    run "sbatch -WQ -o log --export=$export --wrap \"\$show\"; cat log"
done
run 'printf "#!/bin/bash\ngreet\n" | sbatch -WQ -o log; cat log'

show='env | grep -E "^(SLURM_(NTASKS|GPUS|CPUS|MEM_PER_GPU|JOB_GPUS|TASKS_PER)|CUDA_VIS)" | sort; squeue -h -t R -o "%C %b"'
for shape in --gres=gpu:2 '--gpus 2 --cpus-per-gpu 3 --mem-per-gpu 100' '--ntasks-per-node 2 -n 2 --gpus-per-task 1 -c 2' \
    '-G2 --ntasks-per-gpu=2' '--gpus-per-node=1 --nodes=1-4 --tasks-per-node=3'; do
    run "sbatch -WQ -o log $shape --wrap \"\$show\"; cat log"
done
run 'sbatch -WQ -o log --exclusive --wrap "echo \$SLURM_CPUS_ON_NODE \$CUDA_VISIBLE_DEVICES"; cat log'
run 'sbatch -WQ -o log --mem=0 --wrap "echo \$SLURM_CPUS_ON_NODE"; cat log'
