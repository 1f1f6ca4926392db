"""A job starts as the same command would in its user's shell. That shell is the oracle."""

import grp
import os
import resource
import shlex
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instar._rlimits import NAMES, parse_rlimit
from instar.errors import CallError
from instarctl.launch import send_submission
from tests.support.harness import BIN, Node, Terminal, kill_keeper, until

LIMITS = "cat /proc/self/limits"
ODD_DAEMON = "ulimit -Ss 4096 -Sc 7 -St 9999 -Sf 999999 -Sn 333 -Sq 1234 -Sx 55"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture(scope="module")
def odd(daemons):
    """A daemon that was started with all that a job must not get from it."""
    node = Node()
    node.configure('[access]\nusers = ["*"]' if os.geteuid() == 0 else "")
    tuning = ["ionice", "-c3", "chrt", "--batch", "0", "setarch", "-R"]
    groups = {"group": 7, "extra_groups": [8, 9]} if os.geteuid() == 0 else {}
    node.start("bash", "-c", f'{ODD_DAEMON}; exec "$@"', "-", *tuning, **groups)
    yield node
    node.close()


def shell(node, script, **options):
    env = {**node.env, "PATH": f"{BIN}:{node.env['PATH']}"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    return subprocess.run(["bash", "-ec", script], env=env, cwd=node.dir, check=True, **pipes, **options).stdout


def limits(text):
    return {line[4:26].strip(): tuple(line[26:].split()[:2]) for line in text.splitlines()[1:]}


@pytest.mark.parametrize(
    ("before", "command"),
    [
        ("ulimit -s 32768 -t 5000 -f 8000 -n 777 -v 9000000 -u 4321 -l 32; ulimit -Sc 3", LIMITS),
        ("true", LIMITS),
        ("renice -n 7 $$ >/dev/null", "nice"),
        ("umask 027", "sh -c umask"),
        ("true", "printenv _"),
        ("mkdir -p real; ln -sfn real link; cd link", "printenv PWD"),
        ("true", "cat /proc/self/personality /proc/self/coredump_filter"),
        ("true", "ionice"),
        ("true", "sh -c 'chrt -p $$ | cut -d: -f2'"),
    ],
)
def test_a_job_is_like_the_same_command_in_the_shell(odd, before, command):
    assert shell(odd, f"{before}; instar run {command}") == shell(odd, f"{before}; {command}; true")


def test_pwd_follows_cwd_unless_it_is_set(odd):
    assert shell(odd, "instar run --cwd /usr printenv PWD OLDPWD") == shell(odd, "cd /usr; printenv PWD OLDPWD")
    assert shell(odd, "instar run --cwd /usr --env PWD=mine printenv PWD") == "mine\n"


def test_rpc_jobs_services_and_hooks_get_fixed_limits(idle):
    hook = f'[[hooks]]\nevent = "prolog"\ncommand = ["sh", "-c", "{LIMITS} >{idle.dir}/hook$INSTAR_JOB_ID"]\n'
    service = f'command = ["sh", "-c", "{LIMITS}; exec sleep 600"]\nsettle = "0"\n'
    chosen = 'rlimits = { nofile = 4000, stack = "32M:" }\n'
    idle.configure(f"{hook}[services.plain]\n{service}[services.chose]\n{service}{chosen}")
    node = idle.start("bash", "-c", f'{ODD_DAEMON}; exec "$@"', "-")
    job = node.finished(LIMITS)
    fixed = limits(node.output(job.id).decode())
    soft = {name: fixed[name][0] for name in ("stack size", "core file size", "cpu time", "file size", "open files")}
    assert list(soft.values()) == ["8388608", "0", "unlimited", "unlimited", "1024"]
    assert limits((node.dir / f"hook{job.id}").read_text()) == fixed
    assert limits(until(lambda: node.output("plain")).decode()) == fixed
    expected = {"open files": ("4000", "4000"), "stack size": (str(32 << 20), fixed["stack size"][1])}
    assert limits(until(lambda: node.output("chose")).decode()) == fixed | expected


def test_limits_reach_a_job_that_waited_through_everything(idle):
    idle.configure('[jobs]\nrlimits = { core = "1M", nofile = 900 }')
    node = idle.start()
    node.cli("drain")
    id = shell(node, f"ulimit -s 32768; instar submit --rlimit nofile=500:600 --array 1 {LIMITS}").strip()
    for disturb in (node.client.reconfigure, node.roll_back, node.kill_daemon, lambda: kill_keeper(node)):
        disturb()
    node.cli("undrain")
    found = limits(node.output(f"{id}_1", follow=True).decode())
    assert (found["stack size"][0], found["core file size"][0]) == (str(32 << 20), str(1 << 20))
    assert found["open files"] == ("500", "600") and "nofile=500:600" in node.cli("show", f"{id}_1").stdout


def test_rlimit_sets_each_limit_as_prlimit_does(odd):
    chosen = {name: "0" if name in ("nice", "rtprio") else "500:900" for name in NAMES}
    chosen |= dict.fromkeys(("as", "data", "stack", "fsize", "rttime"), "900000000:990000000")
    ours = " ".join(f"--rlimit {name}={value}" for name, value in chosen.items())
    theirs = " ".join(f"--{name}={value}" for name, value in chosen.items())
    assert shell(odd, f"instar run {ours} {LIMITS}") == shell(odd, f"prlimit {theirs} {LIMITS}")
    assert odd.output(odd.sh("ulimit -n", rlimits={"nofile": 99}), follow=True) == b"99\n"


@pytest.mark.parametrize(
    ("value", "words"), [("files=1", "choose from as, core"), ("nofile=1K", "whole number"), ("core=2:1", "SOFT:HARD")]
)
def test_a_bad_limit_is_named(odd, value, words):
    assert words in odd.cli("submit", "--rlimit", value, "true", status=2).stderr
    with pytest.raises(CallError, match=words):
        odd.sh("true", rlimits=dict([value.split("=")]))


def test_a_limit_that_cannot_be_set_is_refused(odd):
    assert (
        "cannot set nofile to unlimited" in odd.cli("submit", "--rlimit", "nofile=unlimited", "true", status=1).stderr
    )


def test_a_config_with_such_a_limit_rolls_back(idle):
    idle.start().configure('[jobs]\nrlimits = { nofile = "unlimited" }')
    assert "cannot set nofile" in idle.cli("reconfigure", status=1).stderr


def test_a_niceness_that_the_daemon_cannot_give_fails_only_a_job_that_chose_it(idle):
    no_rights = ["setpriv", "--bounding-set=-sys_nice"] if os.geteuid() == 0 else []
    node = idle.start("nice", "-n", "10", *no_rights)
    assert shell(node, "nice -n 5 instar run nice") == shell(node, "nice -n 10 nice")
    assert "cannot set niceness 5" in node.cli("run", "--nice", "5", "true", status=126).stderr


def test_the_submission_that_is_repeated_for_an_older_daemon_has_the_same_key():
    keys = []

    class Older:
        def call(self, method, **request):
            keys.append(request["key"])
            if request["inherit"]:
                raise CallError("org.varlink.service.InvalidParameter", {"parameter": "inherit"})
            return {"id": "1"}

    send_submission(Older(), {"command": ["true"], "key": None, "inherit": ["nice"]})
    assert keys[0] and keys == [keys[0]] * 2


@given(st.sampled_from(NAMES), st.text("0123456789:.-GMsunlimted ", max_size=12))
def test_any_text_is_a_limit_or_a_value_error(name, text):
    try:
        soft, hard = parse_rlimit(name, text)
    except ValueError:
        return
    assert 0 <= soft <= (soft if hard is None else hard)


@needs_root
def test_a_user_gains_nothing_that_their_shell_lacks(odd, user_named):
    def restrict():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 300))
        resource.setrlimit(resource.RLIMIT_CPU, (1000, 1000))
        os.nice(5)

    nobody, options = user_named("nobody"), {"env": odd.env, "preexec_fn": restrict}
    refused = nobody.run("instar", "run", "--rlimit", "nofile=301", "true", status=125, **options)
    assert "above your hard limit, 300" in refused.stderr
    script = "ulimit -Sn; ulimit -Hn; ulimit -Ht; nice"
    chosen = nobody.run("instar", "run", "--rlimit", "nofile=300", "--nice", "0", "sh", "-c", script, **options)
    assert chosen.stdout.split() == ["300", "300", "1000", "5"]
    over_rpc = f"from instar.client import Client; print(Client().submit(['sh', '-c', {script!r}]))"
    id = nobody.run(over_rpc, **options).stdout.strip()
    assert odd.output(id, follow=True).split() == [b"300", b"300", b"1000", b"5"]


@needs_root
def test_a_job_has_the_groups_of_the_shell(odd, user_named):
    group = grp.getgrnam("audio")
    if shutil.which("sg"):
        shell(odd, "sg audio -c 'instar run touch made'")
        assert (odd.dir / "made").stat().st_gid == group.gr_gid
    nobody, many = user_named("nobody"), list(range(1000, 1300))
    enter = f"import os; os.setgroups({many}); os.setgid({group.gr_gid}); os.setuid({nobody.uid})"
    program = f"{enter}; from instarctl.main import main; main(['run', '--cwd', '/', 'id', '-G'])"
    said = user_named("root").run(program, env=odd.env).stdout
    assert list(map(int, said.split())) == [group.gr_gid, *many]


@needs_root
def test_a_job_never_has_the_groups_of_the_daemon(odd):
    assert odd.output(odd.sh("id -G"), follow=True).decode() == shell(odd, "id -G root")
    assert shell(odd, "instar run --user nobody --cwd / id -G", group=5) == shell(odd, "id -G nobody")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--output nodir/x true", "there is no directory"),
        ("--error nodir/%j true", "there is no directory"),
        ("--output out-%j/x true", "nothing makes the directory"),
        ("--output . true", "is a directory"),
        ("--cwd nodir true", "there is no directory"),
        ("./absent", "there is no program ./absent"),
        ("./instar.toml", "chmod +x"),
        ("no-such-program", "in PATH"),
    ],
)
def test_submit_warns_of_what_would_fail_the_job(odd, arguments, words):
    result = odd.cli("submit", *shlex.split(arguments))
    assert "warning" in result.stderr and words in result.stderr
    assert odd.client.wait(result.stdout.strip()).exit_code in (126, 127)


def test_submit_is_silent_if_all_is_well_and_warns_of_a_descriptor_that_stays_behind(odd):
    assert odd.cli("submit", "--output", "100%%-%j", "--error", "/dev/null", "true").stderr == ""
    assert "is not open in the job" in shell(odd, "instar submit cat <(echo) 2>&1")


def test_backspace_on_a_terminal_erases_a_whole_character(odd):
    with Terminal(odd, "run", "--pty", "sh", "-c", "echo up; head -n1 | od -An -tx1") as terminal:
        terminal.expect("up")
        until(lambda: not terminal.echoes())
        terminal.type("aé\x7f\n")
        terminal.expect(" 61 0a")
