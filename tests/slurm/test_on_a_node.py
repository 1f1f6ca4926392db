"""What the real Slurm cannot be the oracle for: handoffs, crashes, limits, users and terminals."""

import os
import signal
import socket
import stat

import pytest

from instar._channel import Channel
from instar.errors import LimitExceeded
from instarslurm import COMMANDS
from instarslurm.connection import Connection
from tests.support.harness import PATIENCE, Terminal, alive, kill_keeper, until
from tests.support.slurm import Slurm

pytestmark = pytest.mark.long

GATE = "until [ -e {0} ]; do sleep 0.02; done"


@pytest.fixture
def slurm(idle):
    return Slurm(idle)


def appears(slurm, name):
    return until(lambda: (slurm.work / name).exists() and (slurm.work / name).read_text(), name)


def test_steps_and_waits_in_flight_survive_everything(slurm):
    node, task = slurm.node, f"sh -c 'echo before; {GATE.format('go')}; echo after'"
    script = f"srun -l {task} & {GATE.format('next')}; srun -n1 echo in turn; wait; exit 5"
    waiter = slurm.popen("sbatch", "--wait", "-n2", "--wrap", script)
    alone = until(lambda: slurm.output(1).count("before") == 2) and slurm.popen("sh", "-c", f"srun {task}")
    assert alone.stdout.readline() == "before\n"
    (slurm.work / "next").touch()
    until(lambda: "waits for others" in slurm.output(1))
    node.shake()
    node.cli("shutdown")
    node.front.wait(PATIENCE)
    (slurm.work / "go").touch()
    assert alone.stdout.readline() == "after\n"  # Output needs no daemon.
    until(lambda: slurm.output(1).count("after") == 2)
    node.start()
    assert waiter.communicate(timeout=PATIENCE) == ("Submitted batch job 1\n", "") and waiter.returncode == 5
    assert alone.communicate(timeout=PATIENCE) == ("", "") and alone.returncode == 0
    assert sorted(slurm.output(1).splitlines())[:-1] == ["0: after", "0: before", "1: after", "1: before", "in turn"]
    listed = slurm.run("sacct", "-nP", "-o", "jobid,state").stdout.split()
    assert listed == ["1|FAILED", "1.batch|FAILED", "1.0|COMPLETED", "1.1|COMPLETED", "2|COMPLETED", "2.0|COMPLETED"]


def test_a_step_waits_for_a_daemon_that_is_stopped_and_outlives_its_keeper(slurm):
    id = slurm.sbatch(
        f"echo up; {GATE.format('go')}; srun sh -c 'echo step; {GATE.format('end')}; exit 3'; echo $? >rc"
    )
    until(lambda: slurm.output(id))
    slurm.node.cli("shutdown")
    slurm.node.front.wait(PATIENCE)
    with socket.socket(socket.AF_UNIX) as stand_in:  # It shows that srun has tried, and found no daemon.
        stand_in.bind(str(slurm.node.socket))
        stand_in.listen()
        stand_in.settimeout(PATIENCE)
        (slurm.work / "go").touch()
        stand_in.accept()[0].close()
    slurm.node.socket.unlink()
    slurm.node.start()
    until(lambda: "step" in slurm.output(id))
    kill_keeper(slurm.node)
    (slurm.work / "end").touch()
    assert appears(slurm, "rc") == "3\n"


def test_limits_are_enforced_and_the_jobs_are_ordinary(slurm):
    hog = "python3 -c 'b\"x\" * (400 << 20)'"
    slurm.run("sbatch", "-W", "-J", "hog", "--mem=60M", "-c2", "--wrap", f"srun {hog}; true", status=1)
    assert "out of memory" in slurm.run("sh", "-c", f"srun --mem=60M {hog}", status=137).stderr
    job = slurm.node.client.get_job("1")
    assert (job.name, job.state, job.limits.cpus, job.limits.memory_bytes) == ("hog", "oom", 2, 60 << 20)
    assert "hog" in slurm.node.cli("ps", "--all").stdout
    assert slurm.run("sacct", "-XnP", "-j1", "-ostate,exitcode").stdout == "OUT_OF_MEMORY|0:125\n"
    late = slurm.popen("sbatch", "-W", "-t1", "--wrap", "trap 'exit 0' TERM; echo up; sleep 600 & wait")
    until(lambda: slurm.output(3))
    slurm.node.client.update("3", time_seconds=0.01)
    assert late.wait(PATIENCE) == 1
    rows = slurm.run("squeue", "-h", "-tall", "-o%i %t %r", "-Si").stdout.splitlines()
    assert rows == ["1 OOM NonZeroExitCode", "2 OOM NonZeroExitCode", "3 TO TimeLimit"]


def test_without_cgroups_only_what_asks_for_no_limit_runs(make_node):
    node = make_node("none").start()
    node.cli("slurm", "sbatch", "-W", "-a", "0-1", "--wrap", "true")
    assert node.cli("slurm", "srun", "echo", "hi").stdout == "hi\n"
    for limit in ("--mem=1G", "-c1", "-n2"):
        assert "cannot enforce" in node.cli("slurm", "sbatch", limit, "--wrap", "true", status=1).stderr


def test_a_task_is_found_by_its_number_and_requeues_itself_alone(slurm):
    script = f'echo "$SLURM_JOB_ID ${{SLURM_RESTART_COUNT-}}"; {GATE.format("go")}'
    script += "; [ $SLURM_JOB_ID$SLURM_RESTART_COUNT != 1 ] || { scontrol requeue 1; sleep 600; }"
    slurm.sbatch(script, "-a", "5-7", "-o", "made/%A_%a/log")
    assert [appears(slurm, f"made/1_{index}/log") for index in (5, 6, 7)] == ["2 \n", "3 \n", "1 \n"]
    assert slurm.sbatch("true", "-d", "afternotok:2") == "4"
    slurm.node.shake()
    slurm.run("scancel", "2")
    assert slurm.node.client.wait("4").state == "succeeded"
    (slurm.work / "go").touch()
    slurm.node.client.wait("1")
    assert [slurm.node.client.get_job(f"1_{index}").run for index in (5, 6, 7)] == [1, 1, 2]
    assert (slurm.work / "made/1_7/log").read_text() == "1 \n1 1\n"
    again = slurm.node.client.rerun("1", failed=True)
    slurm.node.client.wait(again)
    assert appears(slurm, f"made/{again}_5/log") == f"{again} \n"


def test_singletons_that_are_submitted_at_once_run_one_by_one(slurm):
    script = f"mkdir lock && {GATE.format('go')} && rmdir lock"
    waiters = [slurm.popen("sbatch", "-W", "-J", "one", "-d", "singleton", "--wrap", script) for _ in range(6)]
    ids = sorted(each.stdout.readline().split()[-1] for each in waiters)
    assert [len(slurm.node.client.get_job(id).after_any) for id in ids] == list(range(6))
    (slurm.work / "go").touch()
    assert [each.wait(PATIENCE) for each in waiters] == [0] * 6


def test_a_job_inherits_nothing_that_describes_another(slurm):
    inner = "sbatch -W -o inner --wrap 'echo ${SLURM_ARRAY_TASK_ID-no} ${SLURM_NTASKS-no} $SLURM_JOB_ID'"
    slurm.run("sbatch", "-W", "-a", "3", "-n", "2", "--wrap", inner)
    assert appears(slurm, "inner") == "no no 2\n"


def test_signals_to_srun(slurm):
    task = "trap 'echo usr1' USR1; trap 'echo int' INT; trap 'exit 0' TERM; echo $$; while :; do sleep 0.02; done"
    for ending, status, state in (
        (signal.SIGTERM, 143, "cancelled"),
        (signal.SIGINT, -2, None),
        (signal.SIGKILL, -9, None),
    ):
        srun = slurm.popen("srun", "sh", "-c", task)
        pid = int(srun.stdout.readline())
        for signum, word in ((signal.SIGUSR1, "usr1\n"), (signal.SIGINT, "int\n")):
            srun.send_signal(signum)
            assert srun.stdout.readline() == word
        srun.send_signal(ending)
        assert srun.wait(PATIENCE) == status
        job = slurm.node.client.wait(slurm.node.client.list_jobs(all=True).jobs[-1].id)
        assert not alive(pid) and job.state in ([state] if state else ["cancelled", "failed"])


def test_a_queued_srun_takes_its_job_with_it(slurm):
    slurm.sbatch("sleep 600", "--exclusive")
    srun = slurm.popen("srun", "touch", "ran")
    assert "job 2 is queued: waits for 1 CPU" in srun.stderr.readline()
    srun.send_signal(signal.SIGINT)
    assert srun.wait(PATIENCE) == -signal.SIGINT and slurm.node.client.get_job("2").state == "cancelled"
    assert "could not start within 1 s" in slurm.run("srun", "-I1", "touch", "ran", status=1).stderr
    killed = slurm.popen("srun", "touch", "ran")
    assert "job 4 is queued" in killed.stderr.readline()
    killed.kill()
    killed.wait()
    slurm.run("scancel", "1")
    assert slurm.node.client.wait("4").state == "failed" and not (slurm.work / "ran").exists()


def test_the_last_words_of_a_cancelled_step_arrive(slurm):
    task = "trap 'sleep 0.2; echo saved; exit' TERM; echo up; while :; do sleep 0.02; done"
    id = slurm.sbatch(f'srun -l sh -c "{task}"', "-n2")
    until(lambda: slurm.output(id).count("up") == 2)
    slurm.run("scancel", id)
    slurm.node.client.wait(id)
    assert {"0: saved", "1: saved"} <= set(slurm.output(id).splitlines())


def test_output_is_whole_or_srun_fails(slurm):
    lines = slurm.run("srun", "-n4", "sh", "-c", "seq -f $SLURM_PROCID-%g 30000").stdout.splitlines()
    assert sorted(lines) == sorted(f"{rank}-{number}" for rank in range(4) for number in range(1, 30001))
    data = os.urandom(1 << 20)
    assert slurm.run("srun", "cat", input=data, text=False).stdout == data
    assert "No space left" in slurm.run("sh", "-c", "srun -l echo lost >/dev/full", status=1).stderr
    assert slurm.run("sh", "-c", "srun -n2 yes | head -1").stdout == "y\n"
    slurm.run("sh", "-c", "{ echo a; srun echo b; echo c; } >file")
    assert appears(slurm, "file") == "a\nb\nc\n"


@pytest.mark.parametrize("command", [("srun", "--pty", "sh"), ("salloc", "sh")], ids=lambda words: words[0])
def test_an_interactive_shell(slurm, command):
    with Terminal(slurm.node, "slurm", *command, env={**slurm.env, "PS1": "ready> "}) as terminal:
        terminal.expect("ready> ")
        slurm.node.shake()
        terminal.type("srun sh -c 'echo in $SLURM_JOB_ID.; exec sleep 600'\n")
        terminal.expect("in 1.")
        terminal.type("\x03")
        terminal.expect("ready> ")
        terminal.resize(30, 100)
        terminal.type("until stty size | grep ' 1.0'; do sleep 0.02; done; exit 4\n")
        terminal.expect("30 100")
        assert terminal.status() == 4 and terminal.echoes()


def test_salloc_runs_in_the_background_of_a_terminal(slurm):
    with Terminal(slurm.node, "run", "--pty", "sh", "-mc", "salloc echo all done & wait $!", env=slurm.env) as terminal:
        terminal.expect("all done")
        assert terminal.status() == 0


def test_odd_text_breaks_no_row_and_runs_nothing(slurm):
    name, comment = "a|b\n2|COMPLETED $(touch x) \x1b[2J %j", "x JobState=COMPLETED\n\udcff"
    id = slurm.sbatch("true", "-H", "-J", name, "--comment", comment)
    every = ("ntasks", "cpus-per-task", "mem-per-cpu", "gres", "gpus", "partition", "account", "qos", "script")
    forged = {"slurm": "batch"} | {f"slurm.{each}": "²|\n x=y" for each in every}
    slurm.node.client.submit(["true"], hold=True, labels=forged)
    for command in (("squeue", "-o", "%all"), ("sacct", "-P", "-o", "all")):
        header, *rows = slurm.run(*command).stdout.splitlines()
        assert [row.count("|") for row in rows] == [header.count("|")] * 2 and "".join(rows).isprintable()
    shown = slurm.run("scontrol", "-o", "show", "job").stdout
    assert [word for word in shown.split() if word.startswith("JobState=")] == ["JobState=PENDING"] * 2
    assert [len(row.split()) for row in slurm.run("squeue", "-h").stdout.splitlines()] == [8, 8]
    slurm.run("scancel", "--name", name)
    assert slurm.node.client.wait(id).state == "cancelled" and not (slurm.work / "x").exists()
    assert "is empty" in slurm.run("scancel", "--name", "", status=1).stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_users_control_only_their_own(idle, user_named):
    slurm, ann = Slurm(idle, '[access]\nusers = ["nobody"]\n'), user_named("nobody")
    slurm.work.chmod(0o777)

    def as_ann(*words, **options):
        return ann.run("instar-slurm", *words, env=slurm.env, **options)

    roots = slurm.sbatch("sleep 600")
    as_ann("sbatch", "-W", "-D", slurm.work, "-o", "new/%u", "--wrap", "id -un")
    assert appears(slurm, "new/nobody") == "nobody\n" and (slurm.work / "new").owner() == "nobody"
    for words in (("scancel", roots), ("scontrol", "requeue", roots), ("srun", "--jobid", roots, "true")):
        assert "only" in as_ann(*words, status=1).stderr
    assert "only" in as_ann("scancel", "-u", "root", status=1).stderr
    as_ann("scancel", "--name", "wrap")
    assert as_ann("squeue", "-ho", "%i %u %t").stdout == f"{roots} root R\n"
    assert as_ann("sacct", "-XnP", "-o", "user").stdout == "nobody\n"
    assert "may not use" in user_named("bin").run("instar-slurm", "squeue", env=slurm.env, status=1).stderr


def test_link_overwrites_nothing_of_anothers(idle):
    folder = idle.dir / "a/bin"
    for _ in range(2):
        idle.cli("slurm", "link", folder)
    assert sorted(os.listdir(folder)) == sorted(COMMANDS)
    (folder / "sbatch").unlink()
    (folder / "srun").unlink()
    (folder / "srun").write_text("theirs")
    assert "srun is not ours" in idle.cli("slurm", "link", folder, status=1).stderr
    assert stat.S_ISREG((folder / "srun").lstat().st_mode) and not (folder / "sbatch").exists()
    assert "no daemon" in idle.cli("slurm", "squeue", status=1).stderr
    for name in COMMANDS:
        assert idle.cli("slurm", name, "--help").stdout.startswith(f"usage: {name}")


def test_submit_names_the_command_that_reads_directives(node):
    script = node.write("job.sh", "#!/bin/sh\n#SBATCH --time=5\ntrue\n", 0o755)
    for words in (("submit", "./job.sh"), ("submit", "--script", script), ("run", "sh", "job.sh")):
        assert "`instar slurm sbatch` reads them" in node.cli(*words).stderr
    assert node.cli("submit", "cat", "job.sh").stderr == ""


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_more_steps_than_connections(idle, user_named):
    slurm = Slurm(idle, '[access]\nusers = ["nobody"]\n[rpc]\nmax_connections_per_user = 3\n')
    slurm.work.chmod(0o777)
    ann = user_named("nobody")
    step = f"{ann.command('instar-slurm')} srun -n1 sh -c 'touch $0; {GATE.format('go')}' step$i"
    script = f"for i in $(seq 10); do {step} & done; wait"
    ann.run("instar-slurm", "sbatch", "-n4", "-D", slurm.work, "--wrap", script, env=slurm.env)
    until(lambda: slurm.output(1).count("waits for others") == 6 and len(list(slurm.work.glob("step*"))) == 4)
    assert ann.run("instar-slurm", "squeue", "-ho%t", env=slurm.env).stdout == "R\n"
    (slurm.work / "go").touch()
    slurm.node.client.wait("1")
    assert len(list(slurm.work.glob("step*"))) == 10 and "error" not in slurm.output(1)


def test_a_name_chooses_only_its_own_job(slurm):
    ids = [slurm.sbatch("true", "-H", "-J", name) for name in ("a", "b", "a,b", "seed=1")]
    slurm.run("scancel", "-n", "a,b")
    slurm.run("scontrol", "release", "Name=seed=1")
    slurm.node.client.wait(ids[3])
    assert [slurm.node.client.get_job(id).state for id in ids] == ["queued", "queued", "cancelled", "succeeded"]


def test_an_update_reaches_the_tasks_that_run(slurm):
    id = slurm.sbatch("sleep 600", "-a", "0-2%2", "-t", "10")
    slurm.node.in_run(f"{id}_1", 1)
    slurm.run("scontrol", "update", f"JobId={id}", "TimeLimit+=5", "JobName=new")
    assert slurm.run("squeue", "-ho%l", "-n", "new").stdout.split() == ["15:00"] * 3
    slurm.run("scontrol", "requeuehold", f"{id}_0")
    slurm.node.in_run(f"{id}_2", 1)
    slurm.run("scontrol", "update", f"JobId={id}", "JobName=old")
    slurm.run("scontrol", "update", f"JobId={id}_1", "JobName=keep")
    slurm.run("scancel", "-n", "old")
    assert [slurm.node.client.wait(f"{id}_{index}").state for index in (0, 2)] == ["cancelled"] * 2
    assert slurm.node.client.get_job(f"{id}_1").state == "running"


def test_a_job_of_instars_does_not_pass_for_the_one_that_submitted_it(slurm):
    slurm.sbatch(f"{slurm.node.bin}/instar run -n -- srun sh -c 'echo $INSTAR_STEP_ID'")
    assert slurm.node.client.wait("1").state == "succeeded" and slurm.output(1) == "1.1\n"


def test_a_huge_array_is_listed_in_one_page(slurm):
    id = slurm.sbatch("true", "-H", "-a", "0-999999")
    slurm.run("scancel", f"{id}_[7,500000]")
    page = slurm.node.client.list_jobs(ids=[id], tasks=True)
    assert ([job.id for job in page.jobs], page.next) == ([id, f"{id}_7", f"{id}_500000"], None)
    assert slurm.run("squeue", "-ho%i").stdout == f"{id}_[0-6,8-499999,500001-999999]\n"


def test_a_launch_is_all_or_nothing_and_a_mistake_makes_no_folder(slurm):
    for rank in range(5):
        (slurm.work / f"in{rank}").touch()
    assert "cannot open" in slurm.run("srun", "-n6", "-i", "in%t", "touch", "ran", status=1).stderr
    slurm.node.client.wait("1")
    os.mkfifo(slurm.work / "fifo1")
    (slurm.work / "fifo0").touch()
    stuck = slurm.popen("srun", "-n2", "-i", "fifo%t", "-o", "opened", "touch", "ran")
    until((slurm.work / "opened").exists)
    stuck.terminate()
    assert stuck.wait(PATIENCE) == -signal.SIGTERM
    assert "write the path out" in slurm.run("sbatch", "-o", "~/log", "--wrap", "true", status=1).stderr
    assert "write the path out" in slurm.run("srun", "--error=~/log", "true", status=1).stderr
    assert "cannot enter" in slurm.run("sbatch", "-W", "-D", "nosuch", "--wrap", "true", status=126).stderr
    assert not {"ran", "~"} & set(os.listdir(slurm.work))
    assert slurm.run("env", "SLURM_NTASKS=2", "srun", "echo", "x").stdout == "x\nx\n"
    assert "one node" in slurm.run("env", "SLURM_NNODES=2", "srun", "true", status=1).stderr


def test_srun_needs_no_daemon_and_no_reader_to_end(slurm):
    stalled = slurm.popen("srun", "-l", "yes")
    assert stalled.stdout.readline() == "0: y\n"
    stalled.terminate()
    assert stalled.wait(PATIENCE) == 143
    srun = slurm.popen("srun", "sh", "-c", "echo up; exec sleep 600")
    assert srun.stdout.readline() == "up\n"
    slurm.node.cli("shutdown")
    srun.terminate()
    assert srun.wait(PATIENCE) == 143


def test_a_stopped_job_is_no_success_without_the_daemon(slurm):
    task = f"trap 'echo term; {GATE.format('go')}; exit 0' TERM; echo up; while :; do sleep 0.02; done"
    srun = slurm.popen("srun", "--exclusive", "sh", "-c", task)
    assert srun.stdout.readline() == "up\n"
    queued = slurm.popen("srun", "true")
    assert "is queued" in queued.stderr.readline()
    slurm.node.client.cancel("1", grace_seconds=600)
    assert srun.stdout.readline() == "term\n"
    slurm.node.cli("shutdown")
    slurm.node.front.wait(PATIENCE)
    queued.terminate()
    (slurm.work / "go").touch()
    assert (srun.wait(PATIENCE), queued.wait(PATIENCE)) == (143, 143)


def test_a_small_step_passes_a_large_one_that_waits(slurm):
    gates = [f"srun -n1 sh -c 'echo up; {GATE.format(name)}' &" for name in ("done", "room")]
    script = (
        f"{' '.join(gates)} {GATE.format('large')}; srun -n2 true & {GATE.format('small')}; srun -n1 touch done; wait"
    )
    id = slurm.sbatch(script, "-n2")
    for seen, times, gate in (("up\n", 2, "large"), ("waits", 1, "small"), ("waits", 2, "room")):
        until(lambda seen=seen, times=times: slurm.output(id).count(seen) == times)
        (slurm.work / gate).touch()
    assert slurm.node.client.wait(id, timeout=PATIENCE).state == "succeeded"


def test_a_call_that_meets_the_cap_is_sent_again_with_its_key(monkeypatch):
    keys = []

    def call(self, method, deadline, key):
        keys.append(key)
        if len(keys) == 1:
            raise LimitExceeded("io.instar.LimitExceeded", {"message": "see rpc.max_connections"})

    monkeypatch.setattr(Channel, "call", call)
    Connection("nowhere").call("Submit")
    assert keys == [keys[0]] * 2
