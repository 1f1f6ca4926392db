"""The whole screen as lines: what the user has chosen to see, laid out for a size. It has no I/O."""

import functools
import time

from msgspec import Struct, field

from instar import messages as m
from instartop import _rows as rows
from instartop import _text as text
from instartop._actions import Action, for_job, for_service
from instartop._feed import MOST_QUEUED
from instartop._log import Log
from instartop._mirror import Entry, Mirror
from instartop._summary import summary
from instartop._table import Table
from instartop._text import BAD, BOLD, CALM, FAINT, REVERSE, WARY, Line, span

_MESSAGE_SECONDS = 30.0
_LEAST_JOB_ROWS = 3
_KEYS = {"/": "filter", "o": "order", "l": "log", "c": "cancel", "s": "suspend", "r": "requeue"}
_KEYS |= {"?": "help", "q": "quit"}
_HELP = (
    ("Up Down j k", "select a row; also PgUp, PgDn, Home and End"),
    ("Tab", "go to the services, the jobs or the log"),
    ("/", "show only rows that have all the words; Esc shows all"),
    ("o O", "sort the jobs by the next column, or the one before"),
    ("i", "invert the order"),
    ("l Enter", "follow the log of the selected row, or hide it"),
    ("c", "cancel a job; stop a service, or abort its deploy"),
    ("s", "suspend, or resume"),
    ("r", "requeue a job; restart or start a service"),
    ("q Ctrl-C", "quit"),
    ("", ""),
    ("0.4/2", "0.4 used, 2 booked; - or ? where no use is measured"),
    ("█ ▒ ·", "used; booked but idle; neither"),
)


class Message(Struct, frozen=True):
    text: str
    is_bad: bool = False
    ends_with_outage: bool = False
    at: float = field(default_factory=time.monotonic)


class View:
    def __init__(self, mirror: Mirror, place: str) -> None:
        self._mirror = mirror
        self._place = place
        self.jobs = Table[Entry](rows.JOB_COLUMNS)
        self.services = Table[m.Service](rows.SERVICE_COLUMNS)
        self.is_on_services = False
        self.is_on_log = False
        self.log: Log | None = None
        self.shows_log = False
        self.shows_help = False
        self.filter = ""
        self.is_typing = False
        self.order = next(iter(rows.ORDERS))
        self.is_inverted = False
        self.question: Action | None = None
        self.message: Message | None = None

    @property
    def table(self) -> Table[Entry] | Table[m.Service]:
        return self.services if self.is_on_services else self.jobs

    def action(self, key: str) -> Action | None:
        """What that key would do to the selected row."""
        selected = self.table.selected
        if isinstance(selected, Entry):
            return for_job(key, selected.job)
        return for_service(key, selected) if selected else None

    def fill(self, now: float) -> None:
        self._mirror.expire(now, keep=self.jobs.key if self.shows_log else None)
        self.jobs.fill(rows.jobs(self._mirror, self.filter, self.order, is_inverted=self.is_inverted))
        self.services.fill(rows.services(self._mirror, self.filter))
        if not self.services.items:
            self.is_on_services = False
        elif self.filter and not self.jobs.items:
            self.is_on_services = True

    def focus_next(self, step: int) -> None:
        """From a table to its log, if that is shown, and from there to the other table."""
        if self.shows_log and not self.is_on_log:
            self.is_on_log = True
            return
        if step > 0 or not self.is_on_log:
            self.is_on_services = bool(self.services.items) and not self.is_on_services
        self.is_on_log = False

    def draw(self, width: int, height: int, now: float, outage: tuple[float, str] | None) -> list[Line]:
        top = summary(self._mirror, self._place, width, gpu_lines=max(height // (12 if self.shows_log else 6), 1))
        if outage:
            away = f" The daemon is away for {text.age(now - outage[0])}, so this is old: {outage[1]}"
            top[0] = text.fit([span(away, BAD + REVERSE + BOLD)], width, BAD + REVERSE)
        bottom = [*self._about(width, now), self._prompt(width)]
        if height >= 30:
            bottom.insert(0, [span("─" * width, FAINT)])
        room = max(height - len(top) - len(bottom), 0)
        body = _help(width) if self.shows_help else self._panes(width, room, now)
        lines = [*top, *_padded(body, room)][: max(height - len(bottom), 0)] + bottom
        return [text.fit(line, width) for line in lines[-height:]]

    def _panes(self, width: int, room: int, now: float) -> list[Line]:
        log_room = room * 2 // 5 if self.shows_log else 0
        room -= log_room
        services: list[Line] = []
        if room < 9 and self.is_on_services:  # There is room for one table only.
            services = _padded(self._services(width, room - 2), room)
        elif room >= 9 and self.services.items:
            spare = room - 4 - max(len(self.jobs.items), _LEAST_JOB_ROWS)  # Each table has a rule and a heading.
            services = self._services(width, min(len(self.services.items), max(room // 3 - 1, 2, spare)))
        room -= len(services)
        jobs = _padded(self._jobs(width, room - 2, now), room) if room else []
        return [*services, *jobs, *self._log(width, log_room)]

    def _services(self, width: int, height: int) -> list[Line]:
        table, is_chosen = self.services, self.is_on_services
        row_of = functools.partial(rows.service_row, mirror=self._mirror)
        lines = table.draw(row_of, width, height, is_focused=is_chosen, from_start=not is_chosen)
        troubled = sum(map(rows.is_in_trouble, self._mirror.services))
        title = f"Services: {troubled} of {len(self._mirror.services)} in trouble" if troubled else "Services"
        return [text.rule(title, width, is_focused=is_chosen and not self.is_on_log, note=table.extent()), *lines]

    def _jobs(self, width: int, height: int, now: float) -> list[Line]:
        table, is_chosen = self.jobs, not self.is_on_services
        lines = table.draw(lambda entry: rows.job_row(entry, now), width, height, is_focused=is_chosen)
        if not table.items and self._mirror.listed_cursor >= 0:
            lines.append([span(" No job matches." if self.filter else " No job runs or waits.", FAINT)])
        order = f"by {self.order.lower()}" + (", inverted" if self.is_inverted else "")
        note = "; ".join(filter(None, (order, table.extent())))
        return [text.rule(self._jobs_title(), width, is_focused=is_chosen and not self.is_on_log, note=note), *lines]

    def _jobs_title(self) -> str:
        if self.filter:
            return f"Jobs with {self.filter}"
        mirror = self._mirror
        jobs = [entry.job for entry in mirror.entries.values() if entry.holds_resources and not entry.job.service]
        suspended = sum(job.state == "suspended" for job in jobs)
        counts = [f"{len(jobs) - suspended} running", f"{mirror.status.jobs.get('queued', 0)} waiting"]
        if mirror.is_queue_cut:
            counts[-1] += f" ({MOST_QUEUED} listed)"
        if suspended:
            counts.append(f"{suspended} suspended")
        return "Jobs: " + ", ".join(counts)

    def _log(self, width: int, room: int) -> list[Line]:
        if not room:
            return []
        log, selected = self.log, self.table.selected
        if log is None:
            hint = "(an array has no log; select one of its tasks, which are listed once they start)"
            return [text.rule("Log", width, is_focused=self.is_on_log), [span(hint if selected else "", FAINT)]]
        lines = [[span(row)] for row in log.draw(width, room - 1)]
        if not lines and isinstance(selected, Entry) and selected.job.output:
            lines = [[span(f"(its output goes to {selected.job.output})", FAINT)]]
        note = f"{log.back} more below" if log.back else ""
        return [text.rule(f"Log of {log.id}", width, is_focused=self.is_on_log, note=note), *lines]

    def _about(self, width: int, now: float) -> list[Line]:
        """Two lines for the last verdict, or else for all about the selected row."""
        selected, style, more = self.table.selected, FAINT, None
        if self.message and now - self.message.at < _MESSAGE_SECONDS:
            said, style = self.message.text, BAD + BOLD if self.message.is_bad else BOLD
        elif isinstance(selected, Entry):
            said = rows.about_job(selected.job)
        else:
            said = f"{selected.name}: {rows.service_detail(selected, self._mirror)}" if selected else ""
            if selected and rows.rollback_of(selected, self._mirror):
                more = f"instar releases {selected.name}"
        first, second = text.in_two(said, width)
        return [[span(first, style)], [span(text.with_pointer(second, more, width) if more else second, style)]]

    def _prompt(self, width: int) -> Line:
        if self.question:
            choice = " y/n "
            asked = f" {text.cut(self.question.question, width - len(choice) - 1)}{choice}"
            return [span(asked, WARY + REVERSE + BOLD)]
        if self.is_typing:
            return [span("Filter: ", BOLD), span(self.filter[-max(width - 10, 1) :]), span(" ", REVERSE)]
        hints = _KEYS | {key: action.verb.split()[0] for key in "csr" if (action := self.action(key))}
        return [piece for key, word in hints.items() for piece in (span(key, CALM + BOLD), span(f" {word}  "))]


def _padded(lines: list[Line], height: int) -> list[Line]:
    return lines[:height] + [[] for _ in range(height - len(lines))]


def _help(width: int) -> list[Line]:
    lines = [[span(f" {keys:<13}", BOLD), span(meaning)] for keys, meaning in _HELP]
    return [text.rule("Keys", width, is_focused=True, note="any key goes back"), *lines]
