"""A seeded run of random submits, retries, holds, preemptions, deploys, reconfigures and kills, against a model.

A schedule has a slot every two seconds throughout.
As root, it has a greedy user too, and its state is on a disk of its own that fills, freezes and is swept.

usage: python -m tests.support.soak [HANDOFFS [SEED]]
"""

import contextlib
import os
import random
import select
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path

from instar.errors import CallError
from tests.support import greed
from tests.support.disks import Disk
from tests.support.harness import Node, alive, hook, until
from tests.support.mishaps import outsider

CONFIG = """
[retention]
jobs = 200
[gpus]
devices = ["/dev/full"]
enforce = false
[schedules.tick]
cron = "*/2 * * * * *"
command = ["sh", "-c", "echo $INSTAR_JOB_ID >>ticks; exit 3"]
cwd = "."
overlap = true
[services.web]
command = ["sh", "-c", "echo $VERSION >$INSTAR_JOB_ID.version; test ! -e broken && exec sleep 1000000"]
cwd = "."
env = {{ VERSION = {version} }}
ready = {{ command = ["sh", "-c", "test ! -e broken && test -s $INSTAR_JOB_ID.version"] }}
overlap = true
instances = 2
settle = "0"
"""
MAY_DO_NOTHING = ("submit", "finish", "cancel", "suspend", "resume", "hold")


class Soak:
    def __init__(self, node, seed, disk=None):
        self.disk, self.prefix = disk, disk.prefix if disk else []
        self.node, self.client, self.chance = node, node.client, random.Random(seed)
        self.hooks = hook(node, "preresume", "test ! -e $0.no")
        self.live = {}  # The model: id -> (pid, state, release),
        self.finished = Counter()  # how many have ended in each state,
        self.generation, self.version, self.handoffs, self.rollbacks = 1, 0, 0, 0  # and what has been applied.
        self.done, self.samples, self.kills = Counter(), [], 0
        self.held, self.runs, self.victim = [], {}, None  # `runs` has the jobs that may run again, and their run.
        self.configure(self.version)
        node.start(*self.prefix)
        self.client.start_services("web")
        self.first_slot = self.slots()[0]

    def configure(self, version, extra=""):
        self.node.configure(CONFIG.format(version=version) + self.hooks + (greed.ACCESS if self.disk else "") + extra)

    def expect(self, id, state, exit_code):
        job, ran = self.client.wait(id), self.node.dir / f"{id}.ran"
        assert (job.state, job.exit_code, ran.read_text()) == (state, exit_code, "x\n" * self.runs.pop(id, 1)), job
        ran.unlink()
        self.finished[state] += 1

    def pick(self, *states):
        return self.chance.choice([id for id, known in self.live.items() if known[1] in states] or [None])

    def submit(self, **options):
        if len(self.live) < 20 or options:
            job, release = self.node.gated(before="echo x >>$INSTAR_JOB_ID.ran;", **options)
            until((self.node.dir / f"{job.id}.ran").exists)
            self.live[job.id] = (job.pid, "running", release)
            return job.id

    def across_trouble(self):
        self.meanwhile("reconfigure", "reconfigure", "reconfigure_badly", "kill_daemon")

    def runs_again(self, id):
        self.runs[id] = self.runs.get(id, 1) + 1
        self.live[id] = (self.node.in_run(id, self.runs[id]).pid, "running", self.live[id][2])
        until(lambda: (self.node.dir / f"{id}.ran").read_text() == "x\n" * self.runs[id])

    def retry(self):
        """Its one retry is then used up, so it ends like any other."""
        id = self.submit(retries=1, retry_delay_seconds=self.chance.choice([0, 0.3]))
        self.live[id][2]()
        self.across_trouble()
        self.runs_again(id)

    def preempt(self):
        if self.victim not in self.live:
            self.victim = self.submit(gpus=1, preemptible=True)
        urgent = self.node.sh("echo x >>$INSTAR_JOB_ID.ran; sleep 0.2", gpus=1, priority=1)
        was_suspended = self.live[self.victim][1] == "suspended"
        self.across_trouble()
        if was_suspended:  # By an admin, which keeps it from being preempted.
            assert self.client.get_job(urgent).state == "queued"
            self.client.resume(self.victim)
        self.expect(urgent, "succeeded", 0)
        self.runs_again(self.victim)

    def hold(self):
        if len(self.held) < 5:
            self.held.append(self.node.sh("echo x >>$INSTAR_JOB_ID.ran", hold=True))

    def unhold(self):
        if not self.held:
            self.hold()
            self.across_trouble()
        id = self.held.pop(self.chance.randrange(len(self.held)))
        self.client.unhold(id)
        self.expect(id, "succeeded", 0)

    def slots(self):
        """The next slot less those that have had a job, which never changes, and the number of those."""
        while True:
            (before,) = self.client.list_schedules()
            submitted = self.node.metric("instar_schedule_slots_total")
            if self.client.list_schedules()[0].next_at == before.next_at:
                return before.next_at - 2 * submitted, submitted

    def check_ticks(self):
        """A killed keeper can take a job with it before that has written its line."""
        least = self.slots()[1] - self.node.metric("instar_jobs_finished_total", state="lost")
        ticks = until(lambda: len(lines := (self.node.dir / "ticks").read_text().split()) >= least and lines)
        assert len(set(ticks)) == len(ticks) <= self.slots()[1]

    def finish(self):
        if id := self.pick("running"):
            self.live.pop(id)[2]()
            self.expect(id, "failed", 7)

    def cancel(self):
        if id := self.pick("running", "suspended"):
            self.client.cancel(id)
            self.expect(id, "cancelled", None)
            assert not alive(self.live.pop(id)[0])

    def suspend(self):
        if id := self.pick("running"):
            assert self.client.suspend(id).processes == 1
            self.live[id] = (self.live[id][0], "suspended", self.live[id][2])

    def resume(self):
        if id := self.pick("suspended"):
            if self.chance.random() < 0.3:
                veto = self.node.write("preresume.no", "")
                assert self.refusal(self.client.resume, id) == "io.instar.Rejected"
                veto.unlink()
            else:
                self.client.resume(id)
                self.live[id] = (self.live[id][0], "running", self.live[id][2])

    @staticmethod
    def refusal(call, *arguments, **options):
        try:
            call(*arguments, **options)
        except CallError as error:
            return error.name
        return None

    def restart(self):
        if self.chance.random() < 0.5:
            self.client.restart_services("web")
            return
        broken = self.node.write("broken", "")
        assert self.refusal(self.client.restart_services, "web") == "io.instar.NotReady"
        broken.unlink()

    def reconfigure(self):
        """With a few short jobs in flight."""
        self.version += self.chance.random() < 0.2
        self.configure(self.version)
        ids = [self.node.sh("echo x >>$INSTAR_JOB_ID.ran; sleep 0.3") for _ in range(self.chance.randrange(3))]
        self.client.reconfigure()
        self.generation, self.handoffs = self.generation + 1, self.handoffs + 1
        for id in ids:
            self.expect(id, "succeeded", 0)

    def reconfigure_badly(self):
        how = self.chance.choice(["config", "service"])
        self.configure(self.version + 1, "nonsense" * (how == "config"))
        broken = self.node.write("broken", "")
        assert self.refusal(self.client.reconfigure) == "io.instar.RolledBack"
        broken.unlink()
        self.configure(self.version)
        self.rollbacks += 1

    def kill_daemon(self):
        self.kills += 1
        if self.kills % 8 == 0:  # The front gives up on what looks like a crash loop.
            self.kill_front()
        else:
            self.node.kill_daemon()
            self.generation += 1

    def kill_front(self):
        self.node.front.kill()
        self.node.front.wait()
        self.node.start(*self.prefix)
        self.generation += 1
        before, self.first_slot = self.first_slot, self.slots()[0]
        assert self.first_slot >= before  # The slots that passed while instar was stopped give one job.

    def kill_keeper(self):
        while self.live:  # Their status would be lost before Linux 6.15, and the model would have to guess.
            self.cancel()
        os.kill(keeper := self.client.status().keeper_pid, signal.SIGKILL)
        until(lambda: self.client.status().keeper_pid not in (None, keeper))

    def meanwhile(self, *actions):
        getattr(self, self.chance.choice(actions))()

    def be_greedy(self):
        data = self.chance.choice([greed.frame("ListJobs", {"all": True}) * 500, b"{" * (1 << 20)])
        with greed.crowd(self.node, 100, data):
            self.meanwhile("reconfigure", "reconfigure_badly", "submit", "cancel", "kill_daemon")
        until(lambda: self.node.metric("instar_connections") < 5)

    def fill_disk(self):
        with self.disk.full():
            assert self.refusal(self.node.sh, "true") == "io.instar.Unavailable" and self.client.status().problems
            self.meanwhile("finish", "cancel", "suspend")

    def with_the_store_blocked(self, block):
        """A job ends meanwhile, and a call that writes waits."""
        id = self.pick("running")
        with self.node.raw() as raw:
            with block:
                raw.send("Drain")
                if id:
                    self.live.pop(id)[2]()
                until(lambda: self.client.status().problems)
                assert not select.select([raw.sock], [], [], 0)[0]
            assert "error" not in raw.receive()
        self.client.undrain()
        if id:
            self.expect(id, "failed", 7)

    def freeze_disk(self):
        self.with_the_store_blocked(self.disk.frozen())

    def lock_store(self):
        self.with_the_store_blocked(outsider(self.node, "BEGIN IMMEDIATE", self.prefix))

    def sweep(self):
        victim = self.disk.path / self.chance.choice(["instar.db", "instar.db-wal", "keeper/keeper.sock", "logs"])
        shutil.rmtree(victim, ignore_errors=True)
        victim.unlink(missing_ok=True)
        self.client.undrain()
        self.meanwhile("reconfigure", "kill_daemon", "submit")

    def check(self):
        jobs = [job for job in self.client.iter_jobs() if not job.schedule]
        expected = {id: known[:2] for id, known in self.live.items()} | dict.fromkeys(self.held, (None, "queued"))
        assert {job.id: (job.pid, job.state) for job in jobs if not job.service} == expected
        assert self.slots()[0] == self.first_slot
        instances = [job for job in jobs if job.service]
        assert [(self.node.dir / f"{job.id}.version").read_text() for job in instances] == [f"{self.version}\n"] * 2
        assert all(alive(job.pid) for job in jobs if job.pid) and self.client.status().generation == self.generation

    def sample(self):
        status, row = self.client.status(), {"handoffs": self.handoffs}
        for name, pid in (("daemon", status.pid), ("keeper", status.keeper_pid), ("front", status.front_pid)):
            words = Path(f"/proc/{pid}/status").read_text().split()
            row[f"{name} fds"] = len(os.listdir(f"/proc/{pid}/fd")) - (2 * len(self.live) if name == "keeper" else 0)
            row[f"{name} MiB"] = round(int(words[words.index("VmRSS:") + 1]) / 1024, 1)
        state = self.disk.path if self.disk else self.node.dir / "state"
        row["store MiB"] = round(sum(path.stat().st_size for path in state.glob("instar.db*")) / 2**20, 1)
        self.samples.append(row)
        print(row, flush=True)

    def run(self, handoffs):
        weights = {"reconfigure": 40, "submit": 14, "finish": 6, "cancel": 4, "suspend": 6, "resume": 6, "restart": 4}
        weights |= {"reconfigure_badly": 4, "kill_daemon": 2, "kill_front": 0.3, "kill_keeper": 0.3}
        faults = ["be_greedy", "fill_disk", "freeze_disk", "lock_store", "sweep"] if self.disk else []
        weights |= dict.fromkeys(faults, 2) | {"retry": 4, "preempt": 4, "hold": 4, "unhold": 3}
        faults += ["retry", "preempt", "hold", "unhold"]
        while self.handoffs < handoffs or faults:  # A short run has each fault once, too.
            (action,) = self.chance.choices(list(weights), list(weights.values()))
            action = faults[0] if self.handoffs >= handoffs else action
            faults = [each for each in faults if each != action]
            if action == "kill_keeper" and self.handoffs > handoffs / 4:
                continue  # One keeper lives through the rest, or a leak in it would not show.
            before = dict(self.live), list(self.held)
            getattr(self, action)()
            self.done[action] += action not in MAY_DO_NOTHING or (self.live, self.held) != before
            self.check()
            if action == "reconfigure" and self.handoffs > len(self.samples) * (handoffs // 4) - 1:
                self.sample()
        assert self.node.metric("instar_handoffs_total", result="success") == self.handoffs
        assert self.node.metric("instar_handoffs_total", result="rolled_back") == self.rollbacks
        assert self.node.metric("instar_jobs_finished_total", state="succeeded") == self.finished["succeeded"]
        self.check_ticks()
        first, last = self.samples[0], self.samples[-1]
        assert all(last[key] <= first[key] + 8 for key in first if key not in ("handoffs", "store MiB"))


def soak(node, handoffs, seed):
    with contextlib.ExitStack() as stack:
        megabytes = 128 + handoffs // 16  # Events pile up, and a swept store needs room for a second copy.
        disk = stack.enter_context(Disk(node.dir / "state", megabytes)) if os.geteuid() == 0 else None
        run = Soak(node, seed, disk)
        stack.callback(node.cli, "shutdown", "--kill")
        run.run(handoffs)
    return run


def main(handoffs=2000, seed=1):
    node, began = Node(), time.monotonic()
    try:
        run = soak(node, int(handoffs), int(seed))
        print(f"seed {seed}: the model held for {time.monotonic() - began:.0f} s through {dict(run.done)}")
        (node.dir / "log").write_text(
            "".join(line for line in node.log().splitlines(True) if "]: crashed:" in line or "is bad" in line)
        )
    finally:
        node.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
