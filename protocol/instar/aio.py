"""The trio client: `instar.client.Client`, awaited."""

import base64
import contextlib
import os
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Self

import trio

from instar import messages as m
from instar._exchange import RECONNECT_SECONDS, Exchange
from instar._places import ShortAddress
from instar._ssh import Tunnel
from instar._typed import Argument, parse, place, submission, wire


class AsyncClient:
    """Any number of tasks may share one client: each open call has a connection of its own.

    Cancelling a call closes its connection. Read streams under `contextlib.aclosing`.
    """

    def __init__(
        self,
        socket: str | os.PathLike[str] | None = None,
        *,
        dir: str | os.PathLike[str] | None = None,
        host: str | None = None,
        reconnect_seconds: float = RECONNECT_SECONDS,
    ) -> None:
        self._place = place(socket, dir, host)
        self._path = self._place if isinstance(self._place, str) else self._place.host
        self._patience = reconnect_seconds
        self._idle: trio.socket.SocketType | None = None
        self._seen_daemon = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        if self._idle:
            self._idle.close()
            self._idle = None
        await trio.lowlevel.checkpoint()

    async def call(self, method: str, /, **parameters: Any) -> dict[str, Any]:
        """Any method, a plugin's too, with its parameters named as on the wire."""
        (reply,) = [reply async for reply in self._replies(method, parameters, more=False)]
        return reply

    async def status(self) -> m.Status:
        return parse(await self.call("Status"), m.Status)

    async def submit(self, command: Sequence[Argument], **options: Any) -> str:
        return parse(await self.call("Submit", **submission(command, options)), m.Submitted).id

    async def release(self, id: str, rank: int) -> m.Job:
        return parse(await self.call("Release", id=id, rank=rank), m.JobReply).job

    async def get_job(self, id: str) -> m.Job:
        return parse(await self.call("GetJob", id=id), m.JobReply).job

    async def list_jobs(self, **options: Any) -> m.JobPage:
        return parse(await self.call("ListJobs", **wire(**options)), m.JobPage)

    async def wait(self, id: str) -> m.Job:
        return parse(await self.call("Wait", id=id), m.JobReply).job

    async def cancel(self, id: str, **options: Any) -> m.Job:
        return parse(await self.call("Cancel", **wire(id=id, **options)), m.JobReply).job

    async def signal(self, id: str, signal: int, **options: Any) -> m.Job:
        return parse(await self.call("Signal", **wire(id=id, signal=signal, **options)), m.JobReply).job

    async def update(self, id: str, **options: Any) -> m.Job:
        return parse(await self.call("Update", **wire(id=id, **options)), m.JobReply).job

    async def suspend(self, id: str) -> m.Suspended:
        return parse(await self.call("Suspend", id=id), m.Suspended)

    async def resume(self, id: str, **options: Any) -> m.Job:
        return parse(await self.call("Resume", **wire(id=id, **options)), m.JobReply).job

    async def vote_resume(self, id: str, **options: Any) -> m.Vote:
        return parse(await self.call("VoteResume", **wire(id=id, **options)), m.Vote)

    async def input(self, id: str, data: bytes, *, offset: int, **options: Any) -> m.InputTaken:
        encoded = base64.b64encode(data).decode()
        return parse(await self.call("Input", **wire(id=id, data=encoded, offset=offset, **options)), m.InputTaken)

    async def drain(self, **options: Any) -> m.Drained:
        return parse(await self.call("Drain", **wire(**options)), m.Drained)

    async def undrain(self) -> None:
        await self.call("Undrain")

    async def list_services(self, *names: str) -> list[m.Service]:
        return parse(await self.call("ListServices", names=names), m.Services).services

    async def start_services(self, *names: str, **options: Any) -> list[m.Service]:
        return parse(await self.call("StartServices", **wire(names=names, **options)), m.Services).services

    async def stop_services(self, *names: str, **options: Any) -> list[m.Service]:
        return parse(await self.call("StopServices", **wire(names=names, **options)), m.Services).services

    async def restart_services(self, *names: str, **options: Any) -> list[m.Service]:
        return parse(await self.call("RestartServices", **wire(names=names, **options)), m.Services).services

    async def scale_service(self, name: str, instances: int, **options: Any) -> list[m.Service]:
        return parse(
            await self.call("ScaleService", **wire(name=name, instances=instances, **options)), m.Services
        ).services

    async def list_processes(self, id: str) -> list[m.Process]:
        return parse(await self.call("ListProcesses", id=id), m.Processes).processes

    async def get_usage(self, **options: Any) -> list[m.UsageRow]:
        return parse(await self.call("GetUsage", **wire(**options)), m.UsageReport).rows

    async def doctor(self) -> list[m.Finding]:
        return parse(await self.call("Doctor"), m.Diagnosis).findings

    async def logs(self, id: str, **options: Any) -> AsyncGenerator[m.LogChunk, None]:
        async with contextlib.aclosing(self._replies("Logs", wire(id=id, **options), more=True)) as replies:
            async for reply in replies:
                if reply.get("data") or reply.get("gap"):
                    yield parse(reply, m.LogChunk)

    async def events(self, cursor: int | None = None) -> AsyncGenerator[m.Event, None]:
        """Every event after `cursor`, or after the first read."""
        start = (await self.status()).cursor if cursor is None else cursor
        async with contextlib.aclosing(self._replies("Events", {"cursor": start}, more=True)) as replies:
            async for reply in replies:
                yield parse(reply, m.Event)

    async def reconfigure(self, **options: Any) -> m.Reconfigured:
        return parse(await self.call("Reconfigure", **wire(**options)), m.Reconfigured)

    async def history(self, **options: Any) -> list[m.Attempt]:
        return parse(await self.call("History", **wire(**options)), m.History).attempts

    async def metrics(self) -> str:
        return parse(await self.call("Metrics"), m.Metrics).text

    async def shutdown(self, *, kill: bool = False) -> m.Stopped:
        return parse(await self.call("Shutdown", kill=kill), m.Stopped)

    async def _replies(
        self, method: str, parameters: dict[str, Any], *, more: bool
    ) -> AsyncGenerator[dict[str, Any], None]:
        exchange = Exchange(method, parameters, more=more, patience=self._patience)
        while not exchange.finished:
            sock, self._idle = self._idle, None
            try:
                sock = sock or await self._connect()
                unsent = memoryview(exchange.request())
                try:
                    while unsent:
                        unsent = unsent[await sock.send(unsent, trio.socket.MSG_NOSIGNAL) :]
                except ConnectionError:
                    exchange.not_sent()  # Read on: the daemon may have said why before it hung up.
                while not exchange.finished:
                    if (reply := exchange.next_reply()) is None:
                        exchange.receive(await sock.recv(1 << 18))
                    else:
                        yield reply
            except OSError as error:
                await trio.sleep(exchange.retry_delay(error, self._path, seen_daemon=self._seen_daemon))
            finally:
                if exchange.reusable and self._idle is None:
                    self._idle = sock
                elif sock:
                    sock.close()

    async def _connect(self) -> trio.socket.SocketType:
        if not isinstance(self._place, str):
            return await self._dial(self._place.dial())
        sock = trio.socket.socket(trio.socket.AF_UNIX)
        try:
            with ShortAddress(self._path) as address:
                await sock.connect(address)
            sock.getpeername()  # With a full backlog, connect returns although it did not connect.
        except BaseException:
            sock.close()
            raise
        self._seen_daemon = True
        return sock

    async def _dial(self, tunnel: Tunnel) -> trio.socket.SocketType:
        try:
            while True:
                await trio.lowlevel.wait_readable(tunnel.sock)
                if tunnel.is_open():
                    break
        except BaseException:
            tunnel.sock.close()
            raise
        self._seen_daemon = True
        return trio.socket.from_stdlib_socket(tunnel.sock)
