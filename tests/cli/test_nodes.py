"""Other nodes, through real sshds."""

import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from instar.aio import AsyncClient
from instar.client import Client
from instar.errors import NoDaemon
from instar.messages import Part
from tests.support.cluster import SSHD, Cluster
from tests.support.harness import BIN, DOOMED, PATIENCE, ROOT, alive, hook, until
from tests.support.installs import Environment, build_wheel, copy_source
from tests.support.shells import Shell, expect, heed_signals, job_named

pytestmark = [pytest.mark.long, pytest.mark.skipif(not SSHD, reason="needs sshd"), pytest.mark.xdist_group("nodes")]

ALL, THREE = "n[1-8]", "n[1-3]"
AWKWARD = ["a b", "it's", '"q"', "$HOME", "`id`", "%h %n %%", "two\nlines", "", "-w", "\\", "caf\udce9"]


@pytest.fixture(scope="module")
def eight(daemons):
    cluster = Cluster(8)
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(eight):
    yield eight
    eight.reset()


def configure(cluster, count, **extra):
    for name, node in cluster.nodes.items():
        node.configure(f"[queue]\ncpus = {count}\n" + extra.get(name, ""), probation="0.2s")


def cpus(cluster):
    return [node.status().total.cpus for node in cluster.nodes.values()]


def test_a_fleet_takes_a_good_config_and_one_that_fails_on_the_fifth_changes_none(cluster):
    jobs = [node.running() for node in cluster.nodes.values()]
    configure(cluster, 11)
    assert f"{ALL}:\n  applied\n  + queue.cpus = 11" in cluster.cli("-w", ALL, "reconfigure").stdout
    assert cpus(cluster) == [11] * 8
    configure(cluster, 12, n5=cluster.nodes["n5"].plugin("doomed", DOOMED))
    said = cluster.cli("-w", ALL, "reconfigure", status=1).stdout
    assert all(
        words in said for words in ("n[1-4]: taken back", "n5:\n  rolled back", "ZeroDivision", "n[6-8]: untouched")
    )
    generations = [node.status().generation for node in cluster.nodes.values()]
    configure(cluster, 12, n5="nonsense")
    assert "not valid TOML" in cluster.cli("-w", ALL, "reconfigure", status=1).stdout
    assert cpus(cluster) == [11] * 8 and generations == [node.status().generation for node in cluster.nodes.values()]
    for node, job in zip(cluster.nodes.values(), jobs, strict=True):
        assert alive(job.pid) and node.client.cancel(job.id).pid == job.pid


def test_a_second_run_also_takes_back_what_an_interrupted_one_changed(cluster):
    before, second = cpus(cluster), cluster.nodes["n2"]
    slow = f"import os, time\nasync def task():\n while not os.path.exists('{second.dir}/go'): time.sleep(0.01)\n"
    doomed = cluster.nodes["n3"].plugin("doomed", DOOMED)
    configure(cluster, 13, n2=second.plugin("slow", slow + "def setup(context):\n context.add_task(task)"), n3=doomed)
    attempts = len(second.client.history())
    first = cluster.popen("-w", THREE, "reconfigure", "--batch", "1")
    until(
        lambda: (
            cluster.nodes["n1"].client.history()[-1].verdict == "applied"
            and len(second.processes()) == 4
            and cluster.nodes["n1"].status().total.cpus == 13
        )
    )
    first.kill()
    first.wait()
    second.write("go", "")
    until(lambda: [each.verdict for each in second.client.history()[attempts:]] == ["applied"])
    cluster.cut_off("n3")  # A failed dry run changes nothing, and says that the fleet is mixed.
    assert "n[1-2]: applied" in cluster.cli("-w", THREE, "reconfigure", status=4).stdout and cpus(cluster)[:2] == [
        13,
        13,
    ]
    cluster.connect("n3")
    states = json.loads(cluster.cli("-w", THREE, "--json", "reconfigure", status=1).stdout)
    assert [each["state"] for each in states.values()] == ["taken_back", "taken_back", "rolled_back"]
    assert cpus(cluster) == before


def test_equal_answers_fold_and_a_dead_or_slow_node_is_named(cluster):
    (cluster.dir / "groups").write_text("odd: n1 n3 n5\n")
    groups = f"[Main]\ndefault: mine\n[mine]\nmap: sed -n 's/^$GROUP: //p' {cluster.dir}/groups\n"
    (cluster.dir / "groups.conf").write_text(groups)
    assert cluster.cli("undrain", "-w", "@odd").stdout == "n[1,3,5]: jobs start again\n"
    cluster.cut_off("n2")
    os.kill(slow := cluster.nodes["n3"].status().pid, signal.SIGSTOP)
    try:
        result = cluster.cli("--nodelist", "n[1-4]", "--node-timeout", "5s", "--json", "status", status=1)
    finally:
        os.kill(slow, signal.SIGCONT)
    answers = json.loads(result.stdout)
    assert [answers[name]["result"]["pid"] for name in ("n1", "n4")] == [
        cluster.nodes[name].status().pid for name in ("n1", "n4")
    ]
    assert "n2: unreachable" in result.stderr and "n3: no answer within 5s" in result.stderr


def cpu_time(cluster, name):
    pids = [node.client.get_job(name).pid for node in list(cluster.nodes.values())[:3]]
    return [Path(f"/proc/{pid}/schedstat").read_text().split()[0] for pid in pids]


def test_no_node_thaws_until_all_accept(cluster):
    nodes = list(cluster.nodes.values())[:3]
    for node in nodes:
        config = hook(node, "preresume", "if test -e $0.no; then echo too hot >&2; exit 1; fi")
        node.configure(config + hook(node, "postsuspend", "touch $0.ran"))
        node.client.reconfigure()
    script = "echo $INSTAR_RANK $INSTAR_NODE_COUNT $INSTAR_NODELIST; while :; do :; done"
    name = cluster.cli("-w", THREE, "submit", "--nice", "19", "sh", "-c", script).stdout.strip()
    assert [until(lambda node=node: node.output(name)) for node in nodes] == [
        b"%d 3 n1,n2,n3\n" % rank for rank in range(3)
    ]
    cluster.cli("-w", THREE, "suspend", name)
    frozen, refusal = cpu_time(cluster, name), nodes[1].write("preresume.no", "")
    assert "n2: job" in (said := cluster.cli("-w", THREE, "resume", name, status=1).stderr) and "too hot" in said
    refusal.unlink()
    cluster.cut_off("n3")
    assert "n3: unreachable" in cluster.cli("-w", THREE, "resume", name, status=1).stderr
    assert cpu_time(cluster, name) == frozen and all((node.dir / "postsuspend.ran").exists() for node in nodes)
    cluster.connect("n3")

    nodes[2].configure(hook(nodes[2], "preresume", "true", name="marked"))
    nodes[2].client.reconfigure()
    third = f"{BIN}/instar --dir {nodes[2].dir}"  # Its vote is voided after it was cast, so its thaw fails.
    hook(nodes[1], "preresume", f"until {third} show {name} | grep -q marked; do :; done; {third} suspend {name}")
    assert "is frozen again" in cluster.cli("-w", THREE, "resume", name, status=1).stderr
    assert [node.client.get_job(name).state for node in nodes] == ["suspended"] * 3
    hook(nodes[1], "preresume", "true")
    frozen = cpu_time(cluster, name)
    cluster.cli("-w", THREE, "resume", name)
    until(lambda: all(now != then for now, then in zip(cpu_time(cluster, name), frozen, strict=True)))
    cluster.cli("-w", THREE, "cancel", name)
    cluster.cli("-w", THREE, "wait", name, status=143)


def test_a_job_starts_on_all_nodes_or_on_none(cluster):
    nodes = [cluster.nodes[name] for name in ("n6", "n7", "n8")]
    nodes[2].configure(hook(nodes[2], "prolog", "echo no scratch >&2; exit 1"))
    nodes[2].client.reconfigure()
    said = cluster.cli("-w", "n[6-8]", "submit", "--name", "train", "touch", cluster.dir / "ran", status=1).stderr
    assert "n8: " in said and "no scratch" in said and "train was not started" in said
    assert [node.client.wait("train").state for node in nodes] == ["cancelled", "cancelled", "failed"]
    assert not (cluster.dir / "ran").exists()
    nodes[2].configure()
    nodes[2].client.reconfigure()


def test_a_retry_with_the_same_key_never_harms_the_job(cluster):
    submit = ("-w", "n[6-7]", "submit", "--key", "once", "sleep", "600")
    name = cluster.cli(*submit).stdout.strip()
    assert cluster.cli(*submit).stdout.strip() == name
    cluster.cut_off("n7")
    assert "left as it is" in cluster.cli(*submit, status=1).stderr
    cluster.connect("n7")
    assert cluster.nodes["n6"].client.get_job(name).state == "running"
    cluster.cli("-w", "n[6-7]", "cancel", name)
    assert "was cancelled" in cluster.cli(*submit, status=1).stderr


def test_a_part_that_is_held_survives_the_daemon_and_expires(node):
    held = node.sh("echo $INSTAR_RANK", name="held", part=Part("a,b", hold_seconds=600))
    node.client.reconfigure()
    node.roll_back()
    node.kill_daemon()
    assert node.client.get_job("held").pid is None
    node.client.release(held, 1)
    assert node.output("held", follow=True) == b"1\n"
    assert "never released" in node.finished("true", name="left", part={"nodes": "a", "holdSeconds": 0.1}).reason


@pytest.mark.parametrize("route", ["host", "nodelist", "gateway"])
def test_arguments_arrive_unchanged(cluster, route):
    if route == "gateway":
        cluster.use_gateway()
    where = ["--host", "n1"] if route == "host" else ["-w", THREE]
    logins = (cluster.dir / "gate.log").read_text().count("Accepted")
    id = cluster.cli(*where, "submit", "--label", f"k={AWKWARD[6]}$x'", "printf", "[%s]", *AWKWARD).stdout.strip()
    cluster.cli(*where, "wait", id)
    for name in ("n1",) if route == "host" else ("n1", "n2", "n3"):
        assert cluster.nodes[name].output(id) == os.fsencode("".join(f"[{each}]" for each in AWKWARD))
    assert "printf" in cluster.cli(*where, "ps", "--all", "--label", f"k={AWKWARD[6]}$x'").stdout
    assert ((cluster.dir / "gate.log").read_text().count("Accepted") > logins) == (route == "gateway")


def test_nodes_behind_a_dead_gateway_are_named(cluster):
    cluster.use_gateway()
    cluster.cut_off("n2")
    assert "n2: unreachable" in cluster.cli("-w", THREE, "status", status=1).stderr
    cluster.use_gateway("gate,elsewhere")
    assert "n[1,3-4]: " in cluster.cli("-w", "n[1,3-4]", "undrain").stdout
    cluster.cut_off("gate")
    assert THREE in cluster.cli("-w", THREE, "status", status=1).stderr


@pytest.mark.parametrize(
    "name", ["-oProxyCommand=touch x", "-n[1-2]", "u@-oX", "a b", "a;b", "$(x)", "n[1-99999999999]"]
)
@pytest.mark.parametrize("option", ["--host", "--nodelist"])
def test_no_name_can_become_an_option(idle, option, name):
    idle.env["INSTAR_SSH"] = f"touch {idle.dir}/ran --"
    assert "node" in idle.cli(f"{option}={name}", "status", status=2).stderr and not (idle.dir / "ran").exists()


LOGIN_SETTINGS = """
    IgnoreUnknown UseKeychain
    UseKeychain yes
    RemoteCommand tmux attach
    RequestTTY force
    SessionType none
    StdinNull yes
    ForkAfterAuthentication yes
    PermitLocalCommand yes
    LocalCommand echo hello
    ExitOnForwardFailure yes
"""


@pytest.mark.parametrize("route", ["host", "nodelist", "gateway"])
def test_what_ssh_config_sets_up_for_a_login_is_left_out(cluster, route):
    if route == "gateway":
        cluster.use_gateway()
    config = cluster.dir / "ssh_config"
    plain = config.read_text()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        config.write_text(f"{plain}{LOGIN_SETTINGS}LocalForward 127.0.0.1:{taken.getsockname()[1]} 127.0.0.1:1\n")
        try:
            said = cluster.cli("--host" if route == "host" else "-w", "n1", "undrain").stdout
        finally:
            config.write_text(plain)
    assert said.removeprefix("n1: ") == "jobs start again\n"


@pytest.mark.parametrize("ending", ["reader", signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("option", ["--host", "-w"])
def test_a_quiet_follower_ends_as_tail_does_and_takes_its_ssh_along(cluster, option, ending):
    node = cluster.nodes["n1"]
    id = node.sh(r"printf 'one\rtwo'; exec sleep 600")
    with cluster.popen(option, "n1", "logs", "-f", id, preexec_fn=heed_signals) as follower:
        try:
            expect(follower.stdout, b"one\rtwo" if option == "--host" else b"n1: one\nn1: two\n")
            (ssh,) = Path(f"/proc/{follower.pid}/task/{follower.pid}/children").read_text().split()
            follower.stdout.close() if ending == "reader" else follower.send_signal(ending)
            assert follower.wait(PATIENCE) == (141 if ending == "reader" else -ending)
        finally:
            follower.kill()
            node.client.cancel(id)
        assert follower.stderr.read() == ""
    until(lambda: not alive(int(ssh)))


def test_a_fan_out_that_cannot_write_says_so(cluster):
    id = cluster.nodes["n1"].finished("echo words").id
    with open("/dev/full", "w") as full:
        assert "cannot write the output" in cluster.cli("-w", "n1", "logs", "-f", id, stdout=full, status=1).stderr


def test_a_ctrl_c_that_had_to_wait_for_the_start_still_ends_the_command(cluster):
    node, key = cluster.nodes["n1"], "interrupted"
    # With a key, the second login comes between the booking and the start.
    login = f'if test -e $0.once; then kill -INT $PPID; fi; touch $0.once; exec {cluster.env["INSTAR_SSH"]} "$@"'
    env = {**cluster.env, "INSTAR_SSH": str(node.write("ssh", f"#!/bin/sh\n{login}\n", 0o755))}
    words = ("-w", "n1", "submit", "--key", key, "true")
    name = node.cli(*words, env=env, preexec_fn=heed_signals, status=-signal.SIGINT).stdout.strip()
    assert node.client.wait(name).state == "succeeded"


def test_closing_the_terminal_cancels_a_remote_shell(cluster):
    node = cluster.nodes["n1"]
    with Shell(node, env=cluster.env) as shell:
        shell.type("instar --host n1 run --pty --name remote --env PS1=in-job: sh\n")
        shell.expect("\nin-job:")
        shell.type("echo > half-line")
        shell.expect("half-line")
    assert node.client.wait(job_named(node, "remote").id).state == "cancelled"
    assert not (node.dir / "half-line").exists()


def test_a_remote_stream_crosses_a_reconfigure_and_a_crash(cluster):
    node = cluster.nodes["n4"]
    node.configure()
    id = node.sh("n=0; until test -e enough; do echo $((n += 1)); sleep 0.01; done")
    follower = cluster.popen("--host", "n4", "logs", "-f", id)
    first = follower.stdout.readline()
    cluster.cli("--host", "n4", "reconfigure")
    node.kill_daemon()
    node.write("enough", "")
    assert (first + follower.stdout.read()).encode() == node.output(id) and follower.wait() == 0
    assert cluster.cli("--host", "n4", "run", "sh", "-c", "cat; exit 3", input="hello", status=3).stdout == "hello"


async def test_both_clients_reach_a_node_and_leave_no_ssh_behind(cluster, monkeypatch):
    monkeypatch.setenv("INSTAR_SSH", cluster.env["INSTAR_SSH"])
    children = Path(f"/proc/self/task/{os.getpid()}/children")
    before, pid = set(children.read_text().split()), cluster.nodes["n2"].status().pid
    cluster.nodes["n2"].write(".bashrc", "echo welcome")
    with Client(host="n2") as client:
        assert client.status().pid == pid
    async with AsyncClient(host="n2") as client:
        assert (await client.status()).pid == pid
    (cluster.nodes["n2"].dir / ".bashrc").unlink()
    assert set(children.read_text().split()) == before
    with pytest.raises(NoDaemon, match="no daemon at /absent"):
        Client(host="n2", dir="/absent").status()
    assert "Connection refused" in cluster.cli("--host", "elsewhere", "status", status=3).stderr


def test_the_ansible_role_installs_upgrades_and_fails_on_a_rollback(cluster, make_node, tmp_path):
    environment, wheels = Environment(tmp_path / "venv"), []
    for version in ("1.0", "2.0"):
        wheels.append(str(build_wheel(copy_source(tmp_path / version, version))))
    (environment.bin / "pip").touch()  # It has pip and the dependencies from the tests' own environment.
    node = make_node(bin=environment.bin)
    base = (node.dir / "instar.toml").read_text()
    variables = {"instar_venv": str(tmp_path / "venv"), "instar_dir": str(node.dir), "instar_links": str(tmp_path)}
    variables |= {"instar_pip_args": "--no-index --no-deps", "instar_systemd": False, "ansible_become": False}
    variables |= {"ansible_python_interpreter": str(BIN / "python"), "ansible_remote_tmp": str(tmp_path / "remote")}
    env = {**cluster.env, "ANSIBLE_SSH_ARGS": f"-F {cluster.dir}/ssh_config", "ANSIBLE_HOME": str(tmp_path / "ansible")}
    env |= {
        "ANSIBLE_PIPELINING": "1",
        "ANSIBLE_SSH_TRANSFER_METHOD": "piped",
        "ANSIBLE_GATHERING": "explicit",
        "LC_ALL": "C.UTF-8",
    }

    def play(wheel, config="", status=0):
        extra = json.dumps({**variables, "instar_wheel": wheel, "instar_config": config + base})
        command = [BIN / "ansible-playbook", "-i", "gate,", "-e", extra, ROOT / "deploy/ansible/site.yml"]
        result = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=PATIENCE * 3
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout

    try:
        play(wheels[0])
        job = node.running()
        assert "changed=0" in play(wheels[0]) and node.status().generation == 1
        play(wheels[1])
        assert (node.status().version, node.status().keeper_version) == ("2.0", "2.0") and alive(job.pid)
        assert "RUNNING HANDLER" in (said := play(wheels[1], "nonsense\n", status=2)) and "rolled back" in said
    finally:
        node.cli("shutdown", "--kill")


def test_a_rollout_that_was_finished_by_other_means_is_not_taken_back(cluster):
    nodes = [cluster.nodes[name] for name in ("n7", "n8")]
    configure(cluster, 20)
    pid, first = nodes[0].status().pid, cluster.popen("-w", "n[7-8]", "reconfigure", "--probation", "2s")
    until(lambda: nodes[0].status().pid != pid)
    first.kill()
    first.wait()
    configure(cluster, 21)
    for node in nodes:
        node.client.reconfigure()
    configure(cluster, 22, n8=nodes[1].plugin("doomed", DOOMED))
    cluster.cli("-w", "n[7-8]", "reconfigure", status=1)
    assert cpus(cluster)[-2:] == [21, 21]
