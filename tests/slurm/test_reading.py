"""Options, directives and values, with no daemon."""

import contextlib
import io
import math
import re
import shlex
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instarslurm import COMMANDS, directives, hosts, indices, job_options, patterns, values
from instarslurm.failure import Failure
from instarslurm.shape import Shape
from instarslurm.tables import Fields, Format, Report, Text
from tests.support.harness import ROOT

SBATCH = job_options.syntax("sbatch")


def options(line):
    return SBATCH.parse_options_only(shlex.split(line))


def syntax_of(command):
    if command in ("sbatch", "srun", "salloc"):
        return job_options.syntax(command)
    return __import__(f"instarslurm.{command}", fromlist=["*"]).SYNTAX


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_has_the_verdict_on_every_option(command):
    rows = [
        line.split("|")[1:-1]
        for line in (ROOT / "docs/reference/slurm-options.md").read_text().split("\n## ")[0].splitlines()
    ]
    mine = [row[1:] for row in rows if row and f"`{command}`" in row[0]]
    for place, words in enumerate(syntax_of(command).lists.values()):
        names = {word.rstrip("=?").rpartition(":")[2].partition("|")[0] for word in words}
        assert {name for row in mine for name in re.findall(r"`--(.+?)`", row[place])} == names


@pytest.mark.parametrize("command", COMMANDS)
def test_a_refused_option_is_named(command):
    syntax = syntax_of(command)
    for word in syntax.lists["refused"]:
        name = word.rstrip("=?").rpartition(":")[2].partition("|")[0]
        with pytest.raises(Failure, match=f"does not support --{name},"):
            syntax.parse([f"--{name}", "1"])


def test_options_end_at_the_script_and_an_optional_value_needs_its_equals_sign():
    typed = ["-HWc2", "--job", "-x", "--nice", "--exclusive", "job.sh", "--mem", "1"]
    found = {"hold": "", "wait": "", "cpus-per-task": "2", "job-name": "-x", "nice": "", "exclusive": ""}
    assert SBATCH.parse(typed) == (found, ["job.sh", "--mem", "1"])


def test_a_later_source_overrides_a_rival_option():
    assert job_options.merged(options("--mem 1G -t 5"), options("--mem-per-cpu 2G")) == {
        "time": "5",
        "mem-per-cpu": "2G",
    }


@pytest.mark.parametrize(
    ("line", "tasks", "cpus", "gpus", "memory"),
    [
        ("", None, 1, None, None),
        ("-n 3 -c 2 --mem-per-cpu 1G", 3, 6, None, 6144),
        ("-n 8 -O", 8, 1, None, None),
        ("--gres gpu:a100:2 --cpus-per-gpu 4 --mem-per-gpu 10", None, 8, 2, 20),
        ("--gres gpu:a100", None, 1, 1, None),
        ("-G v100:1,a100:2 --gpus-per-task 1", 3, 3, 3, None),
        ("-n 3 --ntasks-per-gpu 2", 3, 3, 2, None),
        ("--ntasks-per-node 4 -n 2 --mem 1025K --mincpus 3", 2, 3, None, 2),
    ],
)
def test_shapes(line, tasks, cpus, gpus, memory):
    shape = Shape(options(line))
    assert (shape.tasks, shape.cpus, shape.gpus, shape.memory) == (tasks, cpus, gpus, memory)


@pytest.mark.parametrize("gres", ["gpu:a100:2x", "gpu:2k", "gpu:-1", "gpu:1.5", "gpu:"])
def test_a_number_of_gpus_is_not_guessed(gres):
    with pytest.raises(Failure, match="whole number of GPUs"):
        Shape({"gres": gres})


@pytest.mark.parametrize("line", ["-N 2", "-N 2-4", "-n 4 --ntasks-per-node 2", "-w a[1-2]", "-G 4 --gpus-per-node 2"])
def test_what_needs_several_nodes_is_refused(line):
    with pytest.raises(Failure, match="on one node"):
        Shape(options(line))


@pytest.mark.parametrize(
    ("text", "minutes"),
    {"5": 5, "0:10": 1, "2:30": 3, "0:10:0": 10, "1-2": 1560, "1-2:3": 1563, "1-0:0:1": 1441, "0": math.inf}.items(),
)
def test_time_limits(text, minutes):
    assert values.time_limit(text) == minutes * 60


@pytest.mark.parametrize(
    ("text", "begins", "began"),
    [
        ("now+90minutes", "06-15T13:30", "06-15T13:30"),
        ("16:00", "06-15T16:00", "06-15T16:00"),
        ("9:30 am", "06-16T09:30", "06-15T09:30"),
        ("midnight", "06-16T00:00", "06-15T00:00"),
        ("tomorrow", "06-16T00:00", "06-16T00:00"),
        ("2030-07-01T09:00:00", "07-01T09:00", "07-01T09:00"),
        ("0615", "06-15T00:00", "06-15T00:00"),
        ("06/20/30-18:05", "06-20T18:05", "06-20T18:05"),
    ],
)
def test_moments(monkeypatch, text, begins, began):
    monkeypatch.setattr(time, "time", lambda: time.mktime((2030, 6, 15, 12, 0, 0, 0, 0, -1)))
    found = [values.stamp(values.moment(text, is_past=is_past)) for is_past in (False, True)]
    assert found == [f"2030-{begins}:00", f"2030-{began}:00"]


@given(st.text("0123456789:-+/.,%[]_TGMKnow ²", max_size=24))
def test_any_value_is_read_or_refused(text):
    for read in (
        values.time_limit,
        values.mebibytes,
        values.moment,
        values.signal_number,
        indices.expand,
        hosts.expand,
    ):
        try:
            assert read(text) is not None
        except Failure as error:
            assert str(error)


@given(st.sets(st.integers(0, 60), min_size=1), st.integers(0, 9), st.sets(st.integers(0, 60)))
def test_indices_and_hosts_come_back(numbers, skipped, others):
    spans = indices.spans_of(sorted(numbers))
    assert indices.expand(indices.text_of(spans)) == sorted(numbers)
    left = indices.without(indices.after(spans, skipped), others)
    assert [index for span in left for index in span] == [
        each for each in sorted(numbers)[skipped:] if each not in others
    ]
    for names in ([f"n{each}" for each in sorted(numbers)], [f"n{each:02}" for each in numbers]):
        assert hosts.expand(hosts.compress(names)) == names


@given(st.text(st.characters(codec="utf-8", exclude_characters="\n")))
def test_a_quoted_value_comes_back_from_a_directive(value):
    quoted = re.sub(r'(["\\])', r"\\\1", value)
    assert directives.read(f'#!/bin/sh\n#SBATCH --comment="{quoted}" # x\n', SBATCH) == {"comment": value}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_directives_as_editors_save_them(encoding, end):
    script = "#!/bin/sh\n\n#SBATCH\t-J é \n#SBATCH -t 5\ntrue\n#SBATCH -H\n".replace("\n", end).encode(encoding)
    assert directives.read(directives.text_of(script), SBATCH) == {"job-name": "é", "time": "5"}


def test_a_name_stays_text_in_the_name_of_a_file():
    assert patterns.for_batch("%x-%3a%%", "%j%{gpus}", "ann", is_array=True) == "%%j%%{gpus}-%{index:3}%%"


@given(st.text(), st.sampled_from("|,; "))
def test_no_text_breaks_a_row(text, separator):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        fields = Fields({"j:name NAME": lambda row: Text(f"<{row}>"), "t:state ST": lambda row: "R"})
        Format(fields, {}, f"%j{separator}%t").print([text], has_header=False)
        table = {"Name 10": lambda row: Text(f"<{row}>"), "State 10": lambda row: "R"}
        Report(table, "name,state", {"parsable2": "", "noheader": "", "delimiter": separator}).print([text])
    lines = out.getvalue().splitlines()
    assert [line.split(separator.strip() or None)[1:] for line in lines] == [["R"], ["R"]]
    assert "".join(lines).isprintable()
