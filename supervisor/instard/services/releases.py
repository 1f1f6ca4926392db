"""Records each deploy among the releases of its services, and as their events."""

import time

from instar.messages import ServiceEvent
from instard.model import releases
from instard.model.releases import Cause, Release
from instard.model.service import Deploy, Service, Target
from instard.store import Store


class Releases:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._table = store.releases

    def history(self, service: Service) -> list[Release]:
        """Oldest first, with what the first release has done, which keeps no history."""
        history, live = self._table.of(service.name), service.live
        for release in history:
            if release.verdict == "pending" and release.number != service.deploy:
                _decide(release, self._store.services.deploy(release.number))
        if live and not any(each.target and each.target.release == live.release for each in history):
            history = [each for each in history if each.number != live.release]
            history.append(Release(live.release, None, "-", "unknown", live.cwd, verdict="applied", target=live))
        return sorted(history, key=lambda release: release.number)

    def begin(self, service: Service, number: int, cause: Cause, next: Target | None) -> None:
        """`service` is as it was before the deploy."""
        if next:
            self._add(service, releases.begun(number, time.time(), cause, service.live, next))
        by = "" if cause.user == "-" else f" by {cause.user}"
        because = f": {cause.why}" if cause.why else ""
        self._tell(service.name, "deploying", f"{cause.action}{by}{because}", number)

    def adopt(self, service: Service, number: int, target: Target) -> None:
        """At a fresh start, which applies the config with no verdict."""
        release = releases.begun(number, time.time(), Cause("boot"), service.live, target)
        release.verdict = "applied"
        self._add(service, release)

    def _add(self, service: Service, release: Release) -> None:
        for earlier in self.history(service):
            if earlier.at is None:
                self._table.save(service.name, earlier)
        self._table.save(service.name, release)
        self._table.prune(service.name)

    def decide(self, before: Service, deploy: Deploy) -> None:
        """`before` is the service as it was until the verdict."""
        history = self._table.of(before.name)
        outcome = before.trial.outcome if before.trial and deploy.verdict == "applied" else None
        self._tell(before.name, deploy.verdict or "", deploy.message or outcome, deploy.id)
        ours = next((release for release in history if release.number == deploy.id), None)
        if ours is None:
            return
        cause = ours.message
        _decide(ours, deploy)
        ours.message = ours.message or outcome
        self._table.save(before.name, ours)
        left, new = before.live, before.next
        if deploy.verdict != "applied" or not (left and new):
            return
        for release in history:
            if new.is_proven and releases.is_left(release, left, new):
                release.verdict, release.message = "taken_back", cause or f"by {ours.user}"
            elif left.relapse and new.release != left.release and releases.is_left(release, left, new):
                release.verdict, release.message = "taken_back", left.relapse  # It went bad during this deploy.
            else:
                continue
            self._table.save(before.name, release)
            self._tell(before.name, "taken_back", release.message, release.number)

    def _tell(self, name: str, what: str, message: str | None, number: int) -> None:
        self._store.events.append(ServiceEvent(name, what, message, number))


def _decide(release: Release, deploy: Deploy | None) -> None:
    release.verdict = deploy.verdict if deploy and deploy.verdict else "rolled_back"
    if release.verdict != "applied":
        release.target, release.message = None, deploy.message if deploy else None
