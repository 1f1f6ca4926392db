"""Clients that keep a node busy, and the checks that none of their work was lost, repeated or miscounted.

Every call goes through `Raw` and has no key, so no retry can hide a cut connection.
"""

import concurrent.futures
import contextlib
import socket
import threading
from collections import Counter

from tests.support.harness import PATIENCE, hook, until

GPUS = '[gpus]\ndevices = ["/dev/full", "/dev/zero", "/dev/random"]\nenforce = false\n'
RAN = ["prolog", "job", "epilog"]
RAN_WITH_A_PAUSE = ["prolog", "job", "postsuspend", "preresume", "epilog"]
BOOKED_STATES = ("starting", "running", "suspended", "stopping")
PACE_SECONDS = 0.02  # Between the rounds of a client, so that the cheap ones leave the daemon some CPU.


class Load:
    """Give the node `config` and a service that answers "hi" on `port`, start it, and enter this."""

    def __init__(self, node, port):
        self._node, self._port = node, port
        self._trace = node.write("trace", "")  # Each job and each hook appends the job's id and what it is.
        record = f"echo $INSTAR_JOB_ID $INSTAR_HOOK >>{self._trace}"
        events = ("prolog", "postsuspend", "preresume", "epilog")
        self.config = GPUS + "".join(hook(node, event, record) for event in events)
        self._expected = {}  # By id: the final state, the exit code, and the lines in the trace.
        self._statuses, self._events = [], []
        self._rounds, self._stopping = Counter(), threading.Event()

    def __enter__(self):
        controllers = self._node.status().cgroup.controllers
        self._limits = {}  # A limit that cannot be enforced would be refused.
        if "cpu" in controllers:
            self._limits["cpus"] = 0.125
        if "memory" in controllers:
            self._limits["memoryBytes"] = 64 << 20
        self._stream, self._own = self._node.raw(), self._node.raw()
        self._stream.send("Events", {"cursor": 0}, more=True)
        clients = (self._short_jobs, self._array, self._cancel, self._suspend, self._connect, self._ask_status)
        self._pool = concurrent.futures.ThreadPoolExecutor(len(clients) + 1)
        self._follower = self._pool.submit(self._follow)
        self._clients = {client: self._pool.submit(self._repeat, client) for client in clients}
        return self

    def __exit__(self, *_):
        self._stopping.set()
        with self._stream, self._own, self._pool:
            self._stream.sock.shutdown(socket.SHUT_RDWR)  # This ends the follower.

    def _repeat(self, client):
        with self._node.raw() as raw:
            while not self._stopping.wait(PACE_SECONDS):
                client(raw)
                self._rounds[client] += 1

    def _follow(self):
        while True:
            reply = self._stream.receive()
            assert reply.get("continues"), reply
            self._events.append(reply["parameters"])

    def _until(self, condition, what):
        """A client's failure is raised here, and not as a time-out."""

        def holds():
            for future in (self._follower, *self._clients.values()):
                if future.done():
                    future.result()
            return condition()

        until(holds, what)

    def await_a_round(self):
        """Returns once each client has begun and finished a round of its work."""
        before = self._rounds.copy()
        self._until(lambda: all(self._rounds[each] >= before[each] + 2 for each in self._clients), "a round of each")

    def _submit(self, raw, script, **options):
        command = ["sh", "-c", f"echo $INSTAR_JOB_ID job >>{self._trace}; {script}"]
        return raw.call("Submit", command=command, cwd=str(self._node.dir), **self._limits, **options)["id"]

    def _await_trace(self, id, what):
        until(lambda: f"{id} {what}" in self._trace.read_text().splitlines(), f"the {what} of {id}")

    def _started(self, raw, **options):
        """A job that exits with 7 once its input ends."""
        id = self._submit(raw, "read _; exit 7", stdin=True, **options)
        self._await_trace(id, "job")
        until(lambda: raw.call("GetJob", id=id)["job"]["state"] == "running", f"job {id} to run")
        return id

    def _expect(self, raw, id, state, exit_code, trace):
        job = raw.call("Wait", id=id)["job"]
        assert (job["state"], job.get("exitCode")) == (state, exit_code), job
        assert id not in self._expected, f"id {id} was given out twice"
        self._expected[id] = (state, exit_code, trace)

    def _short_jobs(self, raw):
        good, bad = self._submit(raw, "true", gpus=1), self._submit(raw, "exit 3")
        self._expect(raw, good, "succeeded", 0, RAN)
        self._expect(raw, bad, "failed", 3, RAN)

    def _array(self, raw):
        id = self._submit(raw, "true", array="0-2%2", gpus=1)
        assert raw.call("Wait", id=id)["job"]["state"] == "succeeded"
        for index in range(3):
            self._expect(raw, f"{id}_{index}", "succeeded", 0, RAN)

    def _cancel(self, raw):
        with self._to_cancel(raw):
            pass

    def _suspend(self, raw):
        with self._to_resume(raw):
            pass

    @contextlib.contextmanager
    def _to_cancel(self, raw, **options):
        running = self._started(raw, **options)
        queued = self._submit(raw, "true", afterAny=[running])
        yield
        raw.call("Cancel", id=queued)
        raw.call("Cancel", id=running)
        self._expect(raw, queued, "cancelled", None, [])
        self._expect(raw, running, "cancelled", None, RAN)

    @contextlib.contextmanager
    def _to_resume(self, raw):
        id = self._started(raw)
        assert raw.call("Suspend", id=id)["job"]["state"] == "suspended"
        self._await_trace(id, "postsuspend")
        yield
        assert raw.call("Resume", id=id)["job"]["state"] == "running"
        raw.call("Input", id=id, data="", close=True)
        self._expect(raw, id, "failed", 7, RAN_WITH_A_PAUSE)

    def _connect(self, _):
        with socket.create_connection(("127.0.0.1", self._port), PATIENCE) as connection:
            assert connection.recv(2) == b"hi"

    def _ask_status(self, _):
        with self._node.raw() as fresh:
            self._statuses.append(fresh.call("Status"))

    @contextlib.contextmanager
    def work_across(self):
        """A running, a queued and a suspended job, which whatever serves after the block must finish."""
        with self._to_cancel(self._own, gpus=1), self._to_resume(self._own):
            yield

    def finish_and_check(self, instance):
        """`instance` is the id of the service's one instance, which must still run."""
        self._stopping.set()
        for future in self._clients.values():
            future.result()
        self._statuses.append(last := self._own.call("Status"))
        self._until(lambda: self._events[-1]["cursor"] >= last["cursor"], "the last event")
        assert [event["cursor"] for event in self._events] == list(range(1, last["cursor"] + 1))

        traces = {}
        for id, what in map(str.split, self._trace.read_text().splitlines()):
            traces.setdefault(id, []).append(what)
        assert traces.pop(instance) == ["prolog"]
        assert traces == {id: trace for id, (_, _, trace) in self._expected.items() if trace}

        for id, (state, exit_code, _) in self._expected.items():  # No later handoff has changed an outcome.
            job = self._own.call("GetJob", id=id)["job"]
            assert (job["state"], job.get("exitCode")) == (state, exit_code), job
        ended = Counter(state for state, _, _ in self._expected.values())
        assert +Counter(last["jobs"]) == ended + Counter(running=1)
        assert last["free"] == last["total"]
        self._check_each_status()

    def _check_each_status(self):
        """Each status that was seen under load says exactly what the events up to its cursor say."""
        jobs, replayed = {}, 0
        for status in self._statuses:
            assert status["cursor"] >= replayed, "the cursor went back"
            for event in self._events[replayed : status["cursor"]]:
                if event["type"] == "job":
                    jobs[event["job"]["id"]] = event["job"]
            replayed = status["cursor"]
            assert (+Counter(status["jobs"]), status["free"]) == _totals(jobs.values(), status["total"]), status


def _totals(jobs, total):
    """The counts by state and the free resources that these jobs make."""
    counts, free = Counter(), dict(total)
    for job in jobs:
        if job.get("array"):
            counts["queued"] += job["array"]["tasks"]
            continue
        counts[job["state"]] += 1
        if job.get("parent"):  # Its array has counted it as queued.
            counts["queued"] -= 1
        if job["state"] in BOOKED_STATES:
            free["cpus"] -= job["limits"].get("cpus") or 0
            free["memoryBytes"] -= job["limits"].get("memoryBytes") or 0
            free["gpus"] -= job.get("gpus", 0)
    return +counts, free
