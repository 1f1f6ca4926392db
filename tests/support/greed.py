"""What one ordinary user can do to a node, and how it must end. The tests run these small, and bench/stalls.py large.

Each takes a node that has not started, a factor for its size, and a context for the part in which root must not wait.
"""

import contextlib
import json
import select
import sqlite3

from tests.support.harness import until

USER = 65534
ACCESS = '[access]\nusers = ["nobody"]\n'
GPUS = '[gpus]\nenforce = false\ndevices = ["/dev/full"{}]\n'
BIG_COMMAND = ["true", *["x" * 65_000] * 4]
NO_MATCH = {"labels": {"no": "match"}}


def frame(method, parameters, **flags):
    return json.dumps({"method": f"io.instar.{method}", "parameters": parameters, **flags}).encode() + b"\0"


def send_many(node, count, method, **parameters):
    """As the user, without waiting for each answer. Returns the last one."""
    with node.raw(USER) as raw:
        for first in range(1, count, 100):
            raw.sock.sendall(frame(method, parameters, oneway=True) * min(100, count - first))
            raw.call("Status")
        return raw.call(method, **parameters)


@contextlib.contextmanager
def crowd(node, count, data, uid=USER):
    """So many connections, which have each sent `data`, unless they were turned away."""
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(node.raw(uid)) for _ in range(count)]
        for each in connections:
            with contextlib.suppress(ConnectionError):
                each.sock.sendall(data)
        yield connections


def store_mib(node):
    return sum(path.stat().st_size for path in node.dir.glob("state/instar.db*")) / 2**20


def _lists(node):
    return node.metric("instar_rpc_calls_total", method="io.instar.ListJobs", result="ok")


def many_lists(node, size, watch):
    connections = max(int(250 * size), 100)
    caps = f"[rpc]\nmax_connections_per_user = {connections + 6}\n"
    node.configure(ACCESS + caps)
    node.start()
    limited = node.running(time_seconds=3600)
    node.client.drain()
    send_many(node, 2000, "Submit", command=["true"])
    flood = frame("ListJobs", NO_MATCH) * 200
    with watch():
        with crowd(node, connections, flood):
            node.client.update(limited.id, time_seconds=0.1)
            assert node.client.wait(limited.id).state == "timeout"
        until(lambda: node.metric("instar_connections") < 5, "those that hung up to be dropped")
        assert _lists(node) < connections * 20
        with crowd(node, connections, flood) as greedy:
            node.configure(caps)
            assert node.client.reconfigure().applied and _lists(node) < connections * 40
            assert any(greedy[0].receive().get("error") == "io.instar.PermissionDenied" for _ in range(200))


def huge_commands(node, size, watch):
    node.configure(ACCESS + '[daemon]\nwatchdog = "10s"')
    daemon = node.start().status().pid
    node.client.drain()
    send_many(node, int(300 * size), "Submit", command=BIG_COMMAND)
    with watch(), crowd(node, max(int(16 * size), 16), frame("ListJobs", NO_MATCH) * 8) as greedy:
        pages = [each.receive()["parameters"] for each in greedy for _ in range(8)]
    assert all(page["next"] and not page["jobs"] for page in pages) and node.status().pid == daemon
    assert node.json("ps", "--label", "no=match")["jobs"] == []


def _room_for(size):
    """At ten times the size, the default caps would refuse or prune the user's jobs."""
    factor = max(round(size), 1)
    return f'[store]\nmax_size_per_user = "{factor}G"\n[retention]\njobs = {10_000 * factor}\n'


def crowd_of_waits(node, size, watch):
    node.configure(ACCESS + _room_for(size))
    node.start().client.drain()
    with node.raw(USER) as user:
        array, jobs = user.call("Submit", command=["true"], array="1-1000")["id"], int(1000 * size)
        with watch():
            send_many(node, jobs, "Submit", command=["true"], afterOk=[f"{array}_{n}" for n in range(1, 1001)])
            user.call("Cancel", id=array)
            _until_done(lambda: node.status().jobs["queued"])
    assert node.status().jobs["cancelled"] == 1000 + jobs
    assert "ended as cancelled" in node.client.get_job(str(int(array) + jobs)).reason


def _until_done(left):
    """For as long as it makes progress."""
    while before := left():
        until(lambda before=before: left() != before, "progress")


def followers(node, size, watch):
    """They are root's own, which no cap limits and no turn puts behind root's next call."""
    count = int(1000 * size)
    node.configure(f"[rpc]\nmax_connections = {count + 100}")
    job, release = node.start().gated("for i in $(seq 50); do echo $i; sleep 0.01; done")
    events = frame("Events", {"cursor": node.status().cursor}, more=True)
    logs = frame("Logs", {"id": job.id, "follow": True}, more=True)
    with watch(), crowd(node, count // 2, events, 0) as listeners, crowd(node, count // 2, logs, 0) as readers:
        release()
        node.client.wait(node.client.submit(["true"], array="1-20"))
        last = node.client.wait(job.id) and node.status().cursor
        for each in listeners:
            while each.receive()["parameters"]["cursor"] < last:
                pass
        for each in readers:
            while (reply := each.receive()).get("continues"):
                pass
            assert "error" not in reply


def half_requests(node, size, watch):
    count = max(int(250 * size), 100)
    node.configure(ACCESS + f"[rpc]\nmax_connections_per_user = {count + 6}")
    node.start()
    with watch(), crowd(node, count, b'{"method":"' + b"x" * (1 << 20)) as greedy, node.raw() as root:
        until(lambda: node.metric("instar_connections") < 70, "the cap to act")
        assert root.call("Status") and node.client.reconfigure().applied and root.call("Status")["generation"] == 2
        assert node.metric("instar_buffered_bytes") <= 65 << 20
        refused = select.poll()
        for each in greedy:
            refused.register(each.sock, select.POLLIN)
        told = {fd for fd, _ in refused.poll(0)}
        assert count - 64 <= len(told) < count
        refusal = next(each for each in greedy if each.sock.fileno() in told).receive()
        assert "rpc.max_buffered_per_user" in refusal["parameters"]["message"]


def odd_requests(node, size, watch):
    """The shapes that cost the most for their size."""
    node.configure(ACCESS)
    node.start().client.drain()
    shapes = [
        {"command": ["true"], "env": {str(number): "" for number in range(150_000)}},
        {"command": ["true", *[""] * 250_000]},
        {"command": [[]] * 500_000},
        {"command": ["true"], "array": "0-499999,500000-999999"},
        {"command": ["true"], "array": ",".join(map(str, range(1000)))},
    ]
    with watch(), node.raw(USER) as user:
        for shape in shapes * max(int(size), 1):
            user.send("Submit", shape)
            assert user.receive().get("error") != "io.instar.InternalError"


def too_big_to_start(node, size, watch):
    count, caps = int(100_000 * size), "[queue]\nmax_unfinished_per_user = 2000000\n[store]\nmax_size_per_user = '4G'\n"
    node.configure(ACCESS + caps + GPUS.format(', "/dev/zero"'))
    node.start().client.drain()
    send_many(node, 1, "Submit", command=["sleep", "600"], gpus=2)
    _multiply_the_first_job(node, count)
    last = str(count)
    node.configure(ACCESS + caps + GPUS.format(""))
    with watch(), node.raw(USER) as user:
        node.client.reconfigure()
        node.client.undrain()
        for _ in range(20):
            assert node.client.wait(user.call("Submit", command=["true"], gpus=1)["id"]).state == "succeeded"
        assert "this node has 1 GPU" in node.client.get_job(last).reason
        node.configure(ACCESS + caps + GPUS.format(', "/dev/zero"'))
        node.client.reconfigure()
        until(lambda: node.client.get_job("1").state == "running", "the first of them to start")
        until(lambda: "behind job 2" in (node.client.get_job(last).reason or ""))
    _leave_the_queue(node)


def _multiply_the_first_job(node, count):
    """Submitting a million would take longer than all the other scenarios together."""
    node.client.shutdown()
    node.front.wait()
    numbers = f"WITH RECURSIVE numbers (n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})"
    body = """CAST(replace(CAST(body AS TEXT), '"id":"1"', '"id":"' || n || '"') AS BLOB)"""
    with contextlib.closing(sqlite3.connect(node.dir / "state/instar.db")) as store:
        store.executescript(f"""
            {numbers} INSERT INTO jobs (id, kind, state, body) SELECT n, kind, state, {body} FROM numbers, jobs;
            {numbers} INSERT INTO specs SELECT n, body FROM numbers, specs;
            {numbers} INSERT INTO queue
                SELECT n, lane, priority, uid, quota, millicpus, memory, gpus FROM numbers, queue;
            UPDATE tallies SET value = {count} WHERE name IN ('ids', 'unfinished') OR label = 'queued';
        """)
    node.start()


def _leave_the_queue(node):
    """Cancelling it job by job would take longer than all the rest."""
    node.client.drain()
    node.client.cancel("1")
    node.client.wait("1")
    node.client.shutdown()
    node.front.wait()
    for path in node.dir.glob("state/instar.db*"):
        path.unlink()


def large_jobs(node, size, watch):
    """Returns the MiB of the store after each of three ways to multiply something large."""
    node.configure(ACCESS + _room_for(size))
    node.start()
    sizes = []
    with watch(), node.raw(USER) as user:
        array = user.call("Submit", command=BIG_COMMAND, array=f"1-{int(300 * size)}")["id"]
        _until_done(lambda: node.status().jobs["queued"])
        assert node.client.wait(array).state == "succeeded"
        sizes.append(store_mib(node))
        node.client.drain()
        job = user.call("Submit", command=BIG_COMMAND)["id"]
        send_many(node, int(1000 * size), "Update", id=job)
        sizes.append(store_mib(node))
        env = {f"V{number}": "x" * 100_000 for number in range(19)}
        last = send_many(node, int(200 * size), "Submit", command=["sh", "-c", "echo ${#V18}"], env=env)["id"]
        sizes.append(store_mib(node))
    assert max(sizes) < 20 * max(size, 1)
    assert node.client.get_job(f"{array}_1").command == BIG_COMMAND == next(node.client.events(cursor=4)).job.command
    node.client.update(last, priority=1)
    node.client.undrain()
    assert node.output(last, follow=True) == b"100000\n"
    return sizes


def wide_array(node, size, watch):
    """Each call about it is about every task. A node cannot run ten times as many, so that is its most."""
    tasks = min(int(1000 * size), 3000)
    node.configure(ACCESS)
    with node.start().raw(USER) as user:
        array = user.call("Submit", command=["sleep", "3600"], array=f"1-{tasks}%{tasks}")["id"]
        _until_done(lambda: tasks - node.status().jobs["running"])
        with watch():
            assert user.call("GetJob", id=array)["job"]["array"]["counts"] == {"running": tasks}
            assert len(user.call("ListProcesses", id=array)["processes"]) == tasks
            user.call("Signal", id=array, signal=28)
            assert user.call("Suspend", id=array)["processes"] == tasks
            assert user.call("Resume", id=array)["job"]["array"]["counts"] == {"running": tasks}
            user.send("Cancel", {"id": array})
            user.sock.close()
            assert node.client.wait(array).array.counts == {"cancelled": tasks}


def long_lists_of_arguments(node, size, watch):
    """Each argument is an object to the daemon, so these cost far more than their bytes."""
    node.configure(ACCESS)
    command, tasks = ["sh", "-c", "exec sleep 600", *["ab"] * 85_000], min(max(int(64 * size), 8), 200)
    with node.start().raw(USER) as user, watch():
        job = user.call("Submit", command=["sleep", "600"])["id"]
        replies = [user.send("Submit", {"command": command, "inJob": job}) or user.receive() for _ in range(8)]
        assert "of commands" in replies[-1]["parameters"]["message"]
        array = user.call("Submit", command=command, array=f"1-{tasks}%{tasks}")["id"]
        _until_done(lambda: node.status().jobs["queued"])
        for id in (job, array):
            user.call("Cancel", id=id)
            assert node.client.wait(id).state == "cancelled"


def cancelled_tasks(node, size, watch):
    node.configure(ACCESS + "[store]\nmax_size_per_user = '4G'")
    node.start().client.drain()
    cancelled = min(int(10_000 * size), 30_000)
    with node.raw(USER) as user, watch():
        indices = ",".join(map(str, range(900))) + f",900-{cancelled}"
        array = user.call("Submit", command=["true"], array=indices, output="/tmp/%a" + "\1" * 4000)["id"]
        for index in range(cancelled):
            user.send("Cancel", {"id": f"{array}_{index}"}, oneway=True)
        _until_done(lambda: node.status().jobs["queued"] - 1)
        node.client.undrain()
        assert node.client.wait(array).array.counts == {"cancelled": cancelled, "failed": 1}
    with contextlib.closing(sqlite3.connect(node.dir / "state/instar.db")) as store:
        sizes = "(SELECT size FROM charges), (SELECT sum(length(body)) FROM jobs), max(length(body)) FROM events"
        charged, stored, largest_event = store.execute(f"SELECT {sizes}").fetchone()
    assert charged >= stored and largest_event < 16 << 10


def connecting(node, size, watch):
    node.configure(ACCESS)
    node.start()
    with watch():
        for _ in range(int(5000 * size)):
            node.raw(USER).sock.close()
    until(lambda: node.metric("instar_connections") < 5)


SCENARIOS = [
    many_lists,
    huge_commands,
    crowd_of_waits,
    followers,
    half_requests,
    odd_requests,
    too_big_to_start,
    large_jobs,
    wide_array,
    long_lists_of_arguments,
    cancelled_tasks,
    connecting,
]
