"""Guarantee 4, and the contract that every backend keeps."""

import os
import subprocess
from pathlib import Path

import pytest

from instar.messages import Limits
from instard import linux
from instard.backend import Leader
from instard.cgroups import NoBackend, V1Backend, V2Backend
from instard.cgroups.site import site_of
from tests.support.harness import IN_GUEST, USABLE, alive, until

BACKENDS = {"v2": V2Backend(), "v1": V1Backend(), "none": NoBackend()}


def needs_cgroup(node):
    if node.backend == "none":
        pytest.skip("the none backend has no cgroup")


def members(node, job, count):
    return until(lambda: len(found := node.client.list_processes(job.id)) == count and [each.pid for each in found])


def test_the_contract(each_backend):
    """Directly on the backend, in the roots that a daemon has prepared."""
    node, backend = each_backend, BACKENDS[each_backend.backend]
    status = node.status()
    site = site_of(status.keeper_pid, Path(status.cgroup.root or "none").name, [])
    handles = {name: os.open(path, os.O_DIRECTORY) for name, path in backend.roots(site).items()}
    entries = backend.group(handles, "contract", None).create(Limits())
    process = subprocess.Popen(
        ["sh", "-c", "sleep 600 & while :; do :; done"],
        start_new_session=True,
        preexec_fn=lambda: [os.write(fd, b"0") for fd in entries],
    )
    group = backend.group(handles, "contract", Leader(process.pid, linux.start_ticks(process.pid)))
    try:
        until(lambda: len(group.pids()) == 2 and group.usage().cpu_seconds)
        assert process.pid in group.pids() and not group.is_empty()
        until(group.freeze)
        used = linux.process_stat(process.pid)[11:13]
        assert node.finished("sleep 0.2").state == "succeeded"
        assert linux.process_stat(process.pid)[11:13] == used
        group.thaw()
        until(lambda: linux.process_stat(process.pid)[11:13] != used)
        until(group.freeze)
    finally:
        until(lambda: group.kill() or group.is_empty(), "a frozen group to die")
        process.wait()
        path = group.path
        for _ in range(2):
            group.remove()
    assert group.pids() == [] and not (path and os.path.exists(path))
    for fd in (*entries, *handles.values()):
        os.close(fd)


def test_exit_ends_a_job_and_nothing_of_it_is_left(each_backend):
    escape = "" if each_backend.backend == "none" else "setsid"
    job, release = each_backend.gated("exit 0", before=f"({escape} sleep 600 &); sleep 600 &")
    pids = members(each_backend, job, 3)
    release()
    assert each_backend.client.wait(job.id).state == "succeeded"
    assert not any(map(alive, pids)) and not (job.cgroup and os.path.exists(job.cgroup))


def test_children_get_the_grace_too(each_backend):
    child = "trap 'sleep 0.3; echo tidied; exit' TERM; echo up; while :; do sleep 0.02; done"
    job = each_backend.running(f'sh -c "{child}" & wait')
    until(lambda: each_backend.output(job.id))
    each_backend.client.cancel(job.id, grace_seconds=60)
    assert each_backend.output(job.id, follow=True) == b"up\ntidied\n"


def test_a_frozen_nested_cgroup_is_killed_and_removed(each_backend):
    needs_cgroup(each_backend)
    job = each_backend.running("sleep 600 & exec sleep 600")
    pids = members(each_backend, job, 2)
    (nested := Path(job.cgroup, "a/b")).mkdir(parents=True)
    (nested / "cgroup.procs").write_text(str(next(pid for pid in pids if pid != job.pid)))
    file, value = ("cgroup.freeze", "1") if each_backend.backend == "v2" else ("freezer.state", "FROZEN")
    (nested / file).write_text(value)
    assert members(each_backend, job, 2) == pids
    each_backend.client.cancel(job.id, grace_seconds=0.1)
    assert each_backend.client.wait(job.id).state == "cancelled"
    assert not any(map(alive, pids)) and not os.path.exists(job.cgroup)


@pytest.mark.long
def test_no_process_of_a_thousand_forking_jobs_is_ever_outside(each_backend):
    needs_cgroup(each_backend)
    node = each_backend
    wrapper = node.write("wrapper", '#!/bin/sh\ncat /proc/self/cgroup &\n"$@"\nwait\n', 0o755)
    ids = [node.client.submit([wrapper, "cat", "/proc/self/cgroup"]) for _ in range(100 if IN_GUEST else 1000)]
    ours = ("",) if node.backend == "v2" else ("freezer", "memory", "cpuset", "cpu", "pids", "devices")
    for id in ids:
        lines = [line.split(":") for line in node.output(id, follow=True).decode().splitlines()]
        paths = [path for _, controllers, path in lines if set(controllers.split(",")) & set(ours)]
        assert len(paths) == 2 * len(ours) and all(path.endswith(f"/job-{id}") for path in paths)
    assert node.cgroups() and [left for root in node.cgroups() for left in root.glob("**/job-*")] == []


def test_cpu_time_is_live_and_then_final(each_backend):
    job = each_backend.running("while :; do :; done", name="=burn")
    until(lambda: each_backend.client.get_job(job.id).usage.cpu_seconds > 0.1)
    each_backend.client.cancel(job.id)
    used = each_backend.client.wait(job.id).usage.cpu_seconds
    assert used > 0.1
    assert "'=burn,1," in each_backend.cli("usage", "--by", "name", "--since", "30d", "--csv").stdout
    (row,) = [row for row in each_backend.client.get_usage(by="name") if row.key == "=burn"]
    assert row.cpu_seconds == pytest.approx(used, abs=0.001)
    assert "=burn" not in each_backend.cli("usage", "--by", "name", "--since", "0").stdout


def test_running_jobs_keep_their_backend_when_it_changes(idle):
    node, jobs = idle.start(), []
    for node.backend in USABLE:
        node.configure()
        node.client.reconfigure()
        jobs.append(node.running("sleep 600 & exec sleep 600"))
        assert node.status().cgroup.backend == node.backend
    assert len({job.cgroup and os.path.dirname(job.cgroup) for job in jobs}) == len(USABLE)
    node.kill_daemon()
    for job in jobs:
        pids = members(node, job, 2)
        node.client.cancel(job.id)
        assert node.client.wait(job.id).state == "cancelled" and not any(map(alive, pids))


def test_auto_picks_the_backend_that_enforces_most(make_node):
    works = {name: make_node(name).instard("--check").stdout.count(" works") for name in (*USABLE, "auto")}
    assert works["auto"] == max(works.values())
