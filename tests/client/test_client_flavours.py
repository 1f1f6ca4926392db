"""The clients behave alike: blocking, under trio and under asyncio, on this node and through ssh."""

import asyncio
import concurrent.futures
import contextlib
import inspect
import itertools
import os
import queue
import signal
import socket
import threading
from pathlib import Path

import pytest
import trio

from instar import _typed, errors
from instar.aio import AsyncClient
from instar.client import Client
from tests.support.harness import BIN, PATIENCE, until

RUNNERS = {"trio": trio.run, "asyncio": lambda main: asyncio.run(main())}
FLAVOURS = ["blocking", *RUNNERS]
each_flavour = pytest.mark.parametrize("flavour", FLAVOURS)
each_library = pytest.mark.parametrize("library", RUNNERS)
each_route = pytest.mark.parametrize("host", [None, "node"], ids=["local", "ssh"])
pytestmark = pytest.mark.xdist_group("clients")  # So that one daemon serves them all.


class Awaited:
    """An AsyncClient on a loop in a thread of its own, behind the blocking client's methods."""

    def __init__(self, library, **where):
        self._client = AsyncClient(**where)
        self._work = queue.Queue()
        threading.Thread(target=RUNNERS[library], args=(self._serve,), daemon=True).start()

    async def _serve(self):
        for start, outcome in iter(self._work.get, None):
            try:
                outcome.set_result(await start())
            except Exception as error:
                outcome.set_exception(error)

    def _run(self, start):
        outcome = concurrent.futures.Future()
        self._work.put((start, outcome))
        return outcome.result(PATIENCE)

    def _iterate(self, stream):
        return iter(lambda: self._run(lambda: anext(stream, None)), None)

    def __getattr__(self, name):
        method = getattr(self._client, name)
        if inspect.isasyncgenfunction(method):
            return lambda *args, **options: self._iterate(method(*args, **options))
        return lambda *args, **options: self._run(lambda: method(*args, **options))

    def close(self):
        self._run(self._client.aclose)
        self._work.put(None)


@pytest.fixture
def connect(shared, tmp_path, monkeypatch):
    """Makes a client. Its ssh runs the real bridge on this machine."""
    (tmp_path / "ssh").write_text('for last; do :; done\neval "exec $last"\n')
    monkeypatch.setenv("INSTAR_SSH", f"sh {tmp_path}/ssh")
    monkeypatch.setenv("INSTAR_REMOTE", str(BIN / "instar"))
    with contextlib.ExitStack() as stack:

        def connect(flavour, **where):
            where.setdefault("dir", shared.dir)
            client = Client(**where) if flavour == "blocking" else Awaited(flavour, **where)
            return stack.enter_context(contextlib.closing(client))

        yield connect


@pytest.fixture
def patient(monkeypatch):
    """So that a busy machine cannot make the first answer late."""
    monkeypatch.setattr(_typed, "ANSWER_SECONDS", PATIENCE)
    monkeypatch.setattr(_typed, "SSH_ANSWER_SECONDS", PATIENCE)


def until_connections(node, count):
    until(lambda: node.metric("instar_connections") == count + 1, f"{count} connections besides the harness's")


@each_flavour
def test_a_job_goes_from_submit_to_its_end(connect, flavour, tmp_path):
    client = connect(flavour)
    padding = {f"PAD{number}": "x" * 100_000 for number in range(6)}  # More than a socket's buffer takes at once.
    script = 'printf "%s %s %s " "$A" "$PWD" ${#PAD5}; cat; exit 3'
    id = client.submit(["sh", "-c", script], env={"A": b"caf\xe9", **padding}, cwd=tmp_path, stdin=True)
    assert client.input(id, b"fed", offset=0, close=True).closed
    assert client.wait(id).exit_code == 3
    assert b"".join(chunk.data for chunk in client.logs(id)) == b"caf\xe9 %s 100000 fed" % bytes(tmp_path)


@each_route
@each_flavour
def test_a_wait_that_times_out_leaves_the_job_alone_and_the_client_usable(shared, connect, patient, flavour, host):
    client = connect(flavour, host=host)
    job, release = shared.gated()
    for timeout in (0, -1, 0.02, 0.02):
        with pytest.raises(errors.TimedOut, match=f"job {job.id} has not finished"):
            client.wait(job.id, timeout=timeout)
    until(lambda: shared.metric("instar_connections") <= 2, "all to close but the harness's and one that is kept")
    assert client.get_job(job.id).state == "running"
    release()
    assert client.wait(job.id, timeout=float("inf")).exit_code == 7
    assert client.wait(job.id, timeout=0).exit_code == 7
    with pytest.raises(errors.NoSuchJob):
        client.wait("999999", timeout=0)
    with pytest.raises(ValueError, match="timeout is a number"):
        client.wait(job.id, timeout=float("nan"))


@each_flavour
def test_a_wait_times_out_on_a_daemon_that_is_stuck(shared, connect, monkeypatch, flavour):
    monkeypatch.setattr(_typed, "ANSWER_SECONDS", 0.02)
    client, id, pid = connect(flavour), shared.finished("true").id, shared.status().pid
    os.kill(pid, signal.SIGSTOP)
    try:
        until(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text())
        with pytest.raises(errors.Unanswered, match="did not answer"):
            client.wait(id, timeout=0)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert client.status().pid == pid  # The late answer to the wait is not taken for this one's.


@each_flavour
def test_a_wait_times_out_on_a_listener_that_accepts_nobody(connect, monkeypatch, tmp_path, flavour):
    monkeypatch.setattr(_typed, "ANSWER_SECONDS", 0.05)
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as filler:
        listener.bind(str(tmp_path / "instar.sock"))
        listener.listen(0)
        filler.connect(str(tmp_path / "instar.sock"))
        with pytest.raises(errors.TimedOut):
            connect(flavour, dir=tmp_path).wait("1", timeout=0)


@each_flavour
def test_a_drain_that_times_out_leaves_the_node_drained(shared, connect, patient, flavour):
    client = connect(flavour)
    _, release = shared.gated()
    try:
        with pytest.raises(errors.TimedOut, match="jobs still run"):
            client.drain(wait=True, reason="repairs", timeout=0.02)
        assert "repairs" in client.status().drained
        assert client.drain(timeout=0).jobs_left == 1
        release()
        assert client.drain(wait=True, timeout=PATIENCE).jobs_left == 0
    finally:
        client.undrain()


@each_flavour
def test_paging_neither_skips_nor_repeats_while_jobs_come_and_go(shared, connect, flavour):
    gate, release = shared.gated()

    def add():
        shared.sh("true", after_ok=[gate.id])  # It lacks the label.
        return shared.sh("true", after_ok=[gate.id], labels={"paged": flavour})

    ids, found = [add() for _ in range(3)], []
    for job in connect(flavour).iter_jobs(labels={"paged": flavour}, page_size=1):
        found.append(job.id)
        shared.client.cancel(job.id)  # Paging by offset would now skip one.
        if len(ids) < 6:
            ids.append(add())
    release()
    for job in shared.client.iter_jobs():
        shared.client.wait(job.id)
    assert found == ids and len(ids) == 6


def test_paging_goes_on_after_an_empty_page(shared):
    class Sparse(Client):
        """Begins as the daemon does after 2,000 jobs of which none matches."""

        def call(self, method, /, **parameters):
            if "after" not in parameters:
                return {"jobs": [], "cursor": 0, "next": "0"}
            return super().call(method, **parameters)

    id = shared.finished("true", labels={"paged": "late"}).id
    with Sparse(dir=shared.dir) as client:
        assert [job.id for job in client.iter_jobs(all=True, labels={"paged": "late"})] == [id]


@each_route
@each_flavour
def test_errors_have_their_class(connect, flavour, host, tmp_path):
    with pytest.raises(errors.NoSuchJob) as caught:
        next(connect(flavour, host=host).logs("999999"))
    assert (caught.value.name, caught.value.parameters["id"]) == ("io.instar.NoSuchJob", "999999")
    with pytest.raises(errors.NoDaemon):
        connect(flavour, host=host, dir=tmp_path).status()


@each_route
@each_flavour
def test_a_first_call_outlives_a_daemon_that_dies_before_any_answer(shared, connect, tmp_path, flavour, host):
    path = tmp_path / "instar.sock"
    with socket.socket(socket.AF_UNIX) as dying, concurrent.futures.ThreadPoolExecutor(1) as pool:
        dying.bind(str(path))
        dying.listen()
        dying.settimeout(PATIENCE)
        status = pool.submit(connect(flavour, host=host, dir=tmp_path).status)
        with dying.accept()[0]:
            path.unlink()
            path.symlink_to(shared.dir / "instar.sock")
        assert status.result().pid == shared.status().pid


@pytest.mark.parametrize("strike", ["reconfigure", "kill"])
def test_open_calls_and_streams_cross(shared, connect, strike):
    job, release = shared.gated("echo after; exit 7", before="echo before;")
    until(lambda: shared.output(job.id))
    routes = list(itertools.product(FLAVOURS, (None, "node")))
    streams = [connect(flavour, host=host).logs(job.id, follow=True) for flavour, host in routes]
    assert {next(stream).data for stream in streams} == {b"before\n"}
    with concurrent.futures.ThreadPoolExecutor(2 * len(routes)) as pool:
        waits = [pool.submit(connect(flavour, host=host).wait, job.id, timeout=PATIENCE) for flavour, host in routes]
        rests = [pool.submit(list, stream) for stream in streams]
        try:
            until_connections(shared, 2 * len(routes))
            if strike == "kill":
                shared.kill_daemon()
            else:
                shared.client.reconfigure()
        finally:
            release()
    assert [wait.result().exit_code for wait in waits] == [7] * len(routes)
    assert [b"".join(chunk.data for chunk in rest.result()) for rest in rests] == [b"after\n"] * len(routes)


async def cancel_in_trio(calls, when):
    async with trio.open_nursery() as nursery:
        for call in calls:
            nursery.start_soon(call)
        await trio.to_thread.run_sync(when)
        nursery.cancel_scope.cancel()


async def cancel_in_asyncio(calls, when):
    tasks = [asyncio.create_task(call()) for call in calls]
    await asyncio.to_thread(when)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert all(task.cancelled() for task in tasks)


@each_route
@each_library
def test_cancelled_calls_leave_nothing_behind(shared, connect, library, host):
    job, release = shared.gated()
    cancel = {"trio": cancel_in_trio, "asyncio": cancel_in_asyncio}[library]
    children = Path(f"/proc/self/task/{threading.get_native_id()}/children")
    before = set(children.read_text().split())

    async def main():
        async with AsyncClient(dir=shared.dir, host=host) as client:

            async def wait():
                await client.wait(job.id)

            async def follow():
                await anext(client.logs(job.id, follow=True))

            await cancel([wait, follow], lambda: until_connections(shared, 2))
            until_connections(shared, 0)
            assert (await client.get_job(job.id)).state == "running"

    RUNNERS[library](main)
    assert set(children.read_text().split()) <= before
    release()
    assert shared.client.wait(job.id).exit_code == 7


@each_library
def test_a_task_that_is_already_cancelled_sends_nothing(shared, library):
    name = f"cancelled-{library}"

    async def main():
        async with AsyncClient(dir=shared.dir) as client:
            await client.status()  # With a connection at hand, sending would not have to wait.
            if library == "trio":
                with trio.move_on_after(0):
                    await client.submit(["true"], name=name)
            else:
                asyncio.current_task().cancel()
                with pytest.raises(asyncio.CancelledError):
                    await client.submit(["true"], name=name)
            assert name not in [job.name async for job in client.iter_jobs(all=True)]

    RUNNERS[library](main)
