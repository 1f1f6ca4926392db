"""Turns and buffers, in virtual time."""

from collections import Counter
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from instard.config.model import Rpc
from instard.rpc import turns
from instard.rpc.buffers import Buffers
from instard.rpc.connection import Connection, State

SLICE = 10


def connection(uid):
    return Connection(-1, State("", "varlink", uid), lambda _: None)


@given(st.lists(st.tuples(st.integers(1, 300), st.integers(1, 30)), min_size=2, max_size=5))
def test_users_get_equal_time_and_an_admin_is_next_whatever_they_send(users):
    queue, spent, root = turns.Turns(lambda uid: uid == 0), Counter(), connection(0)
    for uid, (connections, _) in enumerate(users, 1):
        for _ in range(connections):
            queue.add(connection(uid))
    with mock.patch.object(turns, "time") as time:
        time.monotonic = spent.total
        for _ in range(60):
            queue.add(root, is_new=True)
            began, served = spent.total(), queue.take(SLICE)
            assert next(served) is root
            for each in served:
                spent[each.state.uid] += users[each.state.uid - 1][1]
                queue.add(each)
            assert spent.total() - began < SLICE + 30
    assert len(spent) == len(users) and max(spent.values()) - min(spent.values()) <= 30


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 3 << 20)), max_size=60))
def test_buffers_stay_within_their_caps_and_an_admin_loses_last(growths):
    buffers = Buffers(Rpc(max_buffered=10 << 20, max_buffered_per_user=4 << 20), lambda uid: uid == 0)
    connections, sizes = [connection(number % 3) for number in range(12)], Counter()
    for number, size in growths:
        buffers.count(grown := connections[number], size)
        sizes[grown] = size
        while excess := buffers.excess(grown.state.uid):
            assert excess[0].state.uid or not any(each.state.uid for each in +sizes)
            buffers.count(excess[0], 0)
            del sizes[excess[0]]
        assert buffers.total == sizes.total() <= 10 << 20
        assert all(sum(size for each, size in sizes.items() if each.state.uid == uid) <= 4 << 20 for uid in (1, 2))
