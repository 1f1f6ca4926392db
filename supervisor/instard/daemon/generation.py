"""What this generation would change, and the commit that applies it."""

from instar.messages import Attempt, Change
from instard.config.changes import Settings, compare
from instard.daemon.cgroup_setup import CgroupSetup
from instard.daemon.load import Loaded, cgroup_setting
from instard.errors import LoadError
from instard.jobs import repair, salvage
from instard.schedules.loop import Schedules
from instard.services.deploys import Deploys
from instard.services.plan import make_plan
from instard.store import Store


class Generation:
    def __init__(
        self, loaded: Loaded, store: Store, cgroups: CgroupSetup, deploys: Deploys, schedules: Schedules
    ) -> None:
        self.schedules = schedules
        self.config = loaded.config
        self._loaded = loaded
        self._store = store
        self._cgroups = cgroups
        self._deploys = deploys
        self.plan = make_plan(loaded.config.services, store)

    def refuse_new_absent_devices(self) -> None:
        """One that the applied config names too is late. A new one is more likely mistyped."""
        applied = self._store.facts.get("device_paths", list[str], [])
        for path, error in self._loaded.absent.items():
            if path not in applied:
                raise error

    def _settings(self) -> Settings:
        return self._loaded.settings | cgroup_setting(*self._cgroups.probe())

    def changes(self) -> list[Change]:
        history = self._store.history
        if not history.generation():
            return []
        return [*compare(history.settings(), self._settings()), *self.plan.changes()]

    def _apply(self, attempt: Attempt) -> None:
        applied = self._store.history.settings() if self.schedules.planned else {}
        were_configured = {name for name in self.schedules.planned if f"schedules.{name}.cron" in applied}
        self.schedules.apply(was_down=attempt.trigger == "start", were_configured=were_configured)
        self._store.history.apply(attempt, self.changes(), self._settings(), self._loaded.sources)
        self._store.facts.put("device_paths", self._loaded.device_paths)

    def commit_reconfigure(self, attempt_id: int, pause: float | None, duration: float) -> Attempt:
        """The verdict on the config and the one on the services are one transaction."""
        with self._store.transaction():
            attempt = self._store.history.get(attempt_id)
            assert attempt
            attempt.pause_seconds, attempt.duration_seconds = pause, duration
            self._deploys.commit()
            self._apply(attempt)
        return attempt

    def look_again(self, loaded_generation: int | None) -> None:
        """For a start, once it has the lock. An earlier daemon may have written until just now."""
        if loaded_generation not in (None, self._store.history.generation()):
            raise LoadError("config", "a newer generation was applied while this one loaded")
        self.plan = make_plan(self.config.services, self._store)
        self._store.jobs.check()
        self._cgroups.require_backends()

    def commit_start(self, trigger: str, *, is_fresh: bool) -> None:
        history = self._store.history
        with self._store.transaction():
            is_fresh |= repair.after_rescue(self._store)
            for attempt in history.pending():
                history.roll_back(attempt, "unknown", "crash", "the daemon died before the verdict")
            self._apply(history.begin("-", trigger))
            if is_fresh:
                salvage.skip_logged(self._store)
                self._deploys.adopt(self.plan)
