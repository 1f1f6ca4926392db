"""A later release can add to the store and still roll back to this one. All SQL is in one package."""

import ast
import contextlib
import json
import re
import sqlite3

import msgspec
import pytest

from instar import messages as m
from instard.model.job import Chain, Record, Run, Stop
from instard.store import keys
from instard.store.bodies import decode_record, decode_service, encode_record
from tests.support.harness import ROOT, until

SOURCE = ROOT / "supervisor/instard"
SQL = re.compile(r"\b(SELECT .*FROM|(INSERT|REPLACE) INTO|UPDATE \w+ SET|DELETE FROM|PRAGMA \w)", re.DOTALL)


def test_all_sql_is_in_the_store_and_names_its_columns():
    found = [
        (path.relative_to(SOURCE).parts[0], node.value)
        for path in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and SQL.search(node.value)
    ]
    assert {folder for folder, _ in found} == {"store"}
    assert [sql for _, sql in found if re.search(r"INTO \w+\s+VALUES|SELECT \*", sql)] == []


def test_a_run_is_stored_beside_its_job_under_the_first_releases_names():
    job = m.Job("1", "a", "ann", 1, "stopping", [], {}, 0, m.Limits(), m.Usage())
    run = Run(boot="b", output_is_stored=True, chain=Chain("epilog", [], "1:hook-1", "b", 2))
    record = Record(job, run, stop=Stop("timeout", "why", 1, 0))
    stored = json.loads(encode_record(record))
    assert set(stored) == {"job", "stop", "boot", "drained", "chain"}
    assert (stored["stop"]["state"], stored["chain"]["task"]) == ("timeout", "1:hook-1")
    assert decode_record(encode_record(record)) == record and decode_record(encode_record(Record(job))) == Record(job)


def test_a_setting_with_an_unknown_value_falls_back_but_damage_is_still_damage():
    settings = {"command": ["a"], "log": "syslog", "grace": 3, "proxy": "http"}
    service = {"name": "web", "boot": "b", "live": {"release": 1, "settings": settings, "cwd": None, "count": 1}}
    found = decode_service(json.dumps(service).encode()).live.settings
    assert (found.command, found.log, found.grace) == (["a"], "file", 3)
    with pytest.raises(msgspec.DecodeError):
        decode_service(json.dumps({**service, "slots": 3}).encode())


def test_a_new_field_changes_a_retry_key_only_where_it_is_set():
    class Later(m.SubmitRequest):
        retries: int = 0
        warn_to: str = "main"

    digest = keys._digest(m.SubmitRequest(["a"], part=m.Part("n")))
    assert keys._digest(Later(["a"], part=m.Part("n"))) == digest != keys._digest(Later(["a"], retries=1))
    assert digest.hex() == "65c3c5745811c227a8ac73c39b625c3b"  # As b434bb6 has it.


def test_the_daemon_works_on_a_store_that_a_later_release_has_grown(idle):
    idle.configure(
        '[services.web]\ncommand = ["sleep", "600"]\nsettle = "0"\n[gpus]\ndevices = ["/dev/full"]\nenforce = false'
    )
    node = idle.start()
    job, release = node.gated()
    instance = until(lambda: node.client.get_job("web:0").pid)
    node.cli("shutdown")
    with contextlib.closing(sqlite3.connect(node.dir / "state/instar.db")) as store, store:
        for (table,) in store.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall():
            store.execute(f"ALTER TABLE {table} ADD COLUMN later TEXT DEFAULT 'new'")
        store.execute("CREATE TABLE inventions (name TEXT)")
        store.execute("PRAGMA user_version = 99")
        store.execute("UPDATE jobs SET later = 'kept'")
        store.execute("""UPDATE services SET body = CAST(replace(CAST(body AS TEXT), '"file"', '"syslog"') AS BLOB)""")
    node.start()
    assert node.client.get_job("web:0").pid == instance
    follower = node.sh("true", after_any=[job.id], array="0-1", gpus=1, key="k")
    part = node.sh("true", name="p", part={"nodes": "n"})
    node.client.release(part, 0)
    node.client.restart_services("web")
    release()
    assert [node.client.wait(id).state for id in (job.id, follower, part)] == ["failed", "succeeded", "succeeded"]
    node.assert_healthy()
    with contextlib.closing(sqlite3.connect(node.dir / "state/instar.db")) as store:
        assert store.execute("SELECT later FROM jobs WHERE id = ?", (job.id,)).fetchall() == [("kept",)]
