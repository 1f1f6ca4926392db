"""Each step with ten times the running jobs, the connections, or the history."""

import contextlib

import rig

STEPS = {
    "status": lambda client: client.status(),
    "submit and wait": lambda client: client.wait(client.submit(["true"])),
    "a page of ps": lambda client: client.list_jobs(limit=100),
    "usage": lambda client: client.get_usage(),
    "metrics": lambda client: client.metrics(),
    "reconfigure": lambda client: client.reconfigure(probation_seconds=0),
}


@contextlib.contextmanager
def with_history(jobs):
    with rig.instance() as (folder, client):
        client.drain()
        for _ in range(jobs):
            client.cancel(client.submit(["true"]))
        client.undrain()
        yield folder, client


def main():
    for what, size, make in (
        ("running jobs", 300, rig.loaded),
        ("connections", 300, lambda count: rig.loaded(0, count)),
        ("finished jobs", 900, with_history),
    ):
        with make(size * 10) as (_, big), make(size) as (_, small):
            ratios = {}
            for name, step in STEPS.items():
                more, fewer = rig.in_turn(5 if name == "reconfigure" else 30, lambda: step(big), lambda: step(small))  # noqa: B023
                ratios[name] = round(more / fewer, 2)
        print(f"{size * 10} {what} against {size}: {ratios} (target: at most 10)", flush=True)
