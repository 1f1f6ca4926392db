"""What is worth telling, and how many such things become one message. It has no I/O."""

import re
import time
from collections.abc import Iterator

from msgspec import Struct

from instar._units import format_duration
from instar.messages import Event, Job
from instar.text import printable

LINES_OF_A_KIND = 10
_HEADLINE_CHARACTERS = 120
_DETAIL_CHARACTERS = 300
_KINDS = {  # The gravest first: one and several, and Apprise's type.
    "rollback": ("reconfigure rolled back", "reconfigures rolled back", "failure"),
    "deploy": ("deploy rolled back", "deploys rolled back", "failure"),
    "gave_up": ("instance gave up", "instances gave up", "failure"),
    "gone_bad": ("release went bad", "releases went bad", "failure"),
    "schedule": ("scheduled job failed", "scheduled jobs failed", "failure"),
    "failed": ("job did not succeed", "jobs did not succeed", "failure"),
    "taken_back": ("release taken back", "releases taken back", "warning"),
    "drained": ("drain", "drains", "warning"),
    "succeeded": ("job succeeded", "jobs succeeded", "success"),
}
_ENDS = {"cancelled": "was cancelled", "timeout": "ran out of time", "oom": "ran out of memory", "lost": "was lost"}
_OTHER = ("other event", "other events", "info")  # Left in the outbox by a later release.


class Note(Struct):
    kind: str
    at: float
    headline: str
    detail: str
    user: str | None = None  # Whom it is for, if not the admins.


class Message(Struct):
    title: str
    body: str
    type: str


class Digest(Struct):
    """Any number of notes, in a bounded size: all are counted, and the first and last few of each kind are kept."""

    notes: list[Note] = []
    counts: dict[str, int] = {}
    last_at: float = 0.0

    @classmethod
    def of(cls, note: Note) -> "Digest":
        return cls([note], {note.kind: 1}, note.at)

    def __bool__(self) -> bool:
        return bool(self.notes)

    def __add__(self, later: "Digest") -> "Digest":
        notes = list(self.notes)
        for note in later.notes:
            alike = [position for position, each in enumerate(notes) if each.kind == note.kind]
            if len(alike) >= LINES_OF_A_KIND:
                del notes[alike[LINES_OF_A_KIND // 2]]
            notes.append(note)
        counts = {kind: self.counts.get(kind, 0) + later.counts.get(kind, 0) for kind in self.counts | later.counts}
        return Digest(notes, counts, max(self.last_at, later.last_at))

    def message(self, node: str) -> Message:
        known = _KINDS | {kind: _OTHER for kind in self.counts if kind not in _KINDS}
        kinds = [kind for kind in known if kind in self.counts]
        lines: list[str] = []
        for kind in kinds:
            kept = [note for note in self.notes if note.kind == kind]
            lines += map(_line, kept)
            if rest := self.counts[kind] - len(kept):
                lines.append(f"and {rest} more {known[kind][rest > 1]}")
        summary = ", ".join(f"{self.counts[kind]} {known[kind][self.counts[kind] > 1]}" for kind in kinds)
        title = self.notes[0].headline if sum(self.counts.values()) == 1 else summary
        return Message(f"{node}: {title}", "\n".join(lines), known[kinds[0]][2])


def _line(note: Note) -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(note.at))
    return f"{when} {note.headline}: {note.detail}".removesuffix(": ")


def notes_of(event: Event) -> Iterator[Note]:
    def note(kind: str, headline: str, detail: str | None, user: str | None = None) -> Note:
        # Later lines quote logs and tracebacks, which should not leave the node.
        first = (detail or "").strip().partition("\n")[0].removesuffix(":").removesuffix("; the end of its output")
        return Note(kind, event.at, _inert(headline, _HEADLINE_CHARACTERS), _inert(first, _DETAIL_CHARACTERS), user)

    if (attempt := event.reconfigure) and attempt.verdict == "rolled_back":
        by = "" if attempt.user == "-" else f" by {attempt.user}"
        yield note("rollback", f"a reconfigure{by} rolled back", attempt.message)
    elif service := event.service:
        if service.what == "rolled_back":
            yield note("deploy", f"the deploy of {service.name} rolled back", service.message)
        elif service.what == "gave_up":
            yield note("gave_up", f"service {service.name} gave up", service.message)
        elif service.what == "warning" and service.release:
            yield note("gone_bad", f"release {service.release} of {service.name} went bad", service.message)
        elif service.what == "taken_back":
            yield note("taken_back", f"release {service.release} of {service.name} was taken back", service.message)
    elif event.node and event.node.what == "drained":
        who, _, why = event.node.message.partition(": ")
        yield note("drained", who, why)
    elif (job := event.job) and job.finished_at is not None and job.array_index is None:
        kind = "succeeded" if job.state == "succeeded" else "failed"
        if job.schedule and kind == "failed":
            yield note("schedule", f"schedule {job.schedule} failed", f"job {job.id} {job.state}: {_ending(job)}")
        if job.notify:
            what = f"{job.user}'s {'array' if job.array else 'job'} {job.id}"
            yield note(kind, f"{what} ({_cut(job.name, 40)}) {_ENDS.get(job.state, job.state)}", _ending(job), job.user)


def _ending(job: Job) -> str:
    ran = f"ran for {format_duration(job.elapsed_seconds)}" if job.elapsed_seconds else None
    return "; ".join(filter(None, (job.reason, ran, f"run {job.run}" if job.run > 1 else None)))


def _cut(text: str, size: int) -> str:
    return text if len(text) <= size else text[: size - 3] + "..."


def _inert(text: str, size: int) -> str:
    """One line. An invisible joiner keeps a chat from reading `@everyone`, `<!channel>` or `[a](b)` in it."""
    return re.sub(r"@|<(?=[!#]|\w+:)|\](?=\()", "\\g<0>\u2060", _cut(printable(text), size))
