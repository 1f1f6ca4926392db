"""Records the real Slurm's answers to the scenarios: `make slurm-fixtures`, or with the names of some."""

import sys
from concurrent.futures import ThreadPoolExecutor

from tests.support.real_slurm import RealSlurm, unpack
from tests.support.slurm import SCENARIOS, transcript


def record(scenario):
    with RealSlurm(credential_seconds=10) as slurm:
        scenario.with_suffix(".txt").write_text(transcript(scenario, slurm.env, slurm.prefix))
    print(f"recorded {scenario.stem}")


if __name__ == "__main__":
    unpack()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(record, [each for each in SCENARIOS if each.stem in sys.argv[1:] or not sys.argv[1:]]))
