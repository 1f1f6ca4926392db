"""instar import supervisord, checked against supervisord's own reading."""

import codecs
import os
import pwd
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from supervisor.datatypes import dict_of_key_value_pairs
from supervisor.options import ServerOptions, UnhosedConfigParser

from instarctl.supervisord import convert
from tests.support.harness import BIN, ENV, until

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
        env = {name: value for name, value in ours["env"].items() if not name.startswith("SUPERVISOR_")}
        assert (ours["command"], env) == (shlex.split(process.command), process.environment)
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


def converted(folder, text):
    (path := folder / "s.conf").write_text(text)
    services, notes = convert(str(path))
    return services, "\n".join(notes)


def their_processes(path):
    options = ServerOptions()
    options.realize(["-c", str(path)])
    return [(group.name, each) for group in options.process_group_configs for each in group.process_configs]


ME = pwd.getpwuid(os.geteuid()).pw_name
EVERY_SECTION = """\
[supervisord]
[unix_http_server]
file=/tmp/s.sock
[inet_http_server]
port=127.0.0.1:1
[rpcinterface:supervisor]
supervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface
[group:g]
programs=a
[eventlistener:e]
command=x
events=TICK
[fcgi-program:f]
command=x
socket=tcp://127.0.0.1:1
[program:a]
command=x
"""
# For each key that supervisord reads, a value that is not its default.
OTHER_VALUES = {
    "supervisord": {
        **dict.fromkeys(("silent", "nocleanup", "strip_ansi"), "true"),
        **dict.fromkeys(("logfile", "pidfile", "identifier"), "other"),
        **dict.fromkeys(("minfds", "minprocs", "logfile_maxbytes", "logfile_backups"), "4000"),
        **dict.fromkeys(("directory", "childlogdir"), "/usr"),
        "user": ME,
        "umask": "077",
        "loglevel": "debug",
        "environment": "A=1",
        "nodaemon": "true\numask=077",
    },
    "program:a": {
        **dict.fromkeys(("priority", "startsecs", "startretries", "stopwaitsecs", "exitcodes", "numprocs"), "7"),
        **dict.fromkeys(("autorestart", "stopasgroup", "killasgroup", "redirect_stderr"), "true"),
        "autostart": "false",
        "stopsignal": "INT",
        "environment": "A=1",
        "serverurl": "unix:///s",
        "user": ME,
        "umask": "077",
        "directory": "/usr",
        "command": "y",
        "process_name": "b",
        "numprocs_start": "7\nprocess_name=a%(process_num)d",
        **{
            f"{stream}_{key}": value
            for stream in ("stdout", "stderr")
            for key, value in {
                "logfile": "/tmp/log",
                "logfile_maxbytes": "1MB",
                "logfile_backups": "1",
                "syslog": "true",
                "capture_maxbytes": "1MB",
                "events_enabled": "true",
            }.items()
        },
    },
}


def test_every_key_that_supervisord_reads_is_carried_or_named(tmp_path, monkeypatch):
    asked, get = set(), UnhosedConfigParser.saneget

    def spy(self, section, option, *arguments, **options):
        asked.add((section, option))
        return get(self, section, option, *arguments, **options)

    monkeypatch.setattr(UnhosedConfigParser, "saneget", spy)
    _, notes = converted(tmp_path, EVERY_SECTION)
    their_processes(tmp_path / "s.conf")
    assert len(asked) > 100
    silent = []
    for section, key in sorted(asked):
        if section not in OTHER_VALUES:
            assert f"[{section}]: " in notes
            continue
        line, *companions = f"{key}={OTHER_VALUES[section][key]}".split("\n")
        base = "\n".join([EVERY_SECTION, f"[{section}]", *companions, ""])
        before, after = converted(tmp_path, base), converted(tmp_path, base + line)
        assert "no such setting" not in after[1]
        if after[0] == before[0] and f"[{section}] {key}: " not in after[1]:
            silent.append((section, key))
    assert silent == []


@pytest.mark.parametrize(
    "text",
    [
        f"[program:{ME}]\ncommand=x\nuser=%(program_name)s",
        "environment=N=2\n[program:a]\ncommand=x %(process_num)d\nprocess_name=a%(process_num)d\nnumprocs=%(ENV_N)s",
        "environment=S=7,G=a\n[group:g]\nprograms=%(ENV_G)s\n[program:a]\ncommand=x\nstopwaitsecs=%(ENV_S)s",
        'environment=A="5%%%%",B=%%(host_node_name)s\n[program:a]\ncommand=x\nenvironment=C="5%%%%"',
        f"environment=U={ME}\n[program:a]\ncommand=x %(ENV_U)s\nuser=%(ENV_U)s\nenvironment=U=other",
        "[program:a]\ncommand=x %(process_num)x %(numprocs)i %(program_name)r\nnumprocs_start=+1_0",
        "[program:a]\ncommand=x\nstartretries=99999999999\nstopwaitsecs=2000000\numask=00027\nstopsignal=015",
        "[program:a]\ncommand=x\nstdout_logfile_maxbytes=1_0 kb\nstdout_logfile_backups=5000\nstopsignal=0",
        "[program:a]\ncommand=x\nenvironment=A=1;B=\"'2'\",C=it's,D=x#y",
        "[group:g]\nprograms=a\n[group:h]\nprograms=a\n[program:a]\ncommand=x %(group_name)s",
        "[DEFAULT]\nstopwaitsecs=4\n[include]\nfiles=more/*",
    ],
)
def test_it_accepts_what_supervisord_accepts_and_reads_it_alike(tmp_path, text):
    (tmp_path / "more/folder").mkdir(parents=True)
    (tmp_path / "more/a").write_text("[program:a]\ncommand=x %(here)s")
    services, _ = converted(tmp_path, f"[supervisord]\n{text}")
    for ours, (group, theirs) in zip(services.values(), their_processes(tmp_path / "s.conf"), strict=True):
        own = {"SUPERVISOR_ENABLED": "1", "SUPERVISOR_GROUP_NAME": group, "SUPERVISOR_PROCESS_NAME": theirs.name}
        assert (ours["command"], ours["env"]) == (shlex.split(theirs.command), own | theirs.environment)
        assert ours.get("user") == (None if theirs.uid is None else ME)
        assert ours.get("umask") == (theirs.umask and f"{theirs.umask:03o}")
        assert ours.get("grace", "10s") == f"{theirs.stopwaitsecs}s"


WORDS = st.lists(st.sampled_from(["a", "1", "'", '"', "/", "é", "#", "$", "=", ",", "b c"]), max_size=4).map("".join)


@settings(max_examples=300)
@given(st.lists(WORDS, min_size=1, max_size=3), st.sampled_from(["", '"', "'"]), st.sampled_from([",", ", ", ";"]))
def test_an_environment_is_split_as_supervisord_splits_it(tmp_path_factory, values, quote, separator):
    text = separator.join(f"V{number}={quote}{value}{quote}" for number, value in enumerate(values))
    try:
        theirs = dict_of_key_value_pairs(text)
    except ValueError:
        return
    if not any("=" in name for name in theirs):  # No process can be given such a name.
        services, _ = converted(tmp_path_factory.getbasetemp(), f"[program:a]\ncommand=x\nenvironment={text}")
        assert {name: value for name, value in services["a"]["env"].items() if "SUPERVISOR" not in name} == theirs


@pytest.mark.parametrize(
    ("command", "advised"),
    [
        ("redis-server --port 6379 --bind 127.0.0.1", False),
        ("celery -b redis://localhost worker", False),
        ("python3 -m http.server --bind 127.0.0.1", False),
        ("tail -f gunicorn", False),
        ("/venv/bin/gunicorn -b :8000 app:app", True),
        ("python3.12 -m gunicorn app:app", True),
    ],
)
def test_listen_is_advised_only_for_a_server_that_takes_a_socket(tmp_path, command, advised):
    assert ("listen" in converted(tmp_path, f"[program:a]\ncommand={command}")[1]) == advised


@pytest.mark.parametrize(
    ("lines", "expected", "words"),
    [
        ("", {"log_size": "1100M", "max_restarts": 3}, ["stdin", "PATH", "killasgroup", "order of starts", "pauses"]),
        ("redirect_stderr=true\nstderr_logfile=/dev/stderr", {"log_size": "550M", "log": None}, []),
        ("numprocs=3\nstdout_logfile_backups=1\nstderr_logfile=NONE", {"log_size": "300M"}, ["keeps this output"]),
        ("numprocs=2", {"instances": 2}, ["no SUPERVISOR_PROCESS_NAME"]),
        ("stdout_logfile_maxbytes=0", {}, ["always has a cap"]),
        ("stdout_logfile=/proc/self/fd/1", {"log": "inherit"}, ["forwards both streams"]),
        ("stdout_logfile=/dev/stdout\nstderr_logfile=/dev/stdout", {"log": "inherit"}, ["instard's stderr"]),
        ("stdout_logfile=SYSLOG\nstderr_syslog=true", {"log": "journal"}, []),
        ("startsecs=0", {"max_restarts": None}, []),
        ("startretries=0\nautorestart=true", {"max_restarts": 1}, ["once more"]),
        ("autorestart=false", {"restart": "never"}, ["an exit within 1s is final"]),
        ("exitcodes=0,2", {"restart": "on-failure"}, ["exitcodes", "status 0 within 1s"]),
        ("exitcodes=", {"restart": None}, []),
        (f"user={ME}\nenvironment=HOME=/", {"user": ME}, ["gets the USER, LOGNAME of"]),
        ("user=no-such-user\ndirectory=/no/such", {}, ["there is a user no-such-user", "until /no/such exists"]),
        ("command=bin/x", {"cwd": "/usr"}, ["where supervisord starts"]),
        ("directory=lib\n[supervisord]\ndirectory=/var", {"cwd": "/var/lib"}, ["with -n"]),
        ("[supervisord]\ndirectory=~", {"cwd": str(Path.home())}, []),
        ("[supervisord]\nminfds=100\nminprocs=200", {"rlimits": None}, ["minprocs"]),
        ("[supervisord]\nminprocs=1000000000", {"rlimits": {"nproc": "1000000000:"}}, []),
    ],
)
def test_defaults_and_what_cannot_be_the_same(tmp_path, monkeypatch, lines, expected, words):
    monkeypatch.chdir("/usr")
    services, notes = converted(tmp_path, f"[program:a]\ncommand=x\n{lines}")
    assert {key: services["a"].get(key) for key in expected} == expected
    assert [each for each in words if each not in notes] == []
