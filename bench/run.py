"""Runs the benchmarks named on the command line, or all. Words after a colon are arguments, as in stalls:10.

Only ratios from one run mean anything.
"""

import importlib
import os
import platform
import sys

ALL = (
    "pause",
    "reconfigure",
    "status",
    "batch",
    "launches",
    "scheduling",
    "slurm",
    "one_job",
    "size",
    "top",
    "growth",
    "nodes",
    "deploys",
    "stalls",
)

print(f"{os.cpu_count()} CPUs, Linux {platform.release()}, Python {platform.python_version()}")
for name in sys.argv[1:] or ALL:
    module, *arguments = name.split(":")
    importlib.import_module(module).main(*arguments)
