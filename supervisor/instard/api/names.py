"""What a name means to a method about jobs: a service, one of its instances, a schedule, or a job on several nodes."""

import functools
from collections.abc import Callable
from types import GeneratorType
from typing import Any

import msgspec

from instar import messages as m
from instard.api.merging import is_plain, read_merged
from instard.api.streams import StreamMethods
from instard.errors import refusal
from instard.logs.log import PROXY_INDEX
from instard.logs.reading import Source
from instard.model.service import Service
from instard.rpc.calls import Call, Handler, More, Steps, Wait
from instard.services.plan import uid_of
from instard.store import Store

_INSTEAD = {
    "Cancel": "use `instar stop` or `instar restart`",
    "Update": "change its limits in the config, and reconfigure",
    "Hold": "use `instar stop`",
    "Unhold": "use `instar start`",
    "Requeue": "use `instar restart`",
    "ListRuns": "use `instar releases`",
    "Wait": "`instar start` returns once it is ready",
    "GetJob": "name an instance, such as {name}:0, or use `instar services`",
}


class Names:
    def __init__(self, store: Store, streams: StreamMethods) -> None:
        self._services = store.services
        self._jobs = store.jobs
        self._schedules = store.schedules
        self._streams = streams

    def wrap(self, method: str, handler: Handler) -> Handler:
        """Lets a method about a job take web:0, or web for each of its instances in turn."""
        return functools.partial(self._by_name, method, handler)

    def _by_name(self, method: str, handler: Handler, call: Call, request: Any) -> object:
        if method == "Logs" and not is_plain(request):
            find = functools.partial(self._source, call, request, functools.cache(self._services.get))
            return read_merged(self._streams, find, call, request)
        if not request.id[0].isalpha():
            return handler(call, request)
        (name, _, index), progress = request.id.partition(":"), call.progress
        if not progress and not self._services.has(name):
            part = self._job_named(request.id, call.caller.uid)
            if part:
                progress.update(part=part, inner={})
        if "part" in progress:
            return handler(_inner(call), msgspec.structs.replace(request, id=progress["part"]))
        if method == "Logs":
            return self._logs(call, request, name, index)
        if "ids" not in progress:
            service = self._find_for_job(request.id)
            if method in _INSTEAD and (not index or method in ("Cancel", "Update")):
                raise refusal("InvalidRequest", f"{name} is a service; {_INSTEAD[method].format(name=name)}")
            slots = [slot for slot in service.current() if index in ("", str(slot.index))]
            jobs = [(slot.job or slot.last) if index else slot.job for slot in slots]
            if index == "proxy":
                jobs = [proxy.job for proxy in service.proxies if not proxy.retiring][:1]
            ids = [id for id in jobs if id]
            if not ids:
                raise refusal("WrongState", f"{request.id} is not running; see `instar services`", id=request.id)
            progress.update(ids=ids, inner={}, processes=[])
        while True:
            id = progress["ids"][0]
            keyed = {"key": f"{request.key}/{id}"} if method == "Signal" and request.key else {}
            reply = handler(_inner(call), msgspec.structs.replace(request, id=id, **keyed))
            if isinstance(reply, GeneratorType):  # An instance is no array, so it has few steps.
                reply = _to_the_end(reply)
            if isinstance(reply, Wait | More):
                return reply
            if isinstance(reply, m.Suspended | m.Processes):
                progress["processes"].append(msgspec.to_builtins(reply.processes))
            progress.update(ids=progress["ids"][1:], inner={})
            if not progress["ids"]:
                return _summed(reply, progress["processes"])

    def _job_named(self, name: str, uid: int) -> str | None:
        """A schedule stands for its last job."""
        table = self._schedules.get(name)
        if table and not table.jobs:
            raise refusal("WrongState", f"schedule {name} has not run yet; see `instar schedules`", id=name)
        return table.jobs[-1] if table else self._jobs.part_named(name, uid)

    def _find_for_job(self, id: str) -> Service:
        if (service := self._services.get(id.partition(":")[0])) is None:
            raise refusal("NoSuchJob", f"there is no job or service {id}; see `instar ps` and `instar services`", id=id)
        return service

    def _logs(self, call: Call, request: m.LogsRequest, name: str, index: str) -> object:
        service = self._services.get(name) if call.progress else self._find_for_job(name)
        return self._streams.read_from(self._service_source(call, service, name, index), call, request)

    def _source(
        self,
        call: Call,
        request: m.LogsRequest,
        get: Callable[[str], Service | None],
        id: str,
        progress: dict[str, Any],
    ) -> Source:
        """`progress` is that of this id alone."""
        name, _, index = id.partition(":")
        if not id[0].isalpha():
            return self._streams.source_of(call.caller, id, request)
        if not progress and get(name) is None:
            part = self._job_named(id, call.caller.uid)
            if part:
                progress["part"] = part
            else:
                self._find_for_job(name)
        if "part" in progress:
            return self._streams.source_of(call.caller, progress["part"], request)
        return self._service_source(call, get(name), name, index)

    def _service_source(self, call: Call, service: Service | None, name: str, index: str) -> Source:
        if index == "proxy":
            index = str(PROXY_INDEX)
        if index and not (index.isascii() and index.isdecimal() and len(index) < 6):
            raise refusal("InvalidRequest", f"an instance is named like {name}:0")
        if not call.caller.is_admin:
            try:
                uid = uid_of(service.newest.settings) if service and service.newest else -1
            except ValueError:
                uid = -1
            call.caller.require_owner(uid, f"read the output of service {name}")
        return Source(name, service is None, index=int(index) if index else None, is_service=True)


def _inner(call: Call) -> Call:
    return Call(call.caller, call.more, call.progress["inner"])


def _to_the_end(steps: Steps[object]) -> object:
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def _summed(reply: object, processes: list[Any]) -> object:
    if isinstance(reply, m.Suspended):
        return m.Suspended(reply.job, sum(processes))
    if isinstance(reply, m.Processes):
        return {"processes": [process for each in processes for process in each]}
    return reply
