"""The tables.

A rollback makes a generation read what its successor wrote, so the schema changes only by addition, and
every statement here can run again. Statements name their columns, and bodies are JSON that is read leniently.
The first release writes by position, so its tables get no new column: new state goes in new tables. A release that
cannot keep to this must raise the fact `oldest_reader`, which makes older ones refuse the store.
"""

VERSION = 2  # It rises with each addition, so that the statements below run once more.
READER = 2  # Ours, to compare with `oldest_reader`. Reader 1 knows neither a job's rlimits nor a second run.

SCHEMA = """
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;

-- kind is job, array, task, step or instance, whose parent is its service. hook is the keeper's id for the hook
-- that is in flight. finished_at is when the end was recorded.
CREATE TABLE IF NOT EXISTS jobs (
    seq INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL,
    parent TEXT,
    state TEXT NOT NULL,
    hook TEXT,
    wake_at REAL,
    finished_at REAL,
    body BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS jobs_unfinished ON jobs (state, seq, id, kind, finished_at) WHERE finished_at IS NULL;
CREATE INDEX IF NOT EXISTS jobs_by_parent ON jobs (parent, finished_at) WHERE parent IS NOT NULL;
CREATE INDEX IF NOT EXISTS jobs_in_hooks ON jobs (hook) WHERE hook IS NOT NULL;
CREATE INDEX IF NOT EXISTS jobs_due ON jobs (wake_at) WHERE wake_at IS NOT NULL;
CREATE INDEX IF NOT EXISTS jobs_finished ON jobs (finished_at) WHERE finished_at IS NOT NULL AND parent IS NULL;

-- The runs of a job before its current one. The trigger also works when an older release prunes the job.
CREATE TABLE IF NOT EXISTS runs (
    job TEXT NOT NULL,
    number INTEGER NOT NULL,
    body BLOB NOT NULL,
    PRIMARY KEY (job, number)
);
CREATE TRIGGER IF NOT EXISTS runs_go_with_their_job AFTER DELETE ON jobs BEGIN
    DELETE FROM runs WHERE job = old.id;
END;

-- The jobs and arrays that wait for nothing but room. quota is how many tasks may start.
CREATE TABLE IF NOT EXISTS queue (
    number INTEGER PRIMARY KEY,
    lane TEXT NOT NULL,
    priority INTEGER NOT NULL,
    uid INTEGER NOT NULL,
    quota INTEGER NOT NULL,
    millicpus INTEGER NOT NULL,
    memory INTEGER NOT NULL,
    gpus INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS queue_order ON queue (lane, priority DESC, number);

-- outcome is the dependency's final state, once it has one.
CREATE TABLE IF NOT EXISTS waits (
    id TEXT NOT NULL,
    dependency TEXT NOT NULL,
    outcome TEXT,
    PRIMARY KEY (id, dependency)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS waits_by_dependency ON waits (dependency);

CREATE TABLE IF NOT EXISTS gpus (device TEXT PRIMARY KEY, id TEXT NOT NULL) WITHOUT ROWID;

-- The names of jobs on several nodes.
CREATE TABLE IF NOT EXISTS parts (name TEXT NOT NULL, uid INTEGER NOT NULL, id TEXT UNIQUE, UNIQUE (name, uid));

CREATE TABLE IF NOT EXISTS services (name TEXT PRIMARY KEY, wake_at REAL, waits_for TEXT, body BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS services_due ON services (wake_at);
-- Deploys.
CREATE TABLE IF NOT EXISTS rolls (id INTEGER PRIMARY KEY, open INTEGER NOT NULL, body BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS rolls_open ON rolls (id) WHERE open;

CREATE TABLE IF NOT EXISTS specs (id TEXT PRIMARY KEY, body BLOB NOT NULL);

CREATE TABLE IF NOT EXISTS ledger (
    finished_at REAL NOT NULL,
    uid INTEGER NOT NULL,
    user TEXT NOT NULL,
    name TEXT NOT NULL,
    state TEXT NOT NULL,
    wall_seconds REAL NOT NULL,
    cpu_seconds REAL,
    peak_memory_bytes INTEGER,
    read_bytes INTEGER,
    write_bytes INTEGER,
    oom_kills INTEGER
);

CREATE TABLE IF NOT EXISTS retry_keys (
    uid INTEGER NOT NULL,
    method TEXT NOT NULL,
    key TEXT NOT NULL,
    digest BLOB NOT NULL,
    result TEXT NOT NULL,
    PRIMARY KEY (uid, method, key)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS retry_keys_by_result ON retry_keys (result);

CREATE TABLE IF NOT EXISTS events (cursor INTEGER PRIMARY KEY, uid INTEGER, body BLOB NOT NULL);

CREATE TABLE IF NOT EXISTS attempts (id INTEGER PRIMARY KEY, pending INTEGER NOT NULL, body BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS attempts_pending ON attempts (id) WHERE pending;

CREATE TABLE IF NOT EXISTS generations (number INTEGER PRIMARY KEY, settings BLOB NOT NULL, sources BLOB NOT NULL);

CREATE TABLE IF NOT EXISTS tallies (
    name TEXT NOT NULL,
    label TEXT NOT NULL,
    value NOT NULL,
    PRIMARY KEY (name, label)
) WITHOUT ROWID
"""
