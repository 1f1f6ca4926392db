"""A sum that stops half way until the warning before its time limit, and is finished by the requeued job."""

import json
import os
import signal
from pathlib import Path

import gate
import submitit


class Sum(submitit.helpers.Checkpointable):
    def __init__(self):
        self.next, self.total, self.runs = 0, 0, []

    def __call__(self):
        # However slow the machine, the warning then takes effect after the reconfigure, and only once.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self.runs.append({"job": submitit.JobEnvironment().job_id, "restarts": restarts, "from": self.next})
        print(f"summing from {self.next}")
        self.total += sum(range(self.next, self.next + 50))
        self.next += 50
        if self.next < 100:
            gate.wait()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR2])
            gate.until(lambda: False)
        return {"total": self.total, "runs": self.runs}


executor = submitit.AutoExecutor("logs")
# Slurm warns up to 30 seconds early, so a longer delay lets the signal come before submitit has a handler for it.
executor.update_parameters(timeout_min=1, slurm_signal_delay_s=25, mem_gb=0.25)
job = executor.submit(Sum())
result = {**job.result(), "job": job.job_id, "stdout": job.stdout(), "stderr": job.stderr()}
Path("result.json").write_text(json.dumps(result))
