"""Each scenario must print what it printed on the real Slurm. `make slurm-fixtures` records those answers."""

import os

import pytest

from tests.support.slurm import SCENARIOS, Slurm, transcript


@pytest.mark.long
@pytest.mark.skipif(os.geteuid() != 0, reason="the answers are root's")
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda path: path.stem)
def test_the_answers_are_those_of_slurm(idle, scenario):
    assert transcript(scenario, Slurm(idle).env) == scenario.with_suffix(".txt").read_text()
