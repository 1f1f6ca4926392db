"""The command under job control, signals, hang-ups and pipes."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from instard import linux
from tests.support.harness import BIN, PATIENCE, alive, until
from tests.support.shells import PROMPT, Shell, expect, heed_signals, job_named

QUIET = "echo up-$((1 + 1)); exec sleep 600"


def ended(node, name):
    return node.client.wait(job_named(node, name).id)


@pytest.fixture
def popen(shared):
    started = []

    def start(*words, **options):
        started.append(shared.popen(*words, **{"preexec_fn": heed_signals, **options}))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.mark.parametrize("inner", ["sh", "bash --norc"])
def test_closing_the_terminal_cancels_a_shell_and_runs_no_half_line(shared, inner):
    name = f"closed-{inner[0]}"
    with Shell(shared, "instar", "run", "--pty", "--name", name, "--env", "PS1=inner:", *inner.split()) as terminal:
        terminal.expect("inner:")
        until(terminal.is_raw)
        terminal.type("echo > half-line")
        terminal.expect("half-line")
        terminal.hang_up()
        assert terminal.process.wait(PATIENCE) == 143
    assert ended(shared, name).state == "cancelled" and not (shared.dir / "half-line").exists()


@pytest.mark.parametrize("options", ["--pty", ""])
def test_input_that_a_hang_up_cut_short_does_not_pass_for_whole(shared, options):
    """The terminal ends `cat`, and so the pipe, before the shell sends any SIGHUP."""
    name = f"piped{options}"
    with Shell(shared) as shell:
        shell.type(f"cat | instar run {options} --name {name} sh\n")
        shell.type("echo up-$((1 + 1))\necho > cut-short\4")
        shell.expect("up-2")
    assert ended(shared, name).state == "cancelled" and not (shared.dir / "cut-short").exists()


def test_the_end_of_a_pipe_reaches_a_terminal(shared):
    assert shared.cli("run", "--pty", "wc", "-c", input="no newline").stdout.endswith("10\n")


def test_closing_the_terminal_cancels_a_queued_job(shared):
    first = shared.running()
    with Shell(shared, "instar", "run", "--pty", "--name", "queued", "--after-any", first.id, "sh") as terminal:
        terminal.expect("is queued")
        terminal.hang_up()
        assert terminal.process.wait(PATIENCE) == 143
    assert ended(shared, "queued").state == "cancelled"
    shared.client.cancel(first.id)


def test_a_terminal_that_was_closed_before_run_started_cancels_the_job(shared):
    master, slave = os.openpty()
    os.close(master)
    with open(slave) as terminal:
        shared.cli("run", "--pty", "--name", "late", "sh", stdin=terminal, stderr=terminal, status=143)
    assert ended(shared, "late").state == "cancelled"


def test_a_hang_up_while_the_daemon_is_away_still_cancels(node):
    with Shell(node, "instar", "run", "--pty", "--name", "away", "--env", "PS1=inner:", "sh") as terminal:
        terminal.expect("inner:")
        until(terminal.is_raw)
        terminal.type("echo > half-line")
        terminal.expect("half-line")
        os.kill(daemon := node.status().pid, signal.SIGSTOP)
        terminal.hang_up()
        os.kill(daemon, signal.SIGKILL)
        assert terminal.process.wait(PATIENCE) == 143
    assert ended(node, "away").state == "cancelled" and not (node.dir / "half-line").exists()


def test_a_hang_up_comes_twice_and_the_job_keeps_its_grace(shared, popen):
    script = "trap 'echo stopping; read _; echo saved; exit' TERM; echo up; while :; do sleep 0.02; done"
    run = popen("run", "sh", "-c", script, stdin=subprocess.PIPE)
    for awaited in (b"up", b"stopping"):
        expect(run.stdout, awaited)
        run.send_signal(signal.SIGHUP)
    assert run.communicate("\n", PATIENCE)[0] == "saved\n" and run.returncode == 143


def test_an_ignored_hang_up_stays_ignored(shared):
    script = "echo up-$((1 + 1)); cat; exit 7"
    with Shell(shared, "sh", "-c", f"trap '' HUP; exec instar run sh -c '{script}'") as terminal:
        terminal.expect("up-2")
        terminal.hang_up()
        assert terminal.process.wait(PATIENCE) == 7


@pytest.mark.parametrize("command", ["run", "run --pty", "wait", "logs -f", "events"])
def test_ctrl_c_ends_a_scripts_loop(shared, command):
    job = shared.running(QUIET)
    words, sign = {
        "wait": (f"{shared.finished('exit 3').id} {job.id}", "failed"),
        "logs -f": (job.id, "up-2"),
        "events": ("--cursor 0", "running"),
    }.get(command, (f"sh -c '{QUIET}'", "up-2"))
    with Shell(shared, "bash", "-c", f"for i in 1 2; do instar {command} {words}; echo went on; exit; done") as script:
        script.expect(sign)
        until(lambda: script.is_raw() == ("--pty" in command))
        script.type("\3")
        assert script.process.wait(PATIENCE) == -signal.SIGINT and not script.is_raw()
    shared.client.cancel(job.id)


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT])
@pytest.mark.parametrize("is_queued", [False, True])
def test_run_ends_its_job_and_dies_of_the_signal(shared, popen, signum, is_queued):
    first, name = shared.running(), f"signal-{signum}-{is_queued}"
    options = ["--after-any", first.id] if is_queued else []
    run = popen("run", "--name", name, *options, "sh", "-c", f"ulimit -c 0; {QUIET}")
    id = job_named(shared, name).id
    if not is_queued:
        expect(run.stdout, b"up")
    run.send_signal(signum)
    assert run.wait(PATIENCE) == -signum and shared.client.get_job(id).finished_at
    shared.client.cancel(first.id)


def test_a_reader_that_takes_nothing_does_not_keep_a_terminated_run(shared, popen):
    run = popen("run", "sh", "-c", "head -c 500000 /dev/zero; touch written; exec sleep 600")
    until((shared.dir / "written").exists)
    run.terminate()
    assert run.wait(PATIENCE) == -signal.SIGTERM


def test_input_resumes_after_ctrl_z_bg_and_fg_whatever_befalls_the_daemon(node):
    with Shell(node) as shell:
        shell.type("instar run sh -c 'echo up-$((1 + 1)); read word; echo got-$word'\n")
        shell.expect("up-2")
        run = shell.foreground()
        shell.type("\x1a")
        shell.expect(PROMPT)
        node.client.reconfigure()
        shell.type("bg\n")
        until(lambda: linux.process_stat(run)[0] != b"T")
        node.roll_back()
        node.kill_daemon()
        shell.type("echo mine-$((2 + 2))\n")
        shell.expect("mine-4")
        shell.type("fg\n")
        until(lambda: shell.foreground() == run)
        shell.type("answer\n")
        shell.expect("got-answer")


@pytest.mark.parametrize("options", ["--pty", ""])
def test_a_run_in_the_background_leaves_the_terminal_to_the_shell_until_fg(shared, options):
    with Shell(shared) as shell:
        shell.type(f"instar run {options} sh -c 'echo up-$((1 + 1)); read word; echo got-$word' &\n")
        shell.expect("up-2")
        assert not shell.is_raw()
        shell.type("echo mine-$((2 + 2)); fg\n")
        shell.expect("mine-4")
        until(lambda: shell.foreground() != shell.process.pid and shell.is_raw() == bool(options))
        shell.type("answer\n")
        shell.expect("got-answer")


@pytest.mark.parametrize("stop", [signal.SIGTSTP, signal.SIGSTOP])
def test_a_stopped_pty_run_takes_the_terminal_again_and_passes_on_its_size(shared, stop):
    with Shell(shared) as shell:
        shell.type("instar run --pty sh -c 'until stty size | grep -q \"31 97\"; do sleep 0.02; done; read _'\n")
        until(shell.is_raw)
        os.kill(shell.foreground(), stop)
        shell.expect("Stopped")
        shell.expect(PROMPT)
        shell.resize(31, 97)
        shell.type("fg; echo status-$?\n")
        until(shell.is_raw)
        shell.type("\r")
        shell.expect("status-0")


@pytest.mark.parametrize("command", ["logs", "events"])
def test_a_quiet_stream_ends_when_its_reader_leaves(shared, popen, command):
    job = shared.running(QUIET)
    words = {"logs": ["-f", job.id], "events": ["--cursor", "0"]}
    follower = popen(command, *words[command])
    expect(follower.stdout, f"job {job.id} (sh) running".encode() if command == "events" else b"up-2\n")
    follower.stdout.close()
    assert (follower.wait(PATIENCE), follower.stderr.read()) == (141, "")
    assert alive(job.pid) and shared.client.cancel(job.id)


def test_a_job_with_nothing_more_for_its_reader_outlives_it(shared, popen):
    run = popen("run", "sh", "-c", "echo up; sleep 1.5; exit 7")
    expect(run.stdout, b"up\n")
    run.stdout.close()
    assert run.wait(PATIENCE) == 7


def test_a_plain_cancel_gives_a_job_on_a_terminal_its_grace_and_no_hang_up(shared):
    script = "trap 'sleep 0.1; echo tidied; exit 0' TERM; echo up; while :; do sleep 0.02; done"
    job = shared.running(script, terminal={"rows": 24, "columns": 80})
    until(lambda: shared.output(job.id))
    shared.client.cancel(job.id)
    assert b"tidied" in shared.output(job.id, follow=True)


def test_a_full_disk_fails_stdout_and_changes_no_status_as_stderr(shared):
    with open("/dev/full", "w") as full:
        assert "No space" in shared.cli("run", "--name", "full", "sh", "-c", QUIET, stdout=full, status=125).stderr
        assert ended(shared, "full").state == "cancelled"
        shared.cli("wait", shared.finished("exit 7").id, stderr=full, status=7)
        shared.cli("run", str(BIN / "absent"), stderr=full, status=127)


def test_a_services_part_of_a_line_is_shown_and_no_other_instance_cuts_into_it(idle):
    idle.write("talk", "#!/bin/sh\nmkfifo say$INSTAR_SERVICE_INDEX; exec cat 0<>say$INSTAR_SERVICE_INDEX\n", 0o755)
    idle.configure(f'[services.talk]\ncommand = ["./talk"]\ncwd = "{idle.dir}"\ninstances = 2\nsettle = "0"')
    node = idle.start()
    until(lambda: len(list(node.dir.glob("say*"))) == 2)
    first, second = sorted(node.dir.glob("say*"))
    with node.popen("logs", "-f", "talk") as follower:
        try:
            seen = b""
            for instance, words in ((first, b"."), (first, b".\r50%"), (second, b"whole\n"), (first, b"done\n")):
                instance.write_bytes(words)
                seen += expect(follower.stdout, words)
                if words == b".":
                    node.client.reconfigure()
                    node.kill_daemon()
        finally:
            follower.kill()
    assert seen == b"..\r50%\nwhole\ndone\n"


def test_lines_that_instances_write_in_pieces_stay_whole(idle):
    script = "i=$INSTAR_SERVICE_INDEX; printf begin$i; until test -e go; do sleep 0.02; done; echo end$i"
    command = json.dumps(["sh", "-c", f"{script}; exec sleep 600"])
    idle.configure(f'[services.two]\ncommand = {command}\ncwd = "{idle.dir}"\ninstances = 2\nsettle = "0"')
    node = idle.start()
    until(lambda: node.output("two").count(b"begin") == 2)
    node.write("go", "")
    until(lambda: node.output("two").count(b"end") == 2)
    assert sorted(node.cli("logs", "two").stdout.splitlines()) == ["begin0end0", "begin1end1"]


def test_lost_output_is_said_in_its_place_and_fails_logs(shared, popen):
    job, release = shared.gated("echo after", before="echo before;")
    until(lambda: shared.output(job.id))
    shutil.rmtree(shared.dir / "state/logs" / job.id)
    follower = popen("logs", "-f", job.id, stderr=subprocess.STDOUT)
    said = expect(follower.stdout, b"\n")
    assert f"output of {job.id} is missing here, as ".encode() in said and b"deleted" in said
    release()
    assert follower.stdout.read() == "after\n" and follower.wait(PATIENCE) == 1


def test_run_says_that_leftovers_were_killed_and_succeeds(shared):
    assert "left 1 process behind" in shared.cli("run", "sh", "-c", "sleep 600 &").stderr


def test_a_third_ctrl_c_ends_the_wait_for_a_daemon_that_hangs(shared, popen):
    run = popen("run", "--name", "deaf", "sh", "-c", QUIET)
    expect(run.stdout, b"up")
    os.kill(daemon := shared.status().pid, signal.SIGSTOP)
    try:
        until(lambda: run.send_signal(signal.SIGINT) or run.poll() is not None)
    finally:
        os.kill(daemon, signal.SIGCONT)
    assert run.returncode == -signal.SIGINT and "instar ps" in run.stderr.read()
    shared.client.cancel(job_named(shared, "deaf").id)
