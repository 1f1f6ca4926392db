"""What `run` passes on, terminals, and completion."""

import contextlib
import os
import random
import shlex
import shutil
import signal
import subprocess

import pytest

from instarctl.commands import COMMANDS
from instarctl.main import command_parser
from instard import linux
from tests.support.harness import BIN, PATIENCE, Terminal, kill_keeper, until
from tests.support.shells import job_named


def test_stdin_arrives_whole_through_a_reconfigure_a_rollback_and_a_crash(node):
    data = random.Random(1).randbytes(1 << 20)
    run = node.popen("run", "sh", "-c", "cat >copy", stdin=subprocess.PIPE, text=False)
    for disturb in (node.client.reconfigure, node.roll_back, node.kill_daemon):
        run.stdin.write(data)
        disturb()
    run.communicate(b"end")
    assert run.returncode == 0 and (node.dir / "copy").read_bytes() == data * 3 + b"end"


@pytest.mark.parametrize("ends", ["with no keeper", "under the next keeper"])
def test_a_killed_keeper_cannot_pass_quiet_input_off_as_whole(node, ends):
    os.mkfifo(node.dir / "gate")
    script = "cat" if ends == "with no keeper" else "cat; read _ <gate"
    with node.popen("run", "sh", "-c", script, stdin=subprocess.PIPE) as run:
        print("part", file=run.stdin, flush=True)
        assert run.stdout.readline() == "part\n"
        kill_keeper(node)
        if "gate" in script:
            node.client.reconfigure()
            node.roll_back()
            node.kill_daemon()
            (node.dir / "gate").write_text("\n")
        assert run.wait(PATIENCE) == 125 and "saw its input end early" in run.stderr.read()


def test_input_that_had_ended_before_the_keeper_was_killed_is_whole(node):
    os.mkfifo(node.dir / "gate")
    with node.popen("run", "sh", "-c", "cat; echo end; read _ <gate", stdin=subprocess.PIPE) as run:
        run.stdin.close()
        assert run.stdout.readline() == "end\n"
        kill_keeper(node)
        (node.dir / "gate").write_text("\n")
        assert "input" not in run.stderr.read()


def test_joined_streams_keep_their_order_as_in_a_shell(shared):
    command = ["sh", "-c", "for n in $(seq 200); do echo out $n; echo err $n >&2; done"]
    in_a_shell = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    assert shared.cli("run", "--key", "joined", *command, stderr=subprocess.STDOUT).stdout == in_a_shell
    assert shared.cli("run", "--key", "joined", *command).stdout == in_a_shell


def test_streams_that_are_both_discarded_stay_apart_in_the_log(shared):
    with open(os.devnull, "w") as null:
        shared.cli("run", "--name", "apart", "sh", "-c", "echo out; echo err >&2", stdout=null, stderr=null)
    assert shared.cli("logs", "--stderr", job_named(shared, "apart").id).stdout == "err\n"


@pytest.mark.long
def test_when_the_daemon_stays_away_run_names_its_job(node):
    run = node.popen("run", "sh", "-c", "echo up; exec sleep 600")
    assert run.stdout.readline() == "up\n"
    node.cli("shutdown")
    assert "instar logs -f 1" in run.communicate(timeout=PATIENCE)[1] and run.returncode == 125
    assert node.start().client.get_job("1").state == "running"


def test_input_that_the_job_does_not_want_is_no_failure(shared):
    assert shared.cli("run", "head", "-n1", input="y\n" * 500_000).stdout == "y\n"
    assert shared.cli("run", "cat", input="").stdout == shared.cli("run", "-n", "cat", input="mine").stdout == ""


def test_signals_are_forwarded_and_a_warning_comes_before_the_limit(shared):
    script = "trap 'exit 9' USR1; echo up; while :; do sleep 0.02; done"
    run = shared.popen("run", "sh", "-c", script)
    assert run.stdout.readline() == "up\n"
    run.send_signal(signal.SIGUSR1)
    assert run.wait() == 9
    id = shared.cli("submit", "--time", "2h", "--warn", "USR1@1h", "sh", "-c", script).stdout.strip()
    until(lambda: shared.output(id))
    shared.cli("update", id, "--time", "1h0.1s")
    shared.cli("wait", id, status=9)
    assert "--time that is longer" in shared.cli("submit", "--warn", "USR1@1h", "true", status=1).stderr


@pytest.mark.parametrize("command", ["run", "logs"])
def test_a_signal_that_interrupts_no_system_call_is_heeded(shared, command):
    """As is one that comes just before the command waits for the daemon. Here another thread takes it."""
    source = """
        import signal, threading
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell leaves it ignored.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    """
    env = {**shared.env, "PYTHONPATH": str(shared.write("deaf/sitecustomize.py", source).parent)}
    script = "echo up; exec sleep 600"
    words = ["run", "sh", "-c", script] if command == "run" else ["logs", "-f", shared.sh(script)]
    with shared.popen(*words, env=env) as client, contextlib.ExitStack() as cleanup:
        cleanup.callback(client.kill)
        assert client.stdout.readline() == "up\n"
        until(lambda: linux.process_stat(client.pid)[0] == b"S")
        client.send_signal(signal.SIGINT)
        assert client.wait(PATIENCE) == -signal.SIGINT
    if command == "logs":
        shared.cli("cancel", words[-1])


def test_a_shell_on_a_terminal_is_not_disturbed(node):
    with Terminal(node, "run", "--pty", "--env", "PS1=ready> ", "sh") as terminal:
        terminal.expect("ready> ")
        terminal.type("kept=yes; echo $((6 * 7)); cat\n")
        terminal.expect("42")
        node.client.reconfigure()
        node.roll_back()
        node.kill_daemon()
        terminal.type("\x03")  # It ends cat, not the job.
        terminal.expect("ready> ")
        terminal.resize(31, 97)
        terminal.type("until stty size | grep -q '31 97'; do :; done; echo $kept$kept; exit 5\n")
        terminal.expect("yesyes")
        assert terminal.status() == 5 and terminal.echoes()


def test_tables_fit_the_terminal_and_respect_no_color(shared):
    shared.finished("true " + "long " * 50, name="界" * 60)
    for env, has_colour in (({}, True), ({"NO_COLOR": "1"}, False)):
        with Terminal(shared, "ps", "--all", env={"TERM": "xterm", "NO_COLOR": "", **env}) as terminal:
            assert terminal.status() == 0 and ("\x1b[" in terminal.seen) == has_colour
    assert max(len(line) + line.count("界") for line in terminal.seen.splitlines()) <= 80


def test_every_command_has_an_example_that_parses():
    for name, (_, _, example) in COMMANDS.items():
        parser = command_parser(name)[1]
        assert example in parser.format_help()
        parser.parse_args(shlex.split(example.partition(">")[0])[1:])


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completion(shared, shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    id = shared.finished("true").id
    script = {
        "bash": "source <(instar completion bash); COMP_WORDS=({words}); COMP_CWORD={last};"
        '_instar; echo "${{COMPREPLY[@]}}"',
        "zsh": "compdef() {{}}; compadd() {{ echo $found }}; source <(instar completion zsh);"
        "words=({words}); CURRENT=$(({last}+1)); _instar",
        "fish": "instar completion fish | source; complete -C '{words}'",
    }[shell]
    env = {**shared.env, "PATH": f"{BIN}:{shared.env['PATH']}", "HOME": str(shared.dir)}
    for words, expected in (
        ("instar sus", "suspend"),
        ("instar submit --after-o", "--after-ok"),
        (f"instar logs {id}", id),
    ):
        line = script.format(words=words, last=words.count(" "))
        assert expected in subprocess.run([shell, "-c", line], env=env, capture_output=True, text=True).stdout.split()
