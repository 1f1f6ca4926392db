"""instar inside a cgroup with limits, on stacked disks, and on a network that comes late."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from instard.cgroups.site import site_of
from tests.support.harness import USABLE, until
from tests.support.standins import require_namespaces

HOG = "exec dd if=/dev/urandom of=/dev/null bs=600M count=1"
CPUS = sorted(os.sched_getaffinity(0))


@pytest.fixture
def enclosure():
    """v1 cgroups beneath our own, for 400M, half a CPU and 300 pids. The limits lie one level above the daemon."""
    own = site_of(os.getpid(), "probe", []).cgroups
    limits = {"memory": ("limit_in_bytes", 400 << 20), "cpu": ("cfs_quota_us", 50_000), "pids": ("max", 300)}
    if "v1" not in USABLE or os.path.isdir("/run/systemd/system") or not limits.keys() <= own.keys():
        pytest.skip("needs writable v1 cgroups that no systemd manages")
    tops = {name: Path(own[name], f"instar-test-{os.getpid()}") for name in limits}
    for name, (file, value) in limits.items():
        (tops[name] / "inner").mkdir(parents=True)
        (tops[name] / f"{name}.{file}").write_text(str(value))
    enter = "".join(f"echo $$ >{top}/inner/cgroup.procs; " for top in tops.values())
    yield tops, ("sh", "-ec", enter + 'exec "$@"', "sh")
    for top in tops.values():
        until(lambda top=top: not (top / "inner/cgroup.procs").read_text())
        for folder, _, _ in os.walk(top, topdown=False):
            os.rmdir(folder)


@pytest.mark.parametrize("backend", ["v1", "none"])
def test_capacity_is_the_tightest_enclosing_limit(enclosure, make_node, backend):
    tops, prefix = enclosure
    node = make_node(backend).start(*prefix)
    node.client.reconfigure()
    total = node.status().total
    assert (total.cpus, total.memory_bytes) == (0.5, 400 << 20)
    assert "400M of memory, 300 processes" in node.cli("doctor").stdout
    (tops["cpu"] / "cpu.cfs_quota_us").write_text("75000")
    until(lambda: node.status().total.cpus == 0.75)


def test_more_cpus_than_the_enclosure_has_are_refused_or_capped(enclosure, make_node):
    tops, prefix = enclosure
    node = make_node("v1").start(*prefix)
    assert "this node has 0.5 CPUs" in node.cli("submit", "--cpus", "1", "true", status=1).stderr
    node.configure("[queue]\ncpus = 4")
    node.client.reconfigure()
    job = node.running(cpus=1)
    node.cli("update", job.id, "--cpus", "2")
    (quota,) = tops["cpu"].glob(f"inner/*/job-{job.id}/cpu.cfs_quota_us")
    assert quota.read_text() == "50000\n"


@pytest.mark.long
def test_an_oom_names_the_limit_that_was_reached(enclosure, make_node):
    node = make_node("v1")
    node.configure('[queue]\nmemory = "8G"')
    node.start(*enclosure[1])
    for memory in (None, 1 << 30):
        reason = node.finished(HOG, memory_bytes=memory).reason
        assert reason.endswith("when the cgroup that instar runs in reached its limit of 400M")
    assert node.finished(HOG, memory_bytes=32 << 20).reason.endswith("at its limit of 32M")
    assert "or the cgroup that instar runs in" in node.finished(HOG, in_job=node.running().id).reason


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def test_v2_limits_are_read_from_every_ancestor(tmp_path):
    from instard.cgroups.capacity import Capacity, exhausted_memory_limit, within

    files = {f"{folder}/cgroup.procs": "" for folder in (".", "a", "a/b")}
    files |= {"memory.max": 64 << 20, "a/memory.max": 96 << 20, "a/b/memory.max": "max", "a/pids.max": 50}
    files |= {"a/cpu.max": "5000 20000", "a/b/cpu.max": "max 100000", "a/b/pids.max": "max"}
    files |= {"memory.events.local": "max 9\noom 0", "memory.events": "max 9\noom 3"}
    write_tree(tmp_path, files)
    cgroups = {"v2": str(tmp_path / "a/b")}
    assert within(cgroups) == Capacity(0.25, 64 << 20, 50) and exhausted_memory_limit(cgroups) is None
    write_tree(tmp_path, {"a/cpu.max": "max 20000", "a/cpuset.cpus.effective": "3", "memory.events.local": "oom 1"})
    assert within(cgroups).cpus == 1 and exhausted_memory_limit(cgroups) == 64 << 20


def test_a_v1_memory_limit_above_a_containers_view_counts(tmp_path):
    from instard.cgroups.capacity import within

    stat = f"rss 0\nhierarchical_memory_limit {64 << 20}"
    write_tree(tmp_path, {"cgroup.procs": "", "memory.limit_in_bytes": 2**63 - 4096, "memory.stat": stat})
    assert within({"memory": str(tmp_path)}).memory_bytes == 64 << 20


@pytest.mark.skipif("v1" not in USABLE or len(CPUS) < 2, reason="needs cgroup v1 and two CPUs")
def test_v1_limits_change_around_steps_and_probes(make_node):
    def service(cpu):
        probe = 'health = { command = ["true"], interval = "1h" }\nready = { command = ["true"] }'
        return f'[services.a]\ncommand = ["sleep", "600"]\ncpuset = "{cpu}"\n{probe}\n'

    node = make_node("v1")
    node.configure(service(CPUS[0]))
    job = node.start().running()
    step = node.cli("submit", "--in", job.id, "sleep", "600").stdout.strip()
    pids = job.pid, until(lambda: node.client.get_job(step).pid)
    for cpus in (CPUS[:1], CPUS[1:2], CPUS[:2]):
        limits = ("--cpus", f"0.{len(cpus)}", "--memory", f"{len(cpus)}00M", "--max-pids", "50")
        node.cli("update", job.id, "--cpuset", ",".join(map(str, cpus)), *limits)
        assert [os.sched_getaffinity(pid) for pid in pids] == [set(cpus)] * 2
    until(lambda: node.client.call("io.instar.ListServices")["services"][0]["ready"])
    pid = node.client.call("io.instar.ListServices")["services"][0]["instances"][0]["pid"]
    node.configure(service(CPUS[1]))
    node.client.reconfigure()
    assert os.sched_getaffinity(pid) == {CPUS[1]}


# sda2 and the whole of sdb make a mirror, which holds LUKS, which holds a volume. sdc stands alone.
DISKS = {"sda": "8:0", "sda/sda2": "8:2", "sdb": "8:16", "sdc": "8:32", "md0": "9:0", "dm-0": "253:0", "dm-1": "253:1"}
SLAVES = {"md0": ["sda/sda2", "sdb"], "dm-0": ["md0"], "dm-1": ["dm-0"]}
USAGE = """
import os, sys
from instard.cgroups import V1Backend, V2Backend
root = os.open(sys.argv[1], os.O_RDONLY)
for backend, handles in ((V1Backend(), {"freezer": root, "blkio": root}), (V2Backend(), {"v2": root})):
    usage = backend.group(handles, "job", None).usage()
    print(usage.read_bytes, usage.write_bytes)
"""


def test_io_on_stacked_devices_counts_once(tmp_path):
    require_namespaces()
    write_tree(tmp_path, {f"{name}/dev": numbers for name, numbers in DISKS.items()} | {"sda/sda2/partition": 2})
    (tmp_path / "block").mkdir()
    for name, numbers in DISKS.items():
        (tmp_path / "block" / numbers).symlink_to(tmp_path / name)
        (tmp_path / name / "slaves").mkdir()
        for slave in SLAVES.get(name, ()):
            (tmp_path / name / "slaves" / Path(slave).name).symlink_to(tmp_path / slave)
    # The volume got 100 and 1000, sda1 a write of 30, and sdc 5 and 7. The mirror's own line is missing.
    counts = {"253:1": (100, 1000), "253:0": (100, 1000), "8:0": (60, 1030), "8:16": (40, 1004), "8:32": (5, 7)}
    v1 = "".join(f"{disk} Read {read}\n{disk} Write {written}\n" for disk, (read, written) in counts.items())
    v2 = "".join(f"{disk} rbytes={read} wbytes={written} rios=1\n" for disk, (read, written) in counts.items())
    write_tree(tmp_path, {"job/blkio.throttle.io_service_bytes_recursive": v1, "job/io.stat": v2})
    script = 'mount --bind "$0/block" /sys/dev/block && exec "$@" "$0"'
    command = ["unshare", "--mount", "sh", "-c", script, tmp_path, sys.executable, "-c", USAGE]
    assert subprocess.check_output(command, text=True).splitlines() == ["105 1037"] * 2


LATE_CLIENT = """
import fcntl, socket, struct, urllib.request
with socket.socket() as sock:  # SIOCSIFFLAGS and SIOCSIFADDR, so that the test needs no `ip`.
    fcntl.ioctl(sock, 0x8914, struct.pack("16sH22x", b"lo", 1))
    fcntl.ioctl(sock, 0x8916, struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("192.0.2.7")))
print(urllib.request.build_opener(urllib.request.ProxyHandler({})).open("http://192.0.2.7:9741/metrics").status)
print(socket.create_connection(("192.0.2.7", 9742)).recv(2).decode())
"""
GREETER = """
async def greet(stream): await stream.send_all(b"hi")
def setup(context): context.add_listener("192.0.2.7:9742", greet)
"""


def test_an_address_that_comes_late_is_served(idle):
    require_namespaces()
    config = idle.plugin("greeter", GREETER) + '[metrics]\nlisten = "192.0.2.7:9741"\n'
    idle.configure(config)
    up = "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1))"
    node = idle.start("unshare", "--net", "sh", "-c", f'"$0" -c "{up}" && exec "$@"', sys.executable)
    said = node.cli("doctor").stdout
    assert "metrics.listen waits for 192.0.2.7:9741" in said and "plugin greeter waits for" in said
    assert "waiting for 192.0.2.7:9741" in node.log()
    node.kill_daemon()
    node.client.reconfigure()
    node.configure(config.replace("7:9741", "77:9741"))
    assert "cannot listen on 192.0.2.77:9741" in node.cli("reconfigure", status=1).stderr
    assert node.cli("run", sys.executable, "-c", LATE_CLIENT).stdout.split() == ["200", "hi"]  # In that namespace.
    assert "waits for" not in node.cli("doctor").stdout


def test_doctor_names_a_service_that_does_not_run(idle):
    idle.configure('[services.web]\ncommand = ["sh", "-c", "exit 3"]\n[services.fine]\ncommand = ["sleep", "600"]')
    node = idle.start()
    said = until(lambda: "exited with status 3" in (said := node.cli("doctor").stdout) and said)
    assert "web has 0 of 1 instances ready" in said and "fine" not in said
