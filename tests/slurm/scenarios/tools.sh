# The calls of Nextflow, submitit, Snakemake, Parsl and PSI/J, as they make them.
mkdir task
cat >task/.command.run <<END
#!/bin/bash
#SBATCH -J nf-align_(1)
#SBATCH -o $PWD/task/.command.log
#SBATCH --no-requeue
#SBATCH --signal B:USR2@30
#SBATCH -c 2
#SBATCH -t 01:00:00
#SBATCH --mem 512M
#SBATCH -p main
NXF_CHDIR=$PWD/task
echo "started \${SLURM_ARRAY_TASK_ID-}"; echo merged >&2
sh ../until ../go
END
sed -e 's|^#SBATCH -o .*|#SBATCH -o /dev/null\n#SBATCH --array 0-1|' -e '/ -t /d' -e 's/--mem 512M/--mem-per-cpu 64M/' \
    task/.command.run >task/.array.run
run '(cd task; sbatch .command.run; sbatch .array.run)'
queued_as 2_1 RUNNING; queued_as 2_0 RUNNING; queued_as 1 RUNNING
run 'sbatch -H <task/.command.run'
await 'grep -q merged task/.command.log'
run 'squeue --noheader -o "%i %t" -t all -p main -u root | sort; cat task/.command.log'
run 'squeue -O JobArrayID,StateCompact,Reason -t all --me -S i; squeue --me -o %i -h -r -t all | sort'
run 'scancel $(squeue -h -t pd -o %i)'
touch go
all_ended
run 'squeue --noheader -o "%i %t" -t all -u root -j 1,2 | sort'
run 'sacct -o JobID,State,NodeList --parsable2 -j 1 -j 2'
run 'sacct -X --noheader --format=jobid,state%20 --job 1,2_1'
run 'squeue --noheader --format="%i %t" --job 1,2'

run 'sbatch -W --parsable --job-name uuid --output "$PWD/%j.log" --export=ALL --comment rule_a -p main -t 1 --mem 100 --ntasks=1 --cpus-per-task=1 -D $PWD --wrap="exit 1"'
accounted_as 5 '^5|FAILED'
run 'sacct -X --parsable2 --clusters all --noheader --format=JobIdRaw,State --starttime $(date -d -2days +%FT%H:00) --endtime now --name uuid'
run 'squeue "--format=%i|%T" --states=all --noheader --name uuid'
run 'sacct -j 5.0 --format=Reason --noheader; sacct -j 5 -n -X -o nodelist%-256'
run 'squeue -O JobArrayID,StateCompact,Reason -t all -j 5; scancel -Q 5; scancel 5 --clusters=all'
