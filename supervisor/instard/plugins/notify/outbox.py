"""What each URL has yet to be told, and when to tell it.

Each step reads the file afresh, as another generation may have served in between. It names no URL.
"""

import collections
import hashlib
import logging
import math
import socket
from collections.abc import Container
from pathlib import Path

import msgspec
from msgspec import Struct

from instar.messages import Event
from instard.plugins.notify.news import Digest, Note
from instard.plugins.notify.routes import ADMINS, Address, Routes
from instard.plugins.notify.senders import OK, Senders

QUIET_SECONDS = 2.0
LONGEST_GATHERING = 30.0
LONGEST_PAUSE = 60.0
LONGEST_BACKOFF = 300.0
KEPT_SECONDS = 3 * 86400.0
COURIERS_OF_A_URL = 4  # A URL with {user} has a box for each user.
_CALM_SECONDS = 300.0
_POLL_SECONDS = 0.25
_PROBLEMS_SHOWN = 10


class Box(Struct):
    """Of one audience at one URL, so that a dead one holds up no other."""

    audience: str
    url_digest: str
    waiting: Digest = msgspec.field(default_factory=Digest)
    sending: Digest = msgspec.field(default_factory=Digest)
    shared_with: list[str] = []  # The digests of the URLs that were given all of this news too.
    tried_at: float = 0.0
    sent: int = 0  # In a row, with no calm between.
    failures: int = 0
    problem: str = ""  # Of the last try that failed.

    @property
    def has_news(self) -> bool:
        return bool(self.waiting or self.sending)

    def due_at(self, now: float) -> float:
        gathered = min(self.waiting.last_at + QUIET_SECONDS, self.waiting.notes[0].at + LONGEST_GATHERING)
        if gathered > now + LONGEST_GATHERING:  # The clock was set back.
            gathered = now
        tries, longest = (self.failures, LONGEST_BACKOFF) if self.failures else (self.sent, LONGEST_PAUSE)
        return max(gathered, self.tried_at + min(2.0 ** min(tries, 20), longest))


class _State(Struct):
    cursor: int = 0
    event_at: float = 0.0
    applied: str = ""  # The digest of the routes that the last verdict left in force.
    boxes: dict[str, Box] = {}


class Outbox:
    def __init__(self, folder: Path, routes: Routes, senders: Senders, log: logging.Logger) -> None:
        self._path = folder / "outbox.json"
        self._routes = routes
        self._senders = senders
        self._log = log
        self._stored = b""
        self.problems: list[str] = []

    def add(self, event: Event, notes: list[Note]) -> None:
        state = self._load()
        # After a crash some events come again. A new store starts its cursors afresh, but not the time.
        if event.cursor > state.cursor or event.at > state.event_at:
            state.cursor, state.event_at = event.cursor, event.at
            if event.reconfigure:
                state.applied = self._routes.digest
            for note in notes:
                self._put(state, self._routes.audience(note.user), Digest.of(note))
            self._save(state)

    def advance(self, now: float) -> tuple[list[str], float]:
        """Returns the results of the tries that have ended, and how long there is nothing to do."""
        state = self._load()
        results = [self._settle(name, box, now) for name, box in state.boxes.items() if box.sending]
        if state.applied == self._routes.digest:
            self._hand_on(state)
        spent = [name for name, box in state.boxes.items() if self._tidy(box, now)]
        state.boxes = {name: box for name, box in state.boxes.items() if name not in spent}
        self._save(state)
        for name in spent:
            self._senders.forget(name)
        failing = [box for box in state.boxes.values() if box.failures][:_PROBLEMS_SHOWN]
        self.problems = [f"cannot tell {self._whom(box)}: {box.problem}" for box in failing]
        next_at = self._send_what_is_due(state, now)
        is_busy = self._senders.reap() or any(box.sending for box in state.boxes.values())
        return list(filter(None, results)), min(next_at - now, _POLL_SECONDS if is_busy else math.inf)

    def _put(self, state: _State, audience: str, news: Digest, *, but: Container[str] = ()) -> None:
        digests = [address.digest for address in self._routes.addresses(audience)]
        for digest in digests:
            if digest not in but:
                name = hashlib.sha256(f"{audience} {digest}".encode()).hexdigest()[:32]
                box = state.boxes.setdefault(name, Box(audience, digest))
                box.shared_with = [each for each in digests if each in box.shared_with or not box.has_news]
                box.waiting += news

    def _address(self, box: Box) -> Address | None:
        return next((each for each in self._routes.addresses(box.audience) if each.digest == box.url_digest), None)

    def _whom(self, box: Box) -> str:
        place = address.place if (address := self._address(box)) else "a URL that has left the config"
        return f"{'the admins' if box.audience == ADMINS else box.audience} at {place}"

    def _settle(self, name: str, box: Box, now: float) -> str | None:
        if (outcome := self._senders.outcome(name)) is None:
            return None
        if outcome == OK:
            self._log.info("told %s", self._whom(box))
            box.sent, box.failures = box.sent + 1, 0
        else:
            self._log.warning("cannot tell %s: %s; trying again later", self._whom(box), outcome)
            box.waiting, box.failures, box.problem = box.sending + box.waiting, box.failures + 1, outcome
        box.sending, box.tried_at = Digest(), now
        if outcome != OK:
            self._expire(box, now)
        return "sent" if outcome == OK else "failed"

    def _expire(self, box: Box, now: float) -> None:
        if now > box.waiting.last_at + KEPT_SECONDS:
            self._log.error("giving up on telling %s of %s", self._whom(box), box.waiting.message("").title[2:])
            box.waiting = Digest()

    def _hand_on(self, state: _State) -> None:
        """Gives what waits for URLs that have left the config to the new ones, as when a wrong URL has been mended."""
        left = [box for box in state.boxes.values() if box.has_news and not self._address(box)]
        if any(box.sending for box in left):
            return
        moved: set[tuple[str, str]] = set()
        # Of two URLs that were given the same news, the longer backlog holds the shorter.
        for box in sorted(left, key=lambda box: -sum(box.waiting.counts.values())):
            if self._routes.addresses(box.audience):
                if not any((box.audience, digest) in moved for digest in box.shared_with):
                    self._put(state, box.audience, box.waiting, but=box.shared_with)
                moved.add((box.audience, box.url_digest))
                box.waiting = Digest()

    def _tidy(self, box: Box, now: float) -> bool:
        """Returns whether the box is needed no more."""
        box.tried_at = min(box.tried_at, now)  # The clock may have been set back.
        if box.sending:
            return False
        if not box.failures and now > box.tried_at + _CALM_SECONDS:
            box.sent = 0
        if self._address(box):
            return not (box.waiting or box.sent)
        if box.waiting:
            self._expire(box, now)
        return not box.waiting

    def _send_what_is_due(self, state: _State, now: float) -> float:
        """Returns when the next is due."""
        boxes = [(name, box, address) for name, box in state.boxes.items() if (address := self._address(box))]
        couriers = collections.Counter(address.place for _, box, address in boxes if box.sending)
        next_at = math.inf
        for name, box, address in sorted(boxes, key=lambda each: each[1].tried_at):
            if box.sending or not box.waiting or couriers[address.place] >= COURIERS_OF_A_URL:
                continue
            if now < box.due_at(now):
                next_at = min(next_at, box.due_at(now))
                continue
            box.sending, box.waiting = box.waiting, Digest()
            self._senders.forget(name)  # Or a crash here would leave the last message's receipt to vouch for this.
            self._save(state)
            self._senders.start(name, address, box.sending.message(socket.gethostname()))
            couriers[address.place] += 1
        return next_at

    def _load(self) -> _State:
        try:
            self._stored = self._path.read_bytes()
            return msgspec.json.decode(self._stored, type=_State)
        except FileNotFoundError:
            self._stored = b""
        except (msgspec.DecodeError, UnicodeDecodeError):
            self._log.error("%s is damaged, so the messages that waited in it are lost", self._path)
        return _State()

    def _save(self, state: _State) -> None:
        if (body := msgspec.json.encode(state)) != self._stored:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft = self._path.with_suffix(".draft")
            draft.write_bytes(body)
            draft.replace(self._path)
            self._stored = body
