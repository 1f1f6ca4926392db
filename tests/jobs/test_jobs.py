"""Jobs as their users see them, through the command line."""

import json
import os
import resource
import signal
import subprocess

import pytest

from instar.errors import CallError
from tests.support.harness import PATIENCE, alive, until


@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 3", 3), ("kill -USR1 $$", 138)])
def test_run_relays_output_and_status(shared, script, status):
    result = shared.cli("run", "sh", "-c", f"echo out; echo err >&2; {script}", status=status)
    assert result.stdout == "out\n" and result.stderr.startswith("err\n")


def test_submit_show_ps_and_wait(shared):
    id = shared.cli("submit", "--name", "nap", "--label", "team=ml", "--", "sleep", "600").stdout.strip()
    until(lambda: "running" in shared.cli("show", id).stdout)
    assert [line.split()[:2] for line in shared.cli("ps", "--label", "team=ml").stdout.splitlines()[1:]] == [
        [id, "nap"]
    ]
    assert "sleep" in shared.cli("pids", id).stdout
    shared.cli("cancel", id)
    assert "cancelled by" in shared.cli("wait", id, status=143).stderr
    assert json.loads(shared.cli("ps", "--label", "team=ml", "--json").stdout)["jobs"] == []
    assert id in shared.cli("ps", "--state", "cancelled").stdout
    shared.cli("cancel", id)


def test_wait_gives_the_first_failure_in_argument_order(shared):
    ids = [shared.sh(f"exit {code}") for code in (0, 5, 4)]
    shared.cli("wait", *ids, status=5)
    assert "there is no job 99999" in shared.cli("wait", ids[0], "99999", status=125).stderr


def test_a_job_that_exits_0_when_stopped_did_not_succeed(shared):
    script = "trap 'exit 0' TERM; echo up; while :; do sleep 0.05; done"
    job = shared.running(script)
    until(lambda: shared.output(job.id))
    shared.cli("cancel", job.id)
    shared.cli("wait", job.id, status=143)
    assert "time limit of 300ms" in shared.cli("run", "--time", "300ms", "sh", "-c", script, status=124).stderr


def test_signal_reaches_the_main_process_once_per_key(shared):
    job = shared.running("trap 'echo usr1' USR1; trap 'exit 9' USR2; echo up; while :; do sleep 0.02; done")
    until(lambda: shared.output(job.id))
    for _ in range(2):
        shared.client.signal(job.id, signal.SIGUSR1, key="poke")
        until(lambda: b"usr1" in shared.output(job.id))
    shared.cli("signal", "usr2", job.id)
    assert (shared.client.wait(job.id).exit_code, shared.output(job.id)) == (9, b"up\nusr1\n")
    assert "has no process" in shared.cli("signal", "TERM", job.id, status=1).stderr


def test_a_key_starts_one_job(shared):
    first = shared.cli("submit", "--key", "k", "true").stdout
    assert shared.cli("submit", "--key", "k", "true", env={**shared.env, "OTHER": "shell"}).stdout == first
    assert "different request" in shared.cli("submit", "--key", "k", "false", status=1).stderr


def test_ctrl_c_cancels_a_run(shared):
    run = shared.popen(
        "run", "sh", "-c", "echo $$; exec sleep 600", preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)
    )
    pid = int(run.stdout.readline())
    run.send_signal(signal.SIGINT)
    assert "cancelled" in run.communicate(timeout=PATIENCE)[1]
    assert run.returncode == -signal.SIGINT and not alive(pid)


def test_a_run_whose_reader_leaves_is_cancelled(shared):
    run = shared.popen("run", "sh", "-c", "while :; do echo $$; sleep 0.01; done")
    pid = int(run.stdout.readline())
    run.stdout.close()
    assert (run.wait(PATIENCE), run.stderr.read()) == (141, "")
    until(lambda: not alive(pid))


def test_bytes_stay_bytes(shared):
    odd = b"caf\xe9 \xff\n$(x) \x1b[31m"
    env = {**shared.env, "ODD": odd}
    script = 'printf "%s|%s" "$1" "$ODD"'
    assert (
        shared.cli("run", "--name", odd, "sh", "-c", script, "-", odd, env=env, text=False).stdout == odd + b"|" + odd
    )
    listing = shared.cli("ps", "--all").stdout
    assert r"caf\xe9 \xff\n$(x) \x1b[31m" in listing and "\x1b" not in listing


def test_the_command_line_passes_its_context_and_rpc_does_not(shared):
    script = "echo $PWD $(umask) $MINE-$FILED-$SET $INSTAR_JOB_ID"
    shared.write("vars", b"\xef\xbb\xbfexport FILED='b'\r\nSET=old\r\n")
    env = {**shared.env, "MINE": "a", "INSTAR_JOB_ID": "stale"}
    arguments = ("--env-file", "vars", "--env", "SET=c", "sh", "-c", script)
    *said, id = shared.cli("run", *arguments, env=env, umask=0o027).stdout.split()
    assert said == [str(shared.dir), "0027", "a-b-c"] and id.isdigit()
    assert " -b-c " in shared.cli("run", "--clear-env", *arguments, env=env).stdout
    clean = shared.output(shared.client.submit(["env"]), follow=True).decode()
    assert {line.split("=")[0] for line in clean.splitlines()} == {
        "HOME",
        "INSTAR_JOB_ID",
        "INSTAR_RUN",
        "LOGNAME",
        "PATH",
        "USER",
    }


def test_a_job_inherits_nothing_by_accident(idle):
    def taint():
        signal.signal(signal.SIGQUIT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os.nice(5 if os.geteuid() == 0 else 0)
        with open("/proc/self/oom_score_adj", "w") as file:
            file.write("300")

    with open(os.devnull) as stray:
        node = idle.start(preexec_fn=taint, pass_fds=[stray.fileno()])
    pid = until(lambda: node.client.get_job(node.client.submit(["sleep", "600"], key="x")).pid)
    with open(f"/proc/{pid}/status") as file:
        status = dict(line.strip().split(":\t") for line in file if ":\t" in line.strip())
    assert int(status["SigBlk"], 16) == int(status["SigIgn"], 16) == 0
    until(lambda: sorted(os.listdir(f"/proc/{pid}/fd")) == ["0", "1", "2"])
    for fd in "012":
        with open(f"/proc/{pid}/fdinfo/{fd}") as file:
            assert not int(file.read().split()[3], 8) & os.O_NONBLOCK
    with open(f"/proc/{pid}/oom_score_adj") as file:
        assert int(file.read()) == 0
    assert os.sched_getaffinity(pid) >= os.sched_getaffinity(0) and os.getsid(pid) == pid
    assert os.getpriority(os.PRIO_PROCESS, pid) == 0 or os.geteuid() != 0
    assert resource.prlimit(pid, resource.RLIMIT_NOFILE)[0] == 1024


@pytest.mark.parametrize(
    ("content", "mode", "options", "status", "words"),
    [
        (None, 0, (), 127, "cannot run ./program: not found"),
        (b"#!/bin/sh\n", 0o644, (), 126, "chmod +x"),
        (b"#!/bin/sh\r\necho\r\n", 0o755, (), 126, "CRLF"),
        (b"\xef\xbb\xbf#!/bin/sh\n", 0o755, (), 126, "byte order mark"),
        (b"#!/no/python\n", 0o755, (), 126, "interpreter /no/python does not exist"),
        (b"echo\n", 0o755, (), 126, "#!/bin/sh"),
        (b"#!/bin/sh\n", 0o755, ("--cwd", "/no/where"), 126, "cannot enter the directory /no/where: No such"),
        (b"#!/bin/sh\n", 0o755, ("--output", "no/log"), 126, "cannot open no/log for its output: No such"),
    ],
)
def test_a_failed_launch_names_the_step_and_the_cause(shared, content, mode, options, status, words):
    (shared.dir / "program").unlink(missing_ok=True)
    if content:
        shared.write("program", content, mode)
    assert words in shared.cli("run", *options, "./program", status=status).stderr


def test_output_files_are_the_users_own(shared):
    id = shared.cli("submit", "--output", "out-%j-100%%", "sh", "-c", "echo a; echo b >&2").stdout.strip()
    shared.cli("wait", id)
    assert (shared.dir / f"out-{id}-100%").read_text() == "a\nb\n"
    assert f"out-{id}" in shared.cli("logs", id, status=1).stderr


def test_a_launch_that_hangs_on_a_path_holds_up_nothing(shared):
    os.mkfifo(shared.dir / "nobody-reads")
    stuck = shared.sh("true", output="nobody-reads")
    assert shared.finished("true").state == "succeeded"
    assert shared.client.get_job(stuck).state == "starting"
    shared.client.cancel(stuck)
    assert shared.client.wait(stuck).state == "cancelled"


def test_reopening_stderr_truncates_nothing(shared):
    job = shared.finished("echo one >&2; echo two >/dev/stderr")
    assert shared.cli("logs", "--stderr", job.id).stdout == "one\ntwo\n"


def test_max_running_queues_jobs_and_says_why(idle):
    idle.configure("[queue]\nmax_running = 1")
    node = idle.start()
    _, release = node.gated()
    waiting, dropped = node.sh("true"), node.sh("touch ran")
    assert "queue.max_running is 1" in node.cli("ps").stdout
    assert node.client.cancel(dropped).state == "cancelled"
    release()
    assert node.client.wait(waiting).state == "succeeded" and not (node.dir / "ran").exists()


def test_jobs_wait_when_descriptors_run_short(idle):
    node = idle.start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100)))
    ids = [node.sh("exec sleep 600") for _ in range(40)]
    until(lambda: "ulimit -Hn" in (node.client.get_job(ids[-1]).reason or ""))
    assert node.status().jobs["failed"] == 0


@pytest.mark.parametrize(
    "options", [{"cwd": "relative"}, {"env": {"A=B": ""}}, {"env": {"A": "\0"}}, {"time_seconds": 0}, {"cpuset": "x"}]
)
def test_bad_requests_are_refused(shared, options):
    with pytest.raises(CallError) as caught:
        shared.client.submit(["true"], **options)
    assert caught.value.name in ("io.instar.InvalidRequest", "io.instar.NotEnforceable")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("submit", "--time", "60", "true"), "60s for seconds or 60m for minutes"),
        (("submit", "--time", "30:00", "true"), "ambiguous"),
        (("submit", "--tim", "1m", "true"), "unrecognized"),
        (("submit",), "give a command"),
        (("stauts",), "did you mean status?"),
        (("signal", "NOPE", "1"), "not a signal"),
        ((), "COMMAND"),
    ],
)
def test_wrong_usage_exits_2(idle, arguments, words):
    assert words in idle.cli(*arguments, status=2).stderr


def test_no_daemon_says_how_to_start_one(idle):
    assert f"instard --detach --dir {idle.dir}" in idle.cli("status", status=3).stderr
    idle.cli("run", "true", status=125)


def test_output_that_cannot_be_written_is_a_failure(shared):
    with open("/dev/full", "w") as full:
        assert "No space left" in shared.cli("status", stdout=full, status=1).stderr


def test_status_starts_without_the_heavy_imports(shared):
    command = [shared.bin / "python", "-X", "importtime", "-m", "instarctl", "status"]
    imported = subprocess.run(command, env=shared.env, capture_output=True, text=True, check=True).stderr
    assert "instarctl.main" in imported and "msgspec" not in imported and "trio" not in imported


def test_output_can_be_sent_to_the_other_stream(shared):
    assert shared.cli("run", "--output", "/dev/stderr", "echo", "hi").stderr == "hi\n"


def test_a_closed_stdout_is_no_failure(shared):
    assert shared.cli("submit", "true", preexec_fn=lambda: os.close(1)).stderr == ""


def test_the_limits_on_commands_and_paths_count_bytes(shared):
    assert shared.client.wait(shared.client.submit(["true", *["e" * 50_000] * 5])).state == "succeeded"
    with pytest.raises(CallError, match="at most 256 KiB"):
        shared.client.submit(["true", *["é" * 50_000] * 3])
    with pytest.raises(CallError, match="4096 bytes"):
        shared.sh("true", output="é" * 3000)


def test_a_client_that_cannot_read_nul_can_ask_for_escapes(shared):
    id = shared.client.submit(["true", b"caf\xe9", "\\u0000e9"])
    with shared.raw() as raw:
        assert raw.call("Wait", id=id)["job"]["command"][1:] == ["caf\0e9", "\\u0000e9"]
        assert raw.call("GetJob", id=id, escapeBytes=True)["job"]["command"][1:] == ["caf\\xe9", "\\u0000e9"]
        listed = raw.call("ListJobs", all=True, limit=1000, escapeBytes=True)["jobs"]
        assert "caf\\xe9" in listed[-1]["command"]
        raw.send("Events", {"cursor": shared.status().cursor - 1, "escapeBytes": True}, more=True)
        assert "\0" not in "".join(raw.receive()["parameters"]["job"]["command"])
