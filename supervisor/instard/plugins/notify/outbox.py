"""What each URL has yet to be told, and when to tell it.

Each step reads the file afresh, as another generation may have served in between. It names no URL.
"""

import collections
import hashlib
import logging
import math
import socket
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


class Box(Struct):
    """Of one audience at one URL, so that a dead one holds up no other."""

    audience: str
    url_digest: str
    waiting: Digest = msgspec.field(default_factory=Digest)
    sending: Digest = msgspec.field(default_factory=Digest)
    tried_at: float = 0.0
    sent: int = 0  # In a row, with no calm between.
    failures: int = 0

    def due_at(self) -> float:
        gathered = min(self.waiting.last_at + QUIET_SECONDS, self.waiting.notes[0].at + LONGEST_GATHERING)
        tries, longest = (self.failures, LONGEST_BACKOFF) if self.failures else (self.sent, LONGEST_PAUSE)
        return max(gathered, self.tried_at + min(2.0 ** min(tries, 20), longest))


class _State(Struct):
    cursor: int = 0
    event_at: float = 0.0
    boxes: dict[str, Box] = {}


class Outbox:
    def __init__(self, folder: Path, routes: Routes, senders: Senders, log: logging.Logger) -> None:
        self._path = folder / "outbox.json"
        self._routes = routes
        self._senders = senders
        self._log = log
        self._stored = b""

    def add(self, event: Event, notes: list[Note]) -> None:
        state = self._load()
        # After a crash some events come again. A new store starts its cursors afresh, but not the time.
        if event.cursor > state.cursor or event.at > state.event_at:
            state.cursor, state.event_at = event.cursor, event.at
            for note in notes:
                self._put(state, self._routes.audience(note.user), Digest.of(note))
            self._save(state)

    def advance(self, now: float) -> tuple[list[str], float]:
        """Returns the results of the tries that have ended, and how long there is nothing to do."""
        state = self._load()
        results = [self._settle(name, box, now) for name, box in state.boxes.items() if box.sending]
        self._tidy(state, now)
        self._save(state)
        next_at = self._send_what_is_due(state, now)
        is_busy = self._senders.reap() or any(box.sending for box in state.boxes.values())
        return list(filter(None, results)), min(next_at - now, _POLL_SECONDS if is_busy else math.inf)

    def _put(self, state: _State, audience: str, news: Digest) -> None:
        for address in self._routes.addresses(audience):
            name = hashlib.sha256(f"{audience} {address.digest}".encode()).hexdigest()[:32]
            state.boxes.setdefault(name, Box(audience, address.digest)).waiting += news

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
            box.waiting, box.failures = box.sending + box.waiting, box.failures + 1
        box.sending, box.tried_at = Digest(), now
        return "failed" if box.failures else "sent"

    def _tidy(self, state: _State, now: float) -> None:
        for name, box in list(state.boxes.items()):
            box.tried_at = min(box.tried_at, now)  # The clock may have been set back.
            if box.sending:
                continue
            if not box.failures and now > box.tried_at + _CALM_SECONDS:
                box.sent = 0
            heirs, is_gone = self._routes.audience(box.audience), not self._address(box)
            if box.waiting and is_gone and self._routes.addresses(heirs):  # As when a wrong URL has been mended.
                self._put(state, heirs, box.waiting)
            elif box.waiting and (box.failures or is_gone) and now > box.waiting.last_at + KEPT_SECONDS:
                self._log.error("giving up on telling %s of %s", self._whom(box), box.waiting.message("").title[2:])
            elif box.waiting or box.sent:
                continue
            del state.boxes[name]
            self._senders.forget(name)

    def _send_what_is_due(self, state: _State, now: float) -> float:
        """Returns when the next is due."""
        boxes = [(name, box, address) for name, box in state.boxes.items() if (address := self._address(box))]
        couriers = collections.Counter(address.place for _, box, address in boxes if box.sending)
        next_at = math.inf
        for name, box, address in sorted(boxes, key=lambda each: each[1].tried_at):
            if box.sending or not box.waiting or couriers[address.place] >= COURIERS_OF_A_URL:
                continue
            if now < box.due_at() <= now + LONGEST_BACKOFF:  # A later time is from before the clock was set back.
                next_at = min(next_at, box.due_at())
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
