"""Four divisions, two at a time. The last one is by zero."""

import json
from pathlib import Path

import gate
import submitit


def divide(divisor):
    gate.until(Path("states-seen").exists)
    gate.wait()
    return {"id": submitit.JobEnvironment().job_id, "quotient": 12 // divisor}


def states():
    return [job.get_info(mode="force").get("State") for job in jobs]


executor = submitit.AutoExecutor("logs")
executor.update_parameters(timeout_min=10, slurm_array_parallelism=2, mem_gb=0.25)
jobs = executor.map_array(divide, [1, 2, 3, 0])
gate.until(lambda: states().count("RUNNING") >= 2 and None not in states())
result = {"ids": [job.job_id for job in jobs], "states_at_gate": states()}
Path("states-seen").touch()
result |= {"values": [job.result() for job in jobs[:3]], "error": str(jobs[3].exception())}
Path("result.json").write_text(json.dumps(result))
