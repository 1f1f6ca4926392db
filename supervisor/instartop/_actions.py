"""What a key would do to the selected job or service. The target is fixed before the question is asked."""

from collections.abc import Awaitable, Callable

from msgspec import Struct

from instar import messages as m
from instar.aio import AsyncClient
from instar.errors import ConnectionLost, InstarError, MethodNotFound
from instartop import _text as text


class _Replaced(InstarError):
    """The name no longer means what the question was about."""


class Action(Struct, frozen=True):
    verb: str
    target: str
    outcome: str
    call: Callable[[AsyncClient], Awaitable[object]]
    check: Callable[[AsyncClient], Awaitable[None]]  # A question can stay open for any time.
    remark: str = ""

    @property
    def question(self) -> str:
        return f"{self.verb.capitalize()} {self.target}{self.remark}?"

    async def perform(self, client: AsyncClient) -> None:
        await self.check(client)
        await self.call(client)

    def describe_doubt(self, cause: object) -> str:
        return f"It is unknown whether {self.target} was {self.outcome}: {cause}"

    def describe_failure(self, error: InstarError) -> str:
        if isinstance(error, ConnectionLost):
            return self.describe_doubt(error)
        cause = "this daemon is too old for that" if isinstance(error, MethodNotFound) else text.first_line(str(error))
        return f"Cannot {self.verb} {self.target}: {cause}"


def for_job(key: str, job: m.Job) -> Action:
    id, target = job.id, f"{'array' if job.array else 'job'} {job.id}"
    remark = f" ({text.cut(job.name, 24)}, of {text.cut(job.user, 12)})"

    async def check(client: AsyncClient) -> None:
        if (await client.get_job(id)).submitted_at != job.submitted_at:  # A new store counts from 1 again.
            raise _Replaced("another job has that id now")

    if key == "c":
        return Action("cancel", target, "cancelled", lambda client: client.cancel(id), check, remark)
    if key == "r":
        return Action("requeue", target, "requeued", lambda client: client.requeue(id), check, remark)
    if job.state == "suspended":
        return Action("resume", target, "resumed", lambda client: client.resume(id), check, remark)
    return Action("suspend", target, "suspended", lambda client: client.suspend(id), check, remark)


def for_service(key: str, service: m.Service) -> Action:
    name, target = service.name, f"service {service.name}"
    is_abort = key == "c" and service.state == "deploying"

    async def check(client: AsyncClient) -> None:
        (now,) = await client.list_services(name)  # Once it is gone, Suspend would look for a job of that name.
        if is_abort and _deployed(now) != _deployed(service):
            raise _Replaced("that deploy has ended")

    if is_abort:
        return Action("abort the deploy of", target, "rolled back", lambda client: client.abort_deploy(name), check)
    if key == "c":
        return Action("stop", target, "stopped", lambda client: client.stop_services(name), check)
    if key == "r" and service.state == "stopped":
        return Action("start", target, "started", lambda client: client.start_services(name), check)
    if key == "r":
        return Action("restart", target, "restarted", lambda client: client.restart_services(name), check)
    if service.state == "suspended":
        return Action("resume", target, "resumed", lambda client: client.resume(name), check)
    return Action("suspend", target, "suspended", lambda client: client.suspend(name), check)


def _deployed(service: m.Service) -> int | None:
    return service.deploy.release if service.deploy else None
