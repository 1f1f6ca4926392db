"""Savepoints, and what happens around a commit."""

import pytest

from instard.store import Store, StoreError
from instard.store.database import EffectFailed


@pytest.fixture
def store(tmp_path):
    store = Store(str(tmp_path))
    assert store.try_acquire() is None
    yield store
    store.release()


def committed(store):
    return {name for (name,) in Store(store.state_dir).rows("SELECT name FROM facts")}


def write(store, name, happened):
    store.facts.put(name, 1)
    store.after_commit(lambda: happened.append(f"did {name}, with {sorted(committed(store))}"))
    store.on_rollback(lambda: happened.append(f"undid {name}"))


@pytest.mark.parametrize("before", [[], ["a"]])
def test_a_refusal_inside_a_transaction_leaves_nothing_and_spares_the_rest(store, before):
    happened = []
    with store.transaction():
        for name in before:
            write(store, name, happened)
        with pytest.raises(KeyError), store.transaction():
            write(store, "refused", happened)
            with store.transaction():
                write(store, "nested", happened)
            raise KeyError
        write(store, "b", happened)
        assert (happened, committed(store)) == (["undid nested", "undid refused"], set())
    assert happened[2:] == [f"did {name}, with {[*before, 'b']}" for name in (*before, "b")]


def test_a_failure_undoes_what_an_inner_transaction_had_finished(store):
    happened = []
    with pytest.raises(KeyError), store.transaction():
        with store.transaction():
            write(store, "a", happened)
        raise KeyError
    with store.transaction():
        write(store, "b", happened)
    assert happened == ["undid a", "did b, with ['b']"]


def test_once_sqlite_has_given_up_the_transaction_nothing_of_it_is_committed(store):
    happened = []
    store.rows(f"PRAGMA max_page_count = {store.value('PRAGMA page_count')}")
    with pytest.raises(StoreError, match="has ended the transaction"), store.transaction():
        write(store, "a", happened)
        with pytest.raises(StoreError, match="full"), store.transaction():
            store.write("REPLACE INTO specs (id, body) VALUES ('1', zeroblob(1000000))")
        store.connection.rollback()  # Whether SQLite does this by itself depends on the statement.
        write(store, "b", happened)
    assert (happened, committed(store)) == (["undid a"], set())


def test_an_effect_that_fails_spares_the_others_and_is_not_taken_for_a_failed_commit(store):
    happened = []
    with pytest.raises(EffectFailed), store.transaction():
        store.after_commit(lambda: store.rows("SELECT nothing FROM nowhere"))
        write(store, "a", happened)
    assert happened == ["did a, with ['a']"]


def test_only_the_writer_writes_and_only_in_a_transaction(store):
    with pytest.raises(RuntimeError, match="needs a transaction"):
        store.facts.put("a", 1)
    store.release()
    with pytest.raises(RuntimeError, match="writer's lock"), store.transaction():
        store.facts.put("a", 1)
