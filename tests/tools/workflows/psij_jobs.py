"""Three jobs: two ranks under srun, one that fails, and one that is cancelled after the reconfigure."""

import json
from pathlib import Path

import psij
from psij.executors.batch.slurm import SlurmExecutorConfig

HERE = Path.cwd()


def submit(name, script, **options):
    spec = psij.JobSpec(
        name=name,
        executable="/bin/sh",
        arguments=["-c", f"python -m gate; {script}"],
        directory=HERE,
        stdout_path=HERE / f"{name}.out",
        **options,
    )
    job = psij.Job(spec)
    executor.submit(job)
    return job


def outcome(job):
    status = job.wait()
    output = sorted(job.spec.stdout_path.read_text().splitlines())
    return {"state": str(status.state), "exit_code": status.exit_code, "output": output}


config = SlurmExecutorConfig(work_directory=HERE / "work", queue_polling_interval=1, initial_queue_polling_delay=0)
executor = psij.JobExecutor.get_instance("slurm", config=config)
two_ranks = {"launcher": "srun", "resources": psij.ResourceSpecV1(process_count=2)}
ranks = submit("ranks", "echo rank $SLURM_PROCID of $SLURM_NTASKS", **two_ranks)
failing = submit("failing", "exit 3")
endless = submit("endless", "exec sleep 600")
result = {"ranks": outcome(ranks), "failing": outcome(failing)}
endless.cancel()
result["endless"] = outcome(endless)
Path("result.json").write_text(json.dumps(result))
