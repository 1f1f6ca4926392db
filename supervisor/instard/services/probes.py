"""One HTTP, TCP or command probe. Each returns None, or what is wrong; lines after the first are for admins."""

import errno
import functools
import time

import h11
import trio

from instar._places import ShortAddress
from instar._units import format_duration
from instard import linux
from instard.backend import Leader
from instard.cgroups.none import kill_session
from instard.config.services import Probe
from instard.errors import cause
from instard.logs.log import Log
from instard.model import ids
from instard.model.events import Report
from instard.model.job import Record
from instard.model.service import Slot, Target
from instard.model.slot_events import Probed
from instard.notifier import Notifier
from instard.runner import keeper_link
from instard.runner.actions import Runner
from instard.runner.messages import KeeperState, Listener, Notice
from instard.services import listeners
from instard.services.spawner import pin, spec_of

_AWAY = "the keeper was away"
_OUR_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)
_STALL_SECONDS = 0.5


class Inconclusive(Exception):
    """It could not be run, through no fault of the instance's."""


class Probes(Listener):
    def __init__(self, runner: Runner, notifier: Notifier, state_dir: str) -> None:
        self._keeper = runner.keeper
        self._launches = runner.launches
        self._groups = runner.groups
        self._notifier = notifier
        self._state_dir = state_dir
        self._reports: dict[str, Report | None] = {}  # The latest on each probe that we wait for.
        self._unstarted: set[str] = set()  # The disk had no room for these.

    async def run(self, probe: Probe, slot: Slot, record: Record, target: Target, seconds: float) -> Probed:
        """Raises Inconclusive."""
        await self._keeper.attached()
        link = self._keeper.links_lost
        problem = None
        try:
            address = await self._find_listener(slot, record) if slot.port else None
        except listeners.NotListening as error:
            return Probed(record, str(error), is_displaced=isinstance(error, listeners.Displaced))
        if not slot.settled and target.settings.notifies and record.job.id not in self._keeper.ready:
            problem = "it never sent READY=1"
        if not problem and probe.command:
            problem = await self._command(pin(probe.command, target, slot.port), slot, record, target, seconds)
        elif not problem and (probe.http or probe.tcp):
            problem = await _ask(probe, address or record.run.probe or "", target, seconds)
        if problem and self._keeper.links_lost != link:  # Nobody read the instance's output, which may have blocked it.
            raise Inconclusive(_AWAY)
        return Probed(record, problem, address)

    async def _find_listener(self, slot: Slot, record: Record) -> str:
        """Raises NotListening or Inconclusive."""
        assert slot.port
        try:
            look = functools.partial(listeners.own_address, slot.port, self._groups.pids(record), slot.address)
            return await trio.to_thread.run_sync(look, abandon_on_cancel=True, limiter=listeners.LIMITER)
        except (OSError, RuntimeError) as error:  # RuntimeError is for a thread that cannot start.
            raise Inconclusive(f"its sockets cannot be listed: {cause(error)}") from None

    async def _command(
        self, command: list[str], slot: Slot, record: Record, target: Target, seconds: float
    ) -> str | None:
        """It is a child of the keeper's, in a cgroup inside the instance's."""
        job, child = record.job, ids.probe_id(record.job.id, time.monotonic_ns())
        try:
            group = self._launches.probe_group(record)
            with trio.move_on_after(seconds) as sweeping:
                while not group.is_empty():
                    group.kill()
                    await trio.sleep(0.01)
            if sweeping.cancelled_caught:  # The last probe still hangs.
                return _no_answer(seconds)
            await self._keeper.attached()
            spec = spec_of(job.service or "", slot.index, target, slot.port)
            self._launches.probe(child, record, command, target.cwd, spec)
        except OSError as error:
            raise Inconclusive(f"its cgroup fails: {cause(error)}") from None
        self._reports[child] = None
        try:
            return self._judge(await self._last_report(child, seconds), seconds)
        finally:
            self._unstarted.discard(child)
            if report := self._reports.pop(child):
                self._dismiss(report)

    def _judge(self, report: Report, seconds: float) -> str | None:
        if report.exit is None:
            return _no_answer(seconds)
        said = report.failure.message if report.failure else None
        if report.exit.status is None:  # The keeper could not fork it, or was not its parent.
            raise Inconclusive(said or _AWAY)
        if report.exit.status == 0:
            return None
        said = said or Log(self._state_dir, report.id).last_words(200, bool)
        return f"its probe failed\n{said}" if said else "its probe failed"

    async def _last_report(self, child: str, seconds: float) -> Report:
        """It has no exit if the probe runs for too long. Time that the keeper takes to answer does not count."""
        link = self._keeper.links_lost
        report = await self._next_report(child, link, ask=True)
        with trio.move_on_after(seconds):
            while report.exit is None:
                report = await self._next_report(child, link, ask=False)
        report = self._reports[child] or report
        while report.exit is None:
            stat = linux.process_stat(report.pid or 0)
            still_runs = stat and linux.is_live(stat)
            report = await self._next_report(child, link, ask=True)
            if still_runs:
                break
        return report

    async def _next_report(self, child: str, link: int, *, ask: bool) -> Report:
        before = self._reports[child]
        if ask:
            self._keeper.ask_report(child)
        wake = functools.partial(self._notifier.notify, child)
        while True:
            report = self._reports[child]
            if report and (report is not before or report.exit):
                return report
            if child in self._unstarted:
                raise Inconclusive("the disk is full")
            if self._keeper.links_lost != link:
                raise Inconclusive(_AWAY)
            self._notifier.subscribe(keeper_link.CHANGED, wake)
            try:
                await self._notifier.wait(child)
            finally:
                self._notifier.unsubscribe(keeper_link.CHANGED, wake)

    def on_attached(self, state: KeeperState) -> None:
        for child in ids.probes_among(state.running):
            self._keeper.ask_report(child)
        self.on_reports(state.ended)

    def on_reports(self, reports: list[Report]) -> None:
        for report in reports:
            if report.id in self._reports:
                self._reports[report.id] = report
                self._notifier.notify(report.id)
            elif ids.is_probe(report.id):  # It is late, or another generation's.
                self._dismiss(report)

    def on_notice(self, notice: Notice) -> None:
        if notice.op == "no_room" and notice.id in self._reports:
            self._unstarted.add(notice.id)
            self._notifier.notify(notice.id)

    def _dismiss(self, report: Report) -> None:
        if report.pid and report.ticks is not None:
            kill_session(Leader(report.pid, report.ticks, report.exit.ticks if report.exit else None))
        if report.exit:
            self._keeper.forget(report.id)


def _no_answer(seconds: float) -> str:
    return f"its probe got no answer within {format_duration(seconds)}"


async def _ask(probe: Probe, own_address: str, target: Target, seconds: float) -> str | None:
    deadline = trio.current_time() + seconds
    with trio.move_on_at(deadline):
        try:
            if probe.tcp:
                await (await _connect(probe.tcp)).aclose()
                return None
            address, host, path = probe.endpoint(target.settings.listen)
            async with await _connect(address or own_address) as stream:
                return await _get(stream, host, path)
        except (OSError, trio.BrokenResourceError, h11.ProtocolError) as error:
            root = error.__cause__
            if isinstance(root, ExceptionGroup):  # One error for each address that trio tried.
                root = root.exceptions[0]
            problem = root if isinstance(root, OSError) else error
            if isinstance(problem, OSError) and problem.errno in _OUR_SHORTAGES:
                raise Inconclusive(cause(problem)) from None
            return f"its probe failed: {cause(problem)}"
    if trio.current_time() > deadline + _STALL_SECONDS:  # The answer may have come in time, and lain unread.
        raise Inconclusive("the daemon was stalled")
    return _no_answer(seconds)


async def _connect(address: str) -> trio.SocketStream:
    if address.startswith("/"):
        with ShortAddress(address) as short:
            return await trio.open_unix_socket(short)
    host, _, port = address.rpartition(":")
    return await trio.open_tcp_stream(host.strip("[]"), int(port))


async def _get(stream: trio.SocketStream, host: str, path: str) -> str | None:
    http = h11.Connection(h11.CLIENT)
    headers = [("Host", host), ("User-Agent", "instar"), ("Connection", "close")]
    await stream.send_all(http.send(h11.Request(method="GET", target=path, headers=headers)) or b"")
    status = None
    for _ in range(64):  # A little of the body too, so that the server is not cut off in mid-answer.
        event = http.next_event()
        if event is h11.NEED_DATA:
            http.receive_data(await stream.receive_some())
        elif isinstance(event, h11.Response):
            status = event.status_code
        elif isinstance(event, h11.EndOfMessage | h11.ConnectionClosed):
            break
    if status and status < 400:
        return None
    answer = f"status {status}" if status else "no answer"
    return f"GET {path.partition('?')[0]} gave {answer}"
