"""The keys of `[services.NAME]`. The store holds these structs too, so keys are only ever added."""

import re
import urllib.parse
from typing import Annotated, Literal

from msgspec import Meta, Struct

from instar._units import MAX_INSTANCES
from instard.config import types as t


class Probe(Struct, frozen=True, omit_defaults=True):
    """A probe has exactly one of `http`, `tcp` and `command`. See docs/guides/services.md#readiness-and-health."""

    http: str | None = None
    """A path such as `"/healthz"`, or a URL that starts with `http://`. It must answer with a status below 400."""
    tcp: t.Address | None = None
    """It must accept a connection."""
    command: t.Words | None = None
    """It must exit 0."""
    interval: t.Timeout | None = None
    """The time between two tries. By default, 100 ms for `ready` and 10 s for `health`."""
    timeout: t.Timeout = 5.0
    """For each try."""
    failures: t.Count = 3
    """For `health`: after this many in a row, the instance is stopped as failed."""
    host: str | None = None
    """The `Host` header of an `http` probe. By default, that of the URL, or `localhost`."""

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
    """See docs/guides/releases.md#canaries."""

    share: Annotated[float, Meta(ge=0.01, le=0.9)] = 0.1
    """The part of the requests that the new release gets."""
    time: t.Timeout = 30.0
    """How long it gets them."""
    max_errors: Annotated[float, Meta(ge=0, lt=1)] = 0.01
    """It is rolled back if it fails more than this part of its requests."""


def is_among(address: str, listen: list[str]) -> bool:
    return any(each.rpartition(":")[2] == address.rpartition(":")[2] for each in listen)


class Service(Struct, frozen=True):
    """See docs/guides/services.md."""

    command: t.Words
    """No shell reads it. A relative program is relative to `cwd`, or without one to the config file."""
    cwd: t.Path | None = None
    """Its directory. By default, its user's home."""
    user: str | None = None
    """Who it runs as. By default, the daemon's user."""
    env: t.Environment = {}  # The load adds the variables of the env files, as wire text.
    """Variables, laid over `PATH`, `HOME`, `USER`, `LOGNAME` and those of `env_files`."""
    env_files: list[t.Path] = []
    """Files of `NAME=value` lines, which a reconfigure reads and `restart` does not. For a root daemon they must belong
    to root or to the service's user. See docs/guides/jobs.md#job-options."""
    umask: t.Mode = 0o022
    """Its umask."""
    nice: Annotated[int, Meta(ge=-20, le=19)] = 0
    """Its niceness."""
    memory: t.Memory | None = None
    """The memory limit of each instance. See docs/reference/cgroups.md#limits."""
    swap: t.Size | None = None
    """The swap that each instance may use on top of `memory`."""
    cpus: t.Cpus | None = None
    """How many CPUs' worth of time each instance may use."""
    cpuset: str | None = None
    """The CPUs to run on, such as `"0-3,8"`."""
    max_pids: t.Pids | None = None
    """The most processes and threads of each instance."""
    gpus: Annotated[int, Meta(ge=0, le=4096)] = 0
    """How many GPUs each instance holds. See docs/guides/services.md#gpus."""
    instances: Annotated[int, Meta(ge=0, le=MAX_INSTANCES)] = 1
    """How many run. Each gets `INSTAR_SERVICE` and `INSTAR_SERVICE_INDEX`."""
    autostart: bool = True
    """With `false`, a new service is added stopped."""
    after: list[str] = []
    """Services that must be ready before it first starts, unless they are stopped. `shutdown --kill` goes in
    reverse."""
    listen: list[t.Address] = []
    """Sockets that instar opens for it, up to 200 for all services together. See docs/guides/services.md#sockets."""
    socket_mode: t.Mode = 0o666
    """The mode of a Unix socket in `listen`."""
    overlap: bool | None = None
    """Whether old and new instances may run together. By default, they may if it has `listen`."""
    ready: Literal["up", "notify", "exit"] | Probe = "up"
    """How an instance shows that it is ready. See docs/guides/services.md#readiness-and-health."""
    ready_timeout: t.Timeout = 30.0
    """How long a new instance has to get ready."""
    settle: t.Finite = 1.0
    """How long it must then stay so."""
    health: Probe | None = None
    """A probe that goes on once an instance has settled."""
    stop_signal: t.Signal = 15
    """The signal that asks an instance to stop."""
    stop_children: bool = True
    """Whether every process gets that signal, or only the main one. Children that were not signalled get `jobs.linger`
    once the main process has exited."""
    grace: t.Finite = 10.0
    """The time from that signal to SIGKILL."""
    restart: Literal["always", "on-failure", "never"] | None = None
    """When an instance that has ended is started again. By default `"always"`, but `"never"` with `essential`, and
    otherwise `"on-failure"` with `ready = "exit"`."""
    backoff: t.Timeout = 0.1
    """The delay before a restart. It doubles with each restart in a row."""
    max_backoff: t.Timeout = 30.0
    """The longest such delay."""
    max_restarts: Annotated[int, Meta(ge=0)] | None = None
    """After this many in a row, the instance stays `failed` until `start`, `restart` or a fresh `instard`. By default,
    there is no limit."""
    essential: bool = False
    """Once an instance has ended for good, `instard` stops and exits with its status. Unless it is PID 1, other work
    runs on."""
    log: Literal["file", "journal", "inherit"] = "file"
    """Whether its log is also forwarded, to the journal or to `instard`'s own streams. See docs/guides/jobs.md#logs."""
    log_size: t.LogSize = 64 << 20
    """The cap on its log, for all instances together."""
    rlimits: t.Rlimits = {}
    """Such as `{ nofile = 65536 }`. See docs/reference/inheritance.md#resource-limits."""
    redirect_stderr: bool = False
    """Send stderr where stdout goes, as `2>&1` does, which keeps the two in order."""
    restart_window: t.Finite = 10.0
    """An instance that has been up for this long ends a row of restarts, for `backoff`, `max_restarts` and the recent
    restarts that `instar services` shows. Raise it to catch a slow crash loop."""
    proxy: Literal["http", "tcp"] | None = None
    """Run HAProxy on the `listen` sockets, for a server that binds its own port. See docs/guides/proxy.md."""
    trusted_proxies: list[str] = []
    """Clients whose forwarding headers the proxy keeps: addresses, networks such as `"10.0.0.0/8"`, or `"unix"`."""
    drain: t.Finite | None = None
    """Behind a proxy, how long open requests have before the stop signal. By default 30 s, or 5 s without `overlap`."""
    canary: Canary | None = None
    """Try each new release on some of the requests first. It needs `proxy = "http"`."""
    watch: t.Finite = 0.0
    """Take back a release that crashes or turns unhealthy this soon after its verdict. See
    docs/guides/releases.md#watching."""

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
