"""The blocking client. `instar.aio` has the same methods for trio."""

import base64
import os
from collections.abc import Iterator, Sequence
from typing import Any, Self

from instar import messages as m
from instar._channel import Channel
from instar._exchange import RECONNECT_SECONDS
from instar._typed import Argument, parse, place, submission, wire


class Client:
    """Finds the daemon as the `instar` command does, with `host` through ssh. Use one client in one thread at a time.

    If the daemon dies, a call reconnects for `reconnect_seconds` and resumes: nothing runs twice and no
    stream has a gap. Keyword options are the fields of the matching request in `instar.messages`.
    """

    def __init__(
        self,
        socket: str | os.PathLike[str] | None = None,
        *,
        dir: str | os.PathLike[str] | None = None,
        host: str | None = None,
        reconnect_seconds: float = RECONNECT_SECONDS,
    ) -> None:
        self._channel = Channel(place(socket, dir, host), reconnect_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def call(self, method: str, /, **parameters: Any) -> dict[str, Any]:
        """Any method, a plugin's too, with its parameters named as on the wire."""
        return self._channel.call(method, **parameters)

    def status(self) -> m.Status:
        return parse(self.call("Status"), m.Status)

    def submit(self, command: Sequence[Argument], **options: Any) -> str:
        return parse(self.call("Submit", **submission(command, options)), m.Submitted).id

    def release(self, id: str, rank: int) -> m.Job:
        return parse(self.call("Release", id=id, rank=rank), m.JobReply).job

    def get_job(self, id: str) -> m.Job:
        return parse(self.call("GetJob", id=id), m.JobReply).job

    def list_jobs(self, **options: Any) -> m.JobPage:
        return parse(self.call("ListJobs", **wire(**options)), m.JobPage)

    def wait(self, id: str) -> m.Job:
        return parse(self.call("Wait", id=id), m.JobReply).job

    def cancel(self, id: str, **options: Any) -> m.Job:
        return parse(self.call("Cancel", **wire(id=id, **options)), m.JobReply).job

    def signal(self, id: str, signal: int, **options: Any) -> m.Job:
        return parse(self.call("Signal", **wire(id=id, signal=signal, **options)), m.JobReply).job

    def update(self, id: str, **options: Any) -> m.Job:
        return parse(self.call("Update", **wire(id=id, **options)), m.JobReply).job

    def suspend(self, id: str) -> m.Suspended:
        return parse(self.call("Suspend", id=id), m.Suspended)

    def resume(self, id: str, **options: Any) -> m.Job:
        return parse(self.call("Resume", **wire(id=id, **options)), m.JobReply).job

    def vote_resume(self, id: str, **options: Any) -> m.Vote:
        return parse(self.call("VoteResume", **wire(id=id, **options)), m.Vote)

    def input(self, id: str, data: bytes, *, offset: int, **options: Any) -> m.InputTaken:
        encoded = base64.b64encode(data).decode()
        return parse(self.call("Input", **wire(id=id, data=encoded, offset=offset, **options)), m.InputTaken)

    def drain(self, **options: Any) -> m.Drained:
        return parse(self.call("Drain", **wire(**options)), m.Drained)

    def undrain(self) -> None:
        self.call("Undrain")

    def list_services(self, *names: str) -> list[m.Service]:
        return parse(self.call("ListServices", names=names), m.Services).services

    def start_services(self, *names: str, **options: Any) -> list[m.Service]:
        return parse(self.call("StartServices", **wire(names=names, **options)), m.Services).services

    def stop_services(self, *names: str, **options: Any) -> list[m.Service]:
        return parse(self.call("StopServices", **wire(names=names, **options)), m.Services).services

    def restart_services(self, *names: str, **options: Any) -> list[m.Service]:
        return parse(self.call("RestartServices", **wire(names=names, **options)), m.Services).services

    def scale_service(self, name: str, instances: int, **options: Any) -> list[m.Service]:
        return parse(self.call("ScaleService", **wire(name=name, instances=instances, **options)), m.Services).services

    def list_processes(self, id: str) -> list[m.Process]:
        return parse(self.call("ListProcesses", id=id), m.Processes).processes

    def get_usage(self, **options: Any) -> list[m.UsageRow]:
        return parse(self.call("GetUsage", **wire(**options)), m.UsageReport).rows

    def doctor(self) -> list[m.Finding]:
        return parse(self.call("Doctor"), m.Diagnosis).findings

    def logs(self, id: str, **options: Any) -> Iterator[m.LogChunk]:
        for reply in self._channel.stream("Logs", **wire(id=id, **options)):
            if reply.get("data") or reply.get("gap"):
                yield parse(reply, m.LogChunk)

    def events(self, cursor: int | None = None) -> Iterator[m.Event]:
        """Every event after `cursor`, or after this call."""
        start = self.status().cursor if cursor is None else cursor
        return (parse(reply, m.Event) for reply in self._channel.stream("Events", cursor=start))

    def reconfigure(self, **options: Any) -> m.Reconfigured:
        return parse(self.call("Reconfigure", **wire(**options)), m.Reconfigured)

    def history(self, **options: Any) -> list[m.Attempt]:
        return parse(self.call("History", **wire(**options)), m.History).attempts

    def metrics(self) -> str:
        return parse(self.call("Metrics"), m.Metrics).text

    def shutdown(self, *, kill: bool = False) -> m.Stopped:
        return parse(self.call("Shutdown", kill=kill), m.Stopped)
