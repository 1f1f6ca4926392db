"""instar import procfile."""

import codecs
import subprocess
import tomllib
from pathlib import Path

import pytest

from instarctl.output import Failure
from instarctl.procfile import convert
from instarctl.procfile_command import words_of
from tests.support.harness import BIN, ENV, until
from tests.support.services import look

APP = """\
# café
worker: celery -A tasks worker

web:gunicorn app:app -b :$PORT
release: ./manage.py migrate
console: ./manage.py shell
"""


def run(*arguments, cwd, status=0, **env):
    result = subprocess.run([BIN / "instar", "import", *arguments], cwd=cwd, env=ENV | env, capture_output=True)
    assert result.returncode == status, result
    return result.stdout.decode(), result.stderr.decode()


def services_of(folder, content, port=None):
    (folder / "Procfile").write_bytes(content if isinstance(content, bytes) else content.encode())
    return convert(str(folder / "Procfile"), port)[0]


def test_each_type_gets_its_role_and_the_link_stays(tmp_path):
    (tmp_path / "v1").mkdir()
    current = tmp_path / "current"
    current.symlink_to("v1")
    (current / "Procfile").write_text(APP)
    (current / ".env").write_text("PORT=8000\nSECRET=hunter2\n")
    config, notes = run("procfile", "Procfile", cwd=current, PWD=str(current))
    common = {"cwd": str(current), "env_files": [f"{current}/.env"]}
    later = common | {"after": ["release"]}
    assert tomllib.loads(config)["services"] == {
        "web": {
            "command": ["/bin/sh", "-c", "exec gunicorn app:app -b :$PORT"],
            "listen": ["0.0.0.0:8000"],
            "proxy": "http",
            **later,
        },
        "worker": {"command": ["celery", "-A", "tasks", "worker"], "env": {"PORT": "8100"}, **later},
        "release": {
            "command": ["./manage.py", "migrate"],
            "env": {"PORT": "8200"},
            "ready": "exit",
            "ready_timeout": "10m",
            **common,
        },
        "console": {"command": ["./manage.py", "shell"], "env": {"PORT": "8300"}, "autostart": False, **later},
    }
    assert "restart --all" in notes and "run --pty --as web" in notes and "hunter2" not in config + notes
    assert "stop_children = false" in notes and "only a reconfigure reads it" in notes

    config, _ = run("procfile", "--port", "81", "Procfile", cwd=current, PWD="/")  # A stale $PWD is not believed.
    web = tomllib.loads(config)["services"]["web"]
    assert (web["cwd"], web["listen"]) == (str(tmp_path / "v1"), ["0.0.0.0:81"])
    assert "--port goes with procfile" in run("supervisord", "--port", "81", "x", cwd=current, status=2)[1]


def test_a_virtualenv_is_no_env_file(tmp_path):
    (tmp_path / ".env").mkdir()
    web = services_of(tmp_path, "web: x")["web"]
    assert "env_files" not in web and web["listen"] == ["0.0.0.0:5000"]


@pytest.mark.parametrize(
    "saved",
    [codecs.BOM_UTF8 + APP.replace("\n", "\r\n").encode(), APP.encode("utf-16"), APP.replace("\n", " \t\n").encode()],
    ids=["BOM and CRLF", "UTF-16", "trailing spaces"],
)
def test_how_the_file_was_saved_changes_nothing(tmp_path, saved):
    assert services_of(tmp_path, saved) == services_of(tmp_path, APP)


@pytest.mark.parametrize(
    ("line", "is_main"),
    [
        ("./show a=b  c", True),
        ("A='x y' B=$PORT ./show \"$A\" ${PORT:-1} $URL", True),
        ("PATH=.:$PATH show \\; 'a && b' \"c | d\" $(echo e; echo f) 2>&1 # it's; a | comment", True),
        ("cd . && export A=1; ./show s* ~", True),
        ("exec ./show '$HOME'", True),
        ("./show a | cat", False),
        ("./show a || echo b", False),
        ("./show a & wait", False),
        ("trap 'echo bye' EXIT; ./show", False),
        ("for a in 1 2; do ./show $a; done", False),
        ("./show a && echo 'b\\tc'", False),
        ('./show "$(echo "a; b")"; exit 3', False),
    ],
)
def test_a_command_does_what_the_shell_does_with_its_line(tmp_path, line, is_main):
    (tmp_path / "show").write_text('#!/bin/sh\necho $$ >pid\nprintf "[%s]" "$A" "$B" "$@"\n')
    (tmp_path / "show").chmod(0o755)
    env = {"PATH": ENV["PATH"], "PORT": "5100", "URL": "a?b&c;d"}
    expected = subprocess.run(["/bin/sh", "-c", line], cwd=tmp_path, env=env, stdout=subprocess.PIPE)
    process = subprocess.Popen(words_of(line, {"PORT", "URL"}), cwd=tmp_path, env=env, stdout=subprocess.PIPE)
    assert (process.communicate()[0], process.returncode) == (expected.stdout, expected.returncode)
    assert (int((tmp_path / "pid").read_text()) == process.pid) == is_main


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "has no process type; add a line"),
        ("# web: x\n", "has no process type"),
        ("a: x\n\na: y", "line 3: a is on line 1 too; rename"),
        ("2nd: x", "line 1: '2nd' cannot name a service; rename"),
        ("a]\x1b: x", r"line 1: 'a]\x1b' cannot name"),
        ("a" * 65 + ": x", "cannot name a service"),
        ("a: x \\\n  --flag", "line 2: expected NAME: COMMAND"),
        (" a: x", "line 1: foreman skips a line with a space"),
        ("a:\n  command: x", "line 1: a has no command"),
        ("a: x\nb: echo 'c", "line 2: /bin/sh cannot read the command"),
        ("web: x ${port}", "line 1: behind the proxy"),
        ("a: x\0y z", "no NUL"),
        (b"a: x\nb: caf\xe9", "line 2: this is not UTF-8"),
        ("a: x\nb: y".encode("utf-16")[:-1], "line 2: this is not UTF-8"),
        ("a: " + "x" * 20_000, "line 1: a line has at most"),
        ("".join(f"a{n}: x\n" for n in range(300)), "line 257: a Procfile has at most"),
        ("#" * (2 << 20), "larger than the limit"),
    ],
    ids=range(17),
)
def test_a_bad_procfile_is_refused_with_its_line(tmp_path, content, words):
    with pytest.raises(Failure) as caught:
        services_of(tmp_path, content)
    assert str(caught.value).startswith(f"{tmp_path}/Procfile") and words in str(caught.value)


def test_other_bad_input_is_refused(tmp_path):
    for path, words in ((tmp_path, "not a regular file"), (tmp_path / "absent", "cannot read")):
        with pytest.raises(Failure, match=words):
            convert(str(path))
    for env, words in (("A=1\nsecret", r"\.env, line 2: expected NAME=value"), ("PORT=http", "give --port")):
        (tmp_path / ".env").write_text(env)
        with pytest.raises(Failure, match=words):
            services_of(tmp_path, "web: x")
    assert services_of(tmp_path, "web: x", 81)["web"]["listen"] == ["0.0.0.0:81"]


def test_the_imported_services_run(idle):
    idle.write("app/.env", 'WORD="a b; $c"\n')
    idle.write(
        "app/Procfile",
        """
        worker: cat made && printf '[%s]\\n' '$WORD at $PORT, $OTHER' $PS "é\\"\x7f" && A=1 sleep 600
        release: echo migrated > made
        rake: false
        """,
    )
    idle.configure(idle.cli("import", "procfile", "app/Procfile").stdout)
    node = idle.start()
    expected = 'migrated\n[a b; $c at 5000, $OTHER]\n[worker.1]\n[é"\x7f]\n'.encode()
    until(lambda: node.output("worker") == expected)
    until(lambda: Path(f"/proc/{look(node, 'worker').instances[0].pid}/comm").read_text() == "sleep\n")
    assert look(node, "rake").state == "stopped"
