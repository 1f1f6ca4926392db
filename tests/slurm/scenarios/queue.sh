# Tables of jobs that run and wait.
export SBATCH_MEM_PER_NODE=200
run 'sinfo; sinfo -o %P; sinfo -s; sinfo -h -o "%c %m %G %C %t %D"; squeue'
run 'sbatch -J a-rather-long-name -c 12 -t 10 --gres gpu:1 --comment note --wrap "sh until go"'
queued_as 1 RUNNING
run 'sbatch -J big -c 8 -t 2-0 --wrap true; sbatch -J bigger -c 9 -t 1:30:00 --wrap true'
run 'sbatch -d afterok:1 --wrap true; sbatch -b now+1hour --wrap true; sbatch -H -a 0-9%3 --wrap true'
queued_as 2 Resources; queued_as 3 Priority; queued_as 4 Dependency
for options in '' -l --me '-h -u root -t pd -o %i' '--job 1,6_3 --noheader' '-n big,bigger -S -i' '-p main -t R' \
    '-r -j 6 -h -o "%i %A %F %K"' '-o "%i|%E|%m|%.5j|%5j|%l|%C|%N|%B|%k|%b|%Z|%u|%D|%T"' '-t R -o "job %i: %.3T"' \
    '-O JobID,JobArrayID:12,Name:5,State:.12\|,NumCPUs:,tres-alloc:50' '-j 1 -O StdOut:,Exit_Code:.3,RestartCnt:.3' \
    '-j 4,5 --start' '-w $(hostname -s) -h -o %i' -s; do
    run "squeue $options"
done
run 'sinfo; sinfo -l; sinfo -N; sinfo -Nl; sinfo -R; sinfo -O NodeList:,CPUsState:.12,Gres:.8,AllocMem:.9,StateLong'
keys='JobId|ArrayJobId|ArrayTaskId|ArrayTaskThrottle|JobName|UserId|GroupId|JobState|Reason|Dependency|Requeue|Restarts'
keys+='|BatchFlag|ExitCode|TimeLimit|StartTime|Partition|NodeList|BatchHost|NumNodes|NumCPUs|NumTasks|CPUs/Task|TRES'
keys+='|MinMemoryNode|Command|WorkDir|Comment|StdErr|StdIn|StdOut|TresPerNode'
keys+='|NodeName|CPUAlloc|CPUTot|Gres|RealMemory|AllocMem|State|CfgTRES|AllocTRES|PartitionName|Default|MaxTime|TotalCPUs'
pairs() { tr -s ' ' '\n' | grep -E "^($keys)=" | paste -sd ' '; }
run 'scontrol show job 1 | pairs; scontrol -o show jobid=4 | pairs; scontrol sho node | pairs; scontrol show part | pairs'
run 'scontrol show config | grep -E "^(MinJobAge|ClusterName) "; scontrol ping; scontrol show res'
run 'scontrol show hostnames "a[08-10],b,c[1,3]"; scontrol show hostlist a1,a2,a3,a5,b,c08,c09'
run 'sacctmgr -nP list cluster format=cluster; sacctmgr show qos format=name,priority'

run 'scontrol update JobId=1 TimeLimit=20; scontrol update jobid=1 TimeLimit=+5; squeue -h -j 1 -o %l'
run 'scontrol update job=2 name=renamed; scontrol update JobId=6 ArrayTaskThrottle=5; squeue -h -j 2,6 -o "%i %j"'
run 'scontrol uhold 2,3; squeue -h -j 2,3 -o %r'
run 'scontrol suspend 1; squeue -h -j 1 -o %T; scontrol resume 1; squeue -h -j 1 -o %T'
run 'scancel "6_[1-2]" 6_7; squeue -h -j 6 -o %i'
run 'scancel -t PENDING 1 2; scancel --name bigger; squeue -h -o %i'
run 'scontrol update NodeName=$(hostname -s) State=DRAIN Reason=test; sinfo -h -o "%t %T"'
run 'scontrol update NodeName=$(hostname -s) State=RESUME'
run 'scancel -u root -t pd; squeue -h -o %i; scancel --me'
await '[[ -z $(squeue -h) ]]'
run 'squeue -h -t all -j 1,2,4 -S i -o "%i %t"'
