# What every scenario can use. The words of an error are each program's own, so only its status is compared.

# Shows a command line, its stdout and its status. A failure must say why.
run() {
    echo "\$ $1"
    eval "$1" 2>.stderr
    local status=$?
    ((status == 0)) || echo "[status $status$([[ -s .stderr ]] && echo ', with a message')]"
}

# Waits until a command line succeeds.
await() {
    local until=$((SECONDS + PATIENCE))
    until eval "$1" >/dev/null 2>&1; do
        ((SECONDS < until)) || { echo "gave up waiting for: $1"; exit 1; }
        sleep 0.1
    done
}

# Waits for a state in the queue, or in the accounts, which Slurm writes some seconds later.
queued_as() { await "squeue -h -t all -j $1 -o '%T %r' | grep -q '$2'"; }
accounted_as() { await "sacct -n -P -j $1 -o JobID,State | grep -q '$2'"; }
all_ended() { await '[[ -z $(squeue -h)$(sacct -n -P -o State | grep -E "RUNNING|PENDING") ]]'; }

# For jobs: runs until the file exists.
echo 'while [ ! -e "$1" ]; do sleep 0.1; done' >until
