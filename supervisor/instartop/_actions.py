"""What a key would do to the selected job or service. The target is fixed before the question is asked."""

from collections.abc import Awaitable, Callable

from msgspec import Struct

from instar import messages as m
from instar.aio import AsyncClient
from instar.errors import ConnectionLost, InstarError, MethodNotFound
from instartop import _text as text


class Action(Struct, frozen=True):
    verb: str
    target: str
    outcome: str
    call: Callable[[AsyncClient], Awaitable[object]]
    remark: str = ""

    @property
    def question(self) -> str:
        return f"{self.verb.capitalize()} {self.target}{self.remark}?"

    def describe_failure(self, error: InstarError) -> str:
        if isinstance(error, ConnectionLost):
            return f"It is unknown whether {self.target} was {self.outcome}: {error}"
        cause = "this daemon is too old for that" if isinstance(error, MethodNotFound) else text.first_line(str(error))
        return f"Cannot {self.verb} {self.target}: {cause}"


def for_job(key: str, job: m.Job) -> Action:
    id, target = job.id, f"{'array' if job.array else 'job'} {job.id}"
    remark = f" ({text.cut(job.name, 24)}, of {text.cut(job.user, 12)})"
    if key == "c":
        return Action("cancel", target, "cancelled", lambda client: client.cancel(id), remark)
    if key == "r":
        return Action("restart", target, "requeued", lambda client: client.requeue(id), remark)
    if job.state == "suspended":
        return Action("resume", target, "resumed", lambda client: client.resume(id), remark)
    return Action("suspend", target, "suspended", lambda client: client.suspend(id), remark)


def for_service(key: str, service: m.Service) -> Action:
    name, target = service.name, f"service {service.name}"
    if key == "c" and service.state == "deploying":
        return Action("abort the deploy of", target, "rolled back", lambda client: client.abort_deploy(name))
    if key == "c":
        return Action("stop", target, "stopped", lambda client: client.stop_services(name))
    if key == "r" and service.state == "stopped":
        return Action("start", target, "started", lambda client: client.start_services(name))
    if key == "r":
        return Action("restart", target, "restarted", lambda client: client.restart_services(name))
    if service.state == "suspended":
        return Action("resume", target, "resumed", lambda client: client.resume(name))
    return Action("suspend", target, "suspended", lambda client: client.suspend(name))
