"""attach."""

import signal
import subprocess

from tests.support.harness import PATIENCE, Terminal, until


def test_a_shell_can_be_left_and_joined_again_across_the_daemons(node):
    id = node.submit("--pty", "sh")
    with Terminal(node, "attach", id) as first:
        first.expect("Ctrl-]")
        until(lambda: not first.echoes())
        first.type("x=$((6 * 7)); echo set-$x\r")
        first.expect("set-42")
        first.type("\x1d")
        assert first.status() == 0 and "runs on" in first.seen and first.echoes()
    node.client.reconfigure()
    with Terminal(node, "attach", id) as second:
        second.expect("set-42")
        node.roll_back()
        node.kill_daemon()
        second.resize(30, 100)
        until(lambda: second.type("stty size\r") or b"30 100" in node.output(id))
        second.type("exit $x\r")
        assert second.status() == 42 and second.echoes()


def heed_ctrl_c():
    """A suite that was started in the background has it ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_input_goes_on_where_the_last_left_off_and_only_its_end_ends_the_jobs(shared):
    id = shared.submit("--stdin", "sh", "-c", "cat; exit 3")
    for stdin in (subprocess.PIPE, subprocess.DEVNULL):
        with shared.popen("attach", id, stdin=stdin, preexec_fn=heed_ctrl_c) as guest:
            if guest.stdin:
                print("one", file=guest.stdin, flush=True)
            assert guest.stdout.readline() == "one\n"
            guest.send_signal(signal.SIGINT)
            assert guest.wait(PATIENCE) == -signal.SIGINT
    large = "x" * 300_000 + "\n"
    assert shared.cli("attach", id, input=large, status=3).stdout == f"one\n{large}"
    assert "has ended as failed" in shared.cli("attach", id, status=125).stderr


def test_a_job_with_no_input_cannot_be_joined(shared):
    job = shared.running()
    assert f"instar logs -f {job.id}" in shared.cli("attach", job.id, status=125).stderr
    shared.client.cancel(job.id)
