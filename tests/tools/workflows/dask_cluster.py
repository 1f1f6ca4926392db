"""Two workers, each a job, whose data from before the reconfigure is summed after it."""

import json
import os
from pathlib import Path

import gate
from dask_jobqueue import SLURMCluster
from distributed import Client

ANY_LOOPBACK_PORT = "127.0.0.1:0"


def jobs(client):
    return sorted(client.run(lambda: os.environ["SLURM_JOB_ID"]).values())


cluster = SLURMCluster(
    cores=1,
    memory="500MB",
    nanny=False,
    interface="lo",
    log_directory="logs",
    local_directory="scratch",
    scheduler_options={"dashboard_address": ANY_LOOPBACK_PORT},
    worker_extra_args=["--dashboard-address", ANY_LOOPBACK_PORT],
)
with cluster, Client(cluster) as client:
    cluster.scale(jobs=2)
    client.wait_for_workers(2)
    result = {"jobs_before": jobs(client)}
    squares = client.map(lambda number: number**2, range(20))
    client.gather(squares)
    workers = client.scheduler_info()["workers"]
    client.gather([client.submit(gate.wait, workers=[worker], pure=False) for worker in workers])
    result |= {"total": client.submit(sum, squares).result(), "jobs_after": jobs(client)}
    cluster.scale(0)
    gate.until(lambda: not client.scheduler_info()["workers"])
Path("result.json").write_text(json.dumps(result))
