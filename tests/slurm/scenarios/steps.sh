# srun and salloc.
run 'srun -n 3 -l sh -c "echo \$SLURM_PROCID \$SLURM_LOCALID \$SLURM_NTASKS \$SLURM_JOB_ID \$SLURM_STEP_ID" | sort'
run 'srun -n 11 --label printf a | sort'
run 'srun -n 2 sh -c "exit \$((SLURM_PROCID + 2))"'
run 'srun sh -c "kill -9 \$\$"'
run 'echo input | srun -n 2 cat'
run 'echo input | srun -n 2 -i 1 -l sh -c "[ \$SLURM_PROCID = 0 ] || cat"'
run 'echo input >in; srun -n 2 cat <in; srun -i none cat <in; srun --input=in cat'
run 'srun -n 2 -o "o-%j-%J-%s-%2t" -e e sh -c "echo out; echo err >&2"; grep . o-* e'
run 'srun -u sh -c "test -t 1 && echo line by line"'
run 'printf "#!/bin/sh\necho found\n" >prog; chmod +x prog; srun prog'
run 'printf "0 echo first %%t\n# A comment.\n1-2 echo other %%t %%o\n" >conf; srun -n 3 --multi-prog conf | sort'
run 'srun -K -n 2 sh -c "[ \$SLURM_PROCID = 0 ] && exit 1; exec sleep 600"'
run 'srun -G 2 -n 2 --gpus-per-task 1 -l printenv CUDA_VISIBLE_DEVICES | sort'
run 'srun -W 0 -G 2 -n 3 --gpu-bind=map_gpu:1,0 -l printenv CUDA_VISIBLE_DEVICES | sort'
run '(ulimit -Ss 4096 -Sn 500; srun --propagate=STACK sh -c "ulimit -s; [ \$(ulimit -n) != 500 ]")'
run 'salloc -n 2 sh -c "echo \$SLURM_JOB_NAME \$SLURM_NTASKS \${SLURM_PROCID-none}; srun -l printenv SLURM_STEP_ID | sort; exit 3"'

cat >job.sh <<'END'
#!/bin/bash
#SBATCH -n 2 -c 2 --gpus 2 --mem 1G -o log
srun -l printenv SLURM_STEP_ID SLURM_STEP_NUM_TASKS SLURM_GTIDS SLURM_JOB_NAME CUDA_VISIBLE_DEVICES | sort
srun -n1 --cpu-bind=q --cpus-per-task=4 --nodes=1 --mpi=none printenv SLURM_NTASKS SLURM_CPUS_PER_TASK 2>/dev/null
echo 'echo from stdin' | srun -n1 sh -s
scontrol show hostnames
for more in '-n 5' '-n 1 -c 5' '--gpus 3' '--mem 2G' '-N 2'; do
    srun $more true 2>/dev/null || echo "no $more"
done
# Two steps at a time, each with a GPU of its own.
for step in 1 2 3 4; do
    srun --exact -n1 -c2 --gpus 1 --mem 100 sh -c \
        'mkdir gpu$CUDA_VISIBLE_DEVICES && touch had$CUDA_VISIBLE_DEVICES && sh until had0 && sh until had1 &&
        rmdir gpu$CUDA_VISIBLE_DEVICES && echo in turn' 2>/dev/null &
done
wait
# A step that names no GPUs takes them all.
for step in 1 2; do
    srun --exact -n1 --mem 100 sh -c 'mkdir all && sleep 0.3 && rmdir all && echo alone' 2>/dev/null &
done
wait
srun -n1 sh -c 'exit 7' 2>/dev/null
END
run 'sbatch -WQ job.sh'
run 'cat log'

id=$(sbatch --parsable -J host --wrap 'sh until go')
queued_as $id RUNNING
run 'srun --jobid $id --overlap sh -c "echo \$SLURM_JOB_ID \$SLURM_STEP_ID"'
run 'srun -I -c 16 true'
run 'salloc --no-shell; squeue -h -t R -o %j; scancel --me'
