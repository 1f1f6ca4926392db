"""The keys of `[services.NAME]`. The store holds these structs too, so keys are only ever added."""

import re
import urllib.parse
from typing import Annotated, Literal

from msgspec import Meta, Struct

from instar._units import MAX_INSTANCES
from instard.config import types as t


class Probe(Struct, frozen=True, omit_defaults=True):
    http: str | None = None
    tcp: t.Address | None = None
    command: t.Words | None = None
    interval: t.Timeout | None = None
    timeout: t.Timeout = 5.0
    failures: t.Count = 3
    host: str | None = None

    def endpoint(self, listen: list[str]) -> tuple[str | None, str, str]:
        """The address, Host header and path. An address of None means the instance's own socket. Raises ValueError."""
        url = urllib.parse.urlsplit(self.http or "")
        is_path = not url.scheme and not url.netloc and url.path.startswith("/")
        if not re.fullmatch(r"[!-~]+", self.http or "") or not (is_path or (url.scheme == "http" and url.hostname)):
            raise ValueError('expected a path such as "/healthz", or a URL that starts with http://')
        path = url.path or "/"
        if url.query:
            path += f"?{url.query}"
        address = f"{url.hostname}:{url.port or 80}"
        host = self.host or url.netloc or "localhost"
        if is_path or is_among(address, listen):
            return None, host, path
        return address, host, path


LISTENS = Probe()  # Behind a proxy, every probe first looks who listens on the instance's port. This one does no more.


class Canary(Struct, frozen=True):
    share: Annotated[float, Meta(ge=0.01, le=0.9)] = 0.1
    time: t.Timeout = 30.0
    max_errors: Annotated[float, Meta(ge=0, lt=1)] = 0.01


def is_among(address: str, listen: list[str]) -> bool:
    return any(each.rpartition(":")[2] == address.rpartition(":")[2] for each in listen)


class Service(Struct, frozen=True):
    command: t.Words
    cwd: t.Path | None = None
    user: str | None = None
    env: t.Environment = {}  # The load adds the variables of the env files, as wire text.
    env_files: list[t.Path] = []
    umask: t.Mode = 0o022
    nice: Annotated[int, Meta(ge=-20, le=19)] = 0
    memory: t.Memory | None = None
    swap: t.Size | None = None
    cpus: t.Cpus | None = None
    cpuset: str | None = None
    max_pids: t.Pids | None = None
    gpus: Annotated[int, Meta(ge=0, le=4096)] = 0
    instances: Annotated[int, Meta(ge=0, le=MAX_INSTANCES)] = 1
    autostart: bool = True
    after: list[str] = []
    listen: list[t.Address] = []
    socket_mode: t.Mode = 0o666
    overlap: bool | None = None
    ready: Literal["up", "notify", "exit"] | Probe = "up"
    ready_timeout: t.Timeout = 30.0
    settle: t.Finite = 1.0
    health: Probe | None = None
    stop_signal: t.Signal = 15
    stop_children: bool = True
    grace: t.Finite = 10.0
    restart: Literal["always", "on-failure", "never"] | None = None
    backoff: t.Timeout = 0.1
    max_backoff: t.Timeout = 30.0
    max_restarts: Annotated[int, Meta(ge=0)] | None = None
    essential: bool = False
    log: Literal["file", "journal", "inherit"] = "file"
    log_size: t.LogSize = 64 << 20
    rlimits: t.Rlimits = {}
    redirect_stderr: bool = False
    restart_window: t.Finite = 10.0
    proxy: Literal["http", "tcp"] | None = None
    trusted_proxies: list[str] = []
    drain: t.Finite | None = None
    canary: Canary | None = None
    watch: t.Finite = 0.0

    @property
    def overlaps(self) -> bool:
        return bool(self.listen) if self.overlap is None else self.overlap

    @property
    def restart_policy(self) -> str:
        if self.restart:
            return self.restart
        if self.essential:
            return "never"
        return "on-failure" if self.ready == "exit" else "always"

    @property
    def notifies(self) -> bool:
        return self.ready == "notify"

    @property
    def probes(self) -> dict[str, Probe]:
        checks = {"ready": self.ready, "health": self.health}
        return {key: check for key, check in checks.items() if isinstance(check, Probe)}

    @property
    def drain_seconds(self) -> float:
        """Without overlap nothing serves during a drain, so it must leave most of the time that a request is held."""
        if self.drain is not None:
            return self.drain
        return 30.0 if self.overlaps else 5.0

    @property
    def ready_probe(self) -> Probe | None:
        if isinstance(self.ready, Probe):
            return self.ready
        return LISTENS if self.proxy else None

    @property
    def health_probe(self) -> Probe | None:
        return self.health or (LISTENS if self.proxy else None)

    @property
    def is_probed(self) -> bool:
        """Whether each instance needs a socket of its own, on which no other can answer."""
        if self.proxy:  # It has its port.
            return False
        return any(probe.http and probe.endpoint(self.listen)[0] is None for probe in self.probes.values())


def why_not_several(service: Service) -> str | None:
    for key, probe in service.probes.items():
        if probe.tcp or (probe.http and probe.endpoint(service.listen)[0]):
            return (
                f"its {key} probe has one fixed address, where another instance could answer; "
                'use listen and a path such as { http = "/healthz" }, or a command, or "notify"'
            )
    return None
