"""The Textual app: keys in, lines out.

One handler takes every key, in place of a focus that moves between widgets. That move is asynchronous, so the letters
of a filter which is typed fast, or arrives in one packet, could be taken for commands.
"""

import asyncio
import functools
import os
import signal
import time
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from textual import events
from textual.app import App, ComposeResult
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from instar import messages as m
from instar._typed import parse
from instar.aio import AsyncClient
from instar.errors import ConnectionLost, InstarError
from instartop import _actions as actions
from instartop._feed import Feed
from instartop._log import Log
from instartop._mirror import Entry, Mirror
from instartop._rows import ORDERS
from instartop._text import Line
from instartop._view import Message, View

_FRAME_SECONDS = 0.1
_LAST_ANSWER_SECONDS = 3.0
_FAR = 10**9
_LONGEST_FILTER = 200


class Ending(Struct, frozen=True):
    has_failed: bool
    signum: int | None
    refused: list[str]  # Of actions, too late for the screen.
    unknown: list[str]


class _Canvas(Widget):
    """Repaints only the lines that have changed."""

    ALLOW_SELECT = False

    def __init__(self, on_new_size: Callable[[], None]) -> None:
        super().__init__()
        self._on_new_size = on_new_size
        self._shown: list[Line] = []

    def show(self, lines: list[Line]) -> None:
        before, self._shown = self._shown, lines
        changed = [y for y, line in enumerate(lines) if before[y : y + 1] != [line]]
        if changed:
            self.refresh(*(Region(0, y, self.size.width, 1) for y in changed))

    def render_line(self, y: int) -> Strip:
        return Strip(self._shown[y] if y < len(self._shown) else []).adjust_cell_length(self.size.width)

    def on_resize(self) -> None:
        self._on_new_size()


class Top(App[int]):
    """`run` returns the number of the signal that ended it, if one did."""

    ENABLE_COMMAND_PALETTE = False
    CSS = "Screen, _Canvas { background: ansi_default; color: ansi_default; height: 100%; overflow: hidden hidden; }"

    def __init__(self, connect: Callable[..., AsyncClient], status: m.Status, place: str) -> None:
        super().__init__(ansi_color=True)  # The terminal's own palette suits a light background too.
        mirror = Mirror(status)
        self._connect = connect
        self._connect_once = functools.partial(connect, reconnect_seconds=0)
        self._feed = Feed(self._connect_once, mirror, self._draw_soon)
        self._view = View(mirror, place)
        self._canvas = _Canvas(self._draw)
        self._is_draw_due = False
        self._drawn_at = 0.0
        self._followed: tuple[str, float | None] | None = None
        self._is_quitting = False
        self._unanswered: list[actions.Action] = []
        self._refused: list[str] = []
        self._unknown: list[str] = []

    def run_to_end(self) -> Ending:
        signum = self.run(mouse=False)  # The mouse stays the terminal's, to select and copy with.
        unanswered = [action.describe_doubt("top ended before the answer came") for action in self._unanswered]
        return Ending(bool(self.return_code), signum, self._refused, self._unknown + unanswered)

    def compose(self) -> ComposeResult:
        yield self._canvas

    def on_mount(self) -> None:
        for signum in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
            if signal.getsignal(signum) != signal.SIG_IGN:  # So that the terminal is put back as it was.
                asyncio.get_running_loop().add_signal_handler(signum, self.exit, signum)
        self.run_worker(self._feed.run())
        self.set_interval(1, self._tick)

    def on_resize(self) -> None:
        self._canvas.refresh()  # A terminal that has shrunk and grown back has lost text, yet has the same size.

    def _tick(self) -> None:
        """The feed causes a frame each second, except while the daemon is away."""
        if time.monotonic() - self._drawn_at > 1:
            self._draw()

    def _draw_soon(self) -> None:
        if not self._is_draw_due:
            self._is_draw_due = True
            asyncio.get_running_loop().call_later(_FRAME_SECONDS, self.call_later, self._draw)

    def _draw(self) -> None:
        self._is_draw_due, self._drawn_at = False, time.monotonic()
        now, (width, height) = self._drawn_at, self._canvas.size
        self._view.fill(now)
        self._follow_selection()
        outage = self._feed.outage(now)
        if not outage and self._view.message and self._view.message.ends_with_outage:
            self._view.message = None
        if width and height:
            self._canvas.show(self._view.draw(width, height, now, outage))

    def _follow_selection(self) -> None:
        view = self._view
        selected = view.table.selected
        is_array = isinstance(selected, Entry) and selected.job.array
        wanted = view.table.key if view.shows_log and not is_array else None
        followed = (wanted, selected.job.submitted_at if isinstance(selected, Entry) else None) if wanted else None
        if followed != self._followed:  # In a new store, the same id is another job.
            self._followed = followed
            self.workers.cancel_group(self, "log")
            view.log = Log(wanted, self._draw_soon) if wanted else None
            if view.log:
                # Not a coroutine, which would warn if it were cancelled before it began.
                follow: Callable[[], Any] = functools.partial(view.log.follow, self._connect_once(), self._feed)
                self.run_worker(follow, group="log")

    def on_paste(self, event: events.Paste) -> None:
        if self._view.is_typing:
            self._set_filter(self._view.filter + " ".join(event.text.split()))
            self._draw()

    def on_key(self, event: events.Key) -> None:
        event.prevent_default()
        view, key = self._view, event.character if event.is_printable and event.character else event.key
        view.message = None
        if key == "ctrl+c" or self._is_quitting:
            self._quit()
        elif key == "ctrl+z":
            self.action_suspend_process()
        elif view.question:
            self._answer(view.question, key)
        elif view.is_typing:
            self._type(key)
        elif view.shows_help:
            view.shows_help = False
        else:
            self._command(key)
        self._draw()

    def _set_filter(self, words: str) -> None:
        self._view.filter = words[:_LONGEST_FILTER]
        self._view.is_on_services = False

    def _type(self, key: str) -> None:
        view = self._view
        view.is_typing = key not in ("enter", "escape")
        if key in ("escape", "ctrl+u"):
            view.filter = ""
        elif key == "backspace":
            self._set_filter(view.filter[:-1])
        elif len(key) == 1:
            self._set_filter(view.filter + key)

    def _command(self, key: str) -> None:
        view = self._view
        pane = view.log if view.is_on_log and view.log else view.table
        steps = {"up": -1, "k": -1, "down": 1, "j": 1, "pageup": -pane.page, "pagedown": pane.page}
        steps |= {"home": -_FAR, "g": -_FAR, "end": _FAR, "G": _FAR}
        match key:
            case _ if key in steps:
                pane.move(steps[key])
            case "tab" | "shift+tab":
                view.focus_next(1 if key == "tab" else -1)
            case "/":
                view.filter, view.is_typing = "", True
            case "escape":
                view.filter = ""
            case "o" | "O":
                orders = list(ORDERS)
                view.order = orders[(orders.index(view.order) + (1 if key == "o" else -1)) % len(orders)]
                view.is_inverted = False
                view.jobs.rewind()
            case "i":
                view.is_inverted = not view.is_inverted
                view.jobs.rewind()
            case "l" | "enter":
                view.shows_log, view.is_on_log = not view.shows_log, False
            case "c" | "s" | "r":
                self._ask(key)
            case "?" | "h" | "f1":
                view.shows_help = True
            case "q":
                self._quit()

    async def action_quit(self) -> None:
        """Textual's own key, Ctrl-Q."""
        self._quit()

    def _quit(self) -> None:
        """An action that was just confirmed may not even have been sent, so it gets a moment. Any key ends that."""
        if self._is_quitting or not self._unanswered:
            self.exit()
            return
        self._is_quitting = True
        self._view.question, self._view.message = None, Message("Waiting for the daemon's answer…")
        self.set_timer(_LAST_ANSWER_SECONDS, self.exit)

    def _ask(self, key: str) -> None:
        selected = self._view.table.selected
        if isinstance(selected, Entry) and selected.is_finished:
            id = selected.job.id
            self._view.message = Message(f"Job {id} has ended; `instar rerun {id}` submits it again.", is_bad=True)
        elif (action := self._view.action(key)) and not self._refuse_if_away(action):
            self._view.question = action

    def _refuse_if_away(self, action: actions.Action) -> bool:
        """It would otherwise happen at some later time."""
        if not self._feed.outage(time.monotonic()):
            return False
        said = f"Cannot {action.verb} {action.target}: the daemon is away."
        self._view.message = Message(said, is_bad=True, ends_with_outage=True)
        return True

    def _answer(self, action: actions.Action, key: str) -> None:
        view = self._view
        view.question = None
        if key not in ("y", "Y") or self._refuse_if_away(action):
            return
        view.message = Message(f"Asked to {action.verb} {action.target}…")
        self._unanswered.append(action)
        perform: Callable[[], Any] = functools.partial(self._perform, action)
        self.run_worker(perform)

    async def _perform(self, action: actions.Action) -> None:
        try:
            async with self._connect() as client:
                await action.perform(client)
        except InstarError as error:
            self._view.message = Message(action.describe_failure(error), is_bad=True)
            if self._is_quitting:
                (self._unknown if isinstance(error, ConnectionLost) else self._refused).append(self._view.message.text)
        else:
            self._view.message = Message(f"{action.outcome.capitalize()} {action.target}.")
        self._unanswered.remove(action)
        if self._is_quitting and not self._unanswered:
            self.exit()
        self._feed.refresh()
        self._draw()


def run(socket: str | None, folder: str | None, host: str | None, status: dict[str, Any]) -> Ending:
    """`status` is a reply of Status."""
    for name in ("COLUMNS", "LINES"):  # Textual would keep to these when the terminal is resized.
        os.environ.pop(name, None)
    connect = functools.partial(AsyncClient, socket, dir=folder, host=host)
    return Top(connect, parse(status, m.Status), host or "this node").run_to_end()
