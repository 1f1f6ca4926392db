"""Python and shell apps that depend on each other, on two workers in one block that srun launches."""

import json
from pathlib import Path

import gate
import parsl
from parsl.executors import HighThroughputExecutor
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider


@parsl.python_app
def square(number):
    import gate  # An app is sent to its worker without the module around it.

    gate.wait()
    return number**2


@parsl.python_app
def add(*numbers):
    return sum(numbers)


@parsl.bash_app
def echo(value, stdout):
    return f"echo {value}"


provider = SlurmProvider(launcher=SrunLauncher(), cmd_timeout=60)
executor = HighThroughputExecutor(provider=provider, address="127.0.0.1", max_workers_per_node=2)
with parsl.load(parsl.Config(executors=[executor], strategy_period=0.5)):
    total = add(*map(square, range(6)))
    echo(total, stdout="echoed").result()
    # Parsl itself asks only once a minute, and has no setting for that.
    blocks = list(executor.blocks_to_job_id.values())
    gate.until(lambda: provider.status(blocks)[0].state.name != "PENDING")
    block = provider.status(blocks)[0].state.name
result = {"total": total.result(), "echoed": Path("echoed").read_text(), "block": block}
Path("result.json").write_text(json.dumps(result))
