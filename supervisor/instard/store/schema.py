"""The tables.

A rollback makes a generation read what its successor wrote, so the schema changes only by addition, and
every statement here can run again. Statements name their columns, and bodies are JSON that is read leniently.
The first release writes by position, so its tables get no new column: new state goes in new tables. A release that
cannot keep to this must raise the fact `oldest_reader`, which makes older ones refuse the store.
"""

VERSION = 5  # It rises with each addition, so that the statements below run once more.
READER = 2  # Ours, to compare with `oldest_reader`. docs/guides/reconfigure.md lists what reader 1 does not know.

_ADD = """INSERT INTO tallies (name, label, value) VALUES {}
          ON CONFLICT (name, label) DO UPDATE SET value = value + excluded.value"""
_MIRROR = """INSERT OR REPLACE INTO line (number, turn, lane, priority, uid, quota, millicpus, memory, gpus)
             SELECT number, number, lane, priority, uid, quota, millicpus, memory, gpus FROM queue"""
_IF_ENDED = "({0}.ended IS NOT NULL) * {0}.size"

SCHEMA = f"""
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
-- The queue again, with the columns that the first release lacks. seconds is null where that wrote the row.
CREATE TABLE IF NOT EXISTS line (
    number INTEGER PRIMARY KEY,
    turn REAL NOT NULL,
    seconds REAL,
    lane TEXT NOT NULL,
    priority INTEGER NOT NULL,
    uid INTEGER NOT NULL,
    quota INTEGER NOT NULL,
    millicpus INTEGER NOT NULL,
    memory INTEGER NOT NULL,
    gpus INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS line_order ON line (lane, priority DESC, turn);
CREATE INDEX IF NOT EXISTS line_shapes ON line (lane, gpus, millicpus, memory, priority, seconds, turn);
{_MIRROR} WHERE number NOT IN (SELECT number FROM line);
CREATE TRIGGER IF NOT EXISTS a_job_queues AFTER INSERT ON queue BEGIN
    {_MIRROR} WHERE number = new.number;
END;
CREATE TRIGGER IF NOT EXISTS a_lane_changes AFTER UPDATE OF lane ON queue BEGIN
    UPDATE line SET lane = new.lane WHERE number = new.number;
END;
CREATE TRIGGER IF NOT EXISTS a_quota_changes AFTER UPDATE OF quota ON queue BEGIN
    UPDATE line SET quota = new.quota WHERE number = new.number;
END;
CREATE TRIGGER IF NOT EXISTS a_job_leaves_the_queue AFTER DELETE ON queue BEGIN
    DELETE FROM line WHERE number = old.number;
END;
-- The tasks that were held or have run, and now wait for their array's turn.
CREATE TABLE IF NOT EXISTS ready_tasks (seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, parent TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS ready_tasks_by_parent ON ready_tasks (parent);

-- What each user's finished runs had booked, times their seconds, decayed until the Unix time at.
CREATE TABLE IF NOT EXISTS past_use (
    uid INTEGER PRIMARY KEY,
    at REAL NOT NULL,
    millicpus REAL NOT NULL,
    memory REAL NOT NULL,
    gpus REAL NOT NULL,
    slots REAL NOT NULL
);

CREATE TABLE IF NOT EXISTS sweeps (job TEXT PRIMARY KEY, body BLOB NOT NULL);
-- What a rerun needs of a finished job's spec. env is there only for a while, and only if it did not succeed.
CREATE TABLE IF NOT EXISTS recipes (
    job TEXT PRIMARY KEY,
    uid INTEGER NOT NULL,
    ended REAL NOT NULL,
    body BLOB NOT NULL,
    env BLOB
);
CREATE INDEX IF NOT EXISTS recipes_with_secrets_by_user ON recipes (uid, ended) WHERE env IS NOT NULL;
CREATE INDEX IF NOT EXISTS recipes_with_secrets ON recipes (ended) WHERE env IS NOT NULL;
CREATE TRIGGER IF NOT EXISTS sweeps_and_recipes_go_with_their_job AFTER DELETE ON jobs BEGIN
    DELETE FROM sweeps WHERE job = old.id;
    DELETE FROM recipes WHERE job = old.id;
END;

CREATE TABLE IF NOT EXISTS schedules (name TEXT PRIMARY KEY, body BLOB NOT NULL);

-- outcome is the dependency's final state, once it has one.
CREATE TABLE IF NOT EXISTS waits (
    id TEXT NOT NULL,
    dependency TEXT NOT NULL,
    outcome TEXT,
    PRIMARY KEY (id, dependency)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS waits_by_dependency ON waits (dependency);
-- Those that wait for a failure, to whom any success is news.
CREATE TABLE IF NOT EXISTS waits_for_failure (id TEXT PRIMARY KEY) WITHOUT ROWID;
-- Ends that have yet to reach all who wait for the ids from first to last. told is the last waiter of first.
CREATE TABLE IF NOT EXISTS endings (
    seq INTEGER PRIMARY KEY,
    first TEXT NOT NULL,
    told TEXT NOT NULL,
    last TEXT NOT NULL,
    outcome TEXT NOT NULL
);

CREATE TABLE IF NOT EXISTS gpus (device TEXT PRIMARY KEY, id TEXT NOT NULL) WITHOUT ROWID;

-- The names of jobs on several nodes.
CREATE TABLE IF NOT EXISTS parts (name TEXT NOT NULL, uid INTEGER NOT NULL, id TEXT UNIQUE, UNIQUE (name, uid));

CREATE TABLE IF NOT EXISTS services (name TEXT PRIMARY KEY, wake_at REAL, waits_for TEXT, body BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS services_due ON services (wake_at);
-- Deploys.
CREATE TABLE IF NOT EXISTS rolls (id INTEGER PRIMARY KEY, open INTEGER NOT NULL, body BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS rolls_open ON rolls (id) WHERE open;
-- What each deploy did to each of its services. is_good marks those that replaced the instances, and were kept.
CREATE TABLE IF NOT EXISTS releases (
    service TEXT NOT NULL,
    number INTEGER NOT NULL,
    is_good INTEGER NOT NULL,
    body BLOB NOT NULL,
    PRIMARY KEY (service, number)
);

CREATE TABLE IF NOT EXISTS specs (id TEXT PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS environments (digest TEXT PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS environment_users (id TEXT PRIMARY KEY, digest TEXT NOT NULL) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS environment_users_by_digest ON environment_users (digest);
CREATE TRIGGER IF NOT EXISTS an_environment_goes_with_its_last_user AFTER DELETE ON environment_users
WHEN NOT EXISTS (SELECT 1 FROM environment_users WHERE digest = old.digest) BEGIN
    DELETE FROM environments WHERE digest = old.digest;
END;

-- The rows of pruned jobs whose events are abridged, and of jobs that could not be read or handled.
CREATE TABLE IF NOT EXISTS remains (job TEXT PRIMARY KEY, last_event INTEGER, body BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS remains_by_event ON remains (last_event);
CREATE TABLE IF NOT EXISTS bad_records (job TEXT PRIMARY KEY, why TEXT NOT NULL, body BLOB);

-- The bytes of each job, array and step, and of its spec until it has ended. Then the bytes of each finished log.
CREATE TABLE IF NOT EXISTS charges (
    job TEXT PRIMARY KEY,
    uid INTEGER NOT NULL,
    size INTEGER NOT NULL,
    spec INTEGER NOT NULL,
    ended REAL
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS charges_ended ON charges (uid, ended) WHERE ended IS NOT NULL AND instr(job, '.') = 0;
CREATE TABLE IF NOT EXISTS kept_logs (
    job TEXT PRIMARY KEY,
    uid INTEGER NOT NULL,
    size INTEGER NOT NULL,
    ended REAL NOT NULL
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS kept_logs_ended ON kept_logs (uid, ended);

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

-- One more column of the ledger. Each exit is timed by itself, so the time and the user name one run.
CREATE TABLE IF NOT EXISTS ledger_gpus (
    finished_at REAL NOT NULL,
    uid INTEGER NOT NULL,
    gpus INTEGER NOT NULL,
    PRIMARY KEY (finished_at, uid)
) WITHOUT ROWID;
CREATE TRIGGER IF NOT EXISTS gpus_go_with_their_run AFTER DELETE ON ledger BEGIN
    DELETE FROM ledger_gpus WHERE finished_at = old.finished_at AND uid = old.uid;
END;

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
) WITHOUT ROWID;

-- Every release deletes a spec when its job ends, and a job's row when it is pruned.
CREATE TRIGGER IF NOT EXISTS a_job_ends AFTER DELETE ON specs BEGIN
    DELETE FROM environment_users WHERE id = old.id;
    UPDATE charges SET spec = 0, ended = (julianday('now') - 2440587.5) * 86400 WHERE job = old.id;
END;
CREATE TRIGGER IF NOT EXISTS a_job_is_pruned AFTER DELETE ON jobs BEGIN
    DELETE FROM charges WHERE job = old.id;
    DELETE FROM kept_logs WHERE job = old.id;
    DELETE FROM bad_records WHERE job = old.id;
END;
CREATE TRIGGER IF NOT EXISTS a_charge_comes AFTER INSERT ON charges BEGIN
    {_ADD.format("('stored', new.uid, new.size + new.spec)")};
END;
CREATE TRIGGER IF NOT EXISTS a_charge_changes AFTER UPDATE ON charges BEGIN
    {_ADD.format("('stored', new.uid, new.size + new.spec - old.size - old.spec)")};
    {_ADD.format(f"('stored for finished jobs', new.uid, {_IF_ENDED.format('new')} - {_IF_ENDED.format('old')})")};
END;
CREATE TRIGGER IF NOT EXISTS a_charge_goes AFTER DELETE ON charges BEGIN
    {_ADD.format("('stored', old.uid, -old.size - old.spec)")};
    {_ADD.format(f"('stored for finished jobs', old.uid, -{_IF_ENDED.format('old')})")};
END;
CREATE TRIGGER IF NOT EXISTS a_log_comes AFTER INSERT ON kept_logs BEGIN
    {_ADD.format("('logs of finished jobs', new.uid, new.size)")};
END;
CREATE TRIGGER IF NOT EXISTS a_log_goes AFTER DELETE ON kept_logs BEGIN
    {_ADD.format("('logs of finished jobs', old.uid, -old.size)")};
END
"""
