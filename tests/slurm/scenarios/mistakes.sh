# What is refused, and with which status.
for options in --nosuch --m=1 '-t soon' '--mem lots' '--mem 1.5G' '--mem 1T' '-n 0' '-c x' '-a 5-1' '-a x' '-d maybe' \
    '--mem 1 --mem-per-cpu 1' '--gres tape:1' '--gpus 5' '-x $(hostname -s)' '--hold=yes'; do
    run "sbatch $options --wrap true"
done
run 'sbatch -c'
run 'sbatch --wrap true more'
run 'sbatch nosuch.sh'
run 'sbatch </dev/null'
run 'echo true | sbatch'
run 'printf "#!/bin/sh\n#SBATCH --nosuch\n" | sbatch'
run 'printf "#!/bin/sh\n#SBATCH -J two words\n" | sbatch'
run 'srun'
run 'srun --nosuch true'
run 'srun nosuch'
run 'srun --jobid 999 true'
for line in 'squeue -j 999' 'squeue -j 998,999' 'squeue -j abc' 'squeue -t asleep' 'squeue --nosuch' \
    'sacct -j 999' 'sacct -j abc' 'sacct -o nosuch' 'sacct -s asleep' 'sacct -nu root -o Account%256 "|" tail -1' \
    scancel 'scancel abc' 'scancel 999' 'scancel -Q 999' 'scancel -s USR1 999' 'scancel -n nosuch' \
    'scontrol hold 999' 'scontrol requeue 999' 'scontrol show job 999' 'scontrol nosuch'; do
    run "$line"
done
