"""instar import supervisord, checked against supervisord's own reading."""

import codecs
import shlex
import subprocess
import tomllib

import pytest
from supervisor.options import ServerOptions

from harness import BIN, ENV, until

MAIN = """\
[supervisord]
environment=REGION="eu-west",SHARED=1

[include]
files = conf.d/*.conf

[group:back]
programs=worker,shard

[program:web]
command=sh -c 'echo "$GREETING, 100%% $REGION"; exec sleep 600'   ; the front end
directory=%(here)s
environment=GREETING="café, s'il vous plaît",
    OTHER='say "hi" now',WHO=%(ENV_WHO)s
autorestart=true
startsecs=0
stopsignal=INT
priority=5

[eventlistener:mail]
command=true
events=PROCESS_STATE
"""
INCLUDED = """\
[program:worker]
command=sleep 600
process_name=%(program_name)s_%(process_num)02d
numprocs=3
stopwaitsecs=60
umask=027

[program:shard]
command=sleep 6%(process_num)02d
directory=%(here)s
process_name=%(program_name)s-%(process_num)d
numprocs=2
numprocs_start=1
autostart=false
"""
SAVED = {
    "BOM and CRLF": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "tabs and trailing spaces": lambda text: (
        text.replace("    ", "\t").replace("d=", "d\t=\t").replace("\n", " \t\n").encode()
    ),
}


def write(folder, save=str.encode):
    (folder / "conf.d").mkdir(exist_ok=True)
    (folder / "conf.d/more.conf").write_bytes(save(INCLUDED))
    (folder / "supervisord.conf").write_bytes(save(MAIN))
    return folder / "supervisord.conf"


def run(path):
    command = [BIN / "instar", "import", "supervisord", path]
    return subprocess.run(command, env={**ENV, "WHO": "ada"}, capture_output=True, text=True)


def test_it_reads_what_supervisord_reads_and_lists_the_rest(tmp_path, monkeypatch):
    monkeypatch.setenv("WHO", "ada")
    result, theirs = run(path := write(tmp_path)), ServerOptions()
    theirs.realize(["-c", str(path)])
    services = tomllib.loads(result.stdout)["services"]
    processes = [
        each for group in theirs.process_group_configs for each in group.process_configs if each.name != "mail"
    ]
    assert len(processes) == sum(each.get("instances", 1) for each in services.values()) == 6
    for process in processes:
        ours = services[process.name.partition("_")[0]]
        assert (ours["command"], ours["env"]) == (shlex.split(process.command), process.environment)
        assert (ours.get("cwd"), ours.get("autostart", True)) == (process.directory, process.autostart)
        assert ours.get("grace", "10s") == f"{process.stopwaitsecs}s"
    assert all(words in result.stderr for words in ("[program:web] priority", "[eventlistener:mail]", "[group:back]"))


@pytest.mark.parametrize("how", SAVED)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, how):
    clean = run(write(tmp_path))
    assert clean.returncode == 0 and run(write(tmp_path, SAVED[how])).stdout == clean.stdout


def test_the_result_runs(idle):
    idle.configure(run(write(idle.dir)).stdout)
    node = idle.start()
    assert until(lambda: node.output("web")).decode() == "café, s'il vous plaît, 100% eu-west\n"
    until(lambda: node.client.list_services("worker")[0].ready == 3)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("command=x", "line 1: expected a section"),
        ("[program:a]\ncommand=x\nnonsense", "line 3"),
        ("[program:a]\ncommand=date +%Y", "write %%"),
        ("[program:a]\ncommand=%(ENV_ABSENT)s", "set ABSENT"),
        ("[program:a]\ncommand=echo 'a", "no closing quotation"),
        ("[program:a]\ncommand=x\nnumprocs=999999999", "at most 1024"),
        ("[program:a]\ncommand=x\nenvironment=A", "NAME="),
        ("[supervisord]", "no [program:NAME]"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, words):
    (path := tmp_path / "bad.conf").write_text(text)
    result = run(path)
    assert (result.returncode, result.stdout) == (1, "") and words in result.stderr and "bad.conf" in result.stderr
