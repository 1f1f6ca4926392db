"""A job that runs as a service does, for a console or a migration."""

import os

import msgspec

from instar.messages import SubmitRequest
from instard.errors import refusal
from instard.rpc.access import Caller
from instard.store import Store

_OF_THE_CALLER = ("TERM", "LANG")


def as_service(store: Store, caller: Caller, request: SubmitRequest) -> SubmitRequest:
    """The same request in plain terms. Its own `cwd` and `env` win."""
    name = request.as_service or ""
    caller.require_admin("run a job as a service")
    if request.user or request.in_job:
        raise refusal("InvalidRequest", "--as gives the job its user, so it takes neither --user nor --in")
    service = store.services.get(name)
    if service is None or service.live is None:
        raise refusal("NoSuchService", f"there is no service {name} with a release; see `instar services`", name=name)
    live, settings = service.live, service.live.settings
    # Deploys pass a stopped service by, so its own release may be long gone. It gets the one that `start` would.
    cwd = settings.cwd if live.stopped_by and not live.left else live.cwd
    return msgspec.structs.replace(
        request,
        user=settings.user or str(os.geteuid()),
        cwd=request.cwd or cwd,
        env=settings.env | request.env,
        base_env={key: value for key, value in request.base_env.items() if key in _OF_THE_CALLER},
        umask=settings.umask,
        inherit=[],
    )
