"""HAProxy's config and runtime API. Neither holds a word of a user's: only numbers, and addresses that we have parsed.

Each path is relative to the folder of the proxies. So none is too long or needs quoting, and HAProxy can still use
them once it has dropped root.
"""

import contextlib
import csv
import ipaddress
import os
import pwd
from collections.abc import Iterator, Mapping

import trio
from msgspec import Struct

from instar._places import ShortAddress
from instard.model.service import Count, Reading, Shape, Traffic

CODES = ("2xx", "3xx", "4xx", "5xx")
_HOLD_SECONDS = 30
_RETRY_SECONDS = 0.2
_MAX_THREADS = 4
_COMMANDS_PER_LINE = 50  # A line must fit HAProxy's buffer of 16 KiB.
_NOBODY = 65534
_SERVER_OPTIONS = (
    # A server that is added at run time has no pool by default. An idle connection must go before its server closes it.
    "pool-max-conn -1 pool-purge-delay 500ms"
    # With two servers, HAProxy does not pause between tries. So one that refuses is down until it accepts again.
    # A lower limit would also take down one whose backlog is merely full, and halve its rate.
    " check inter 24d fastinter 100ms downinter 100ms rise 1 observe layer4 error-limit 10 on-error mark-down"
)
# Many servers take `_` in a header's name for `-`.
_FORGEABLE = (
    "forwarded",
    "x-forwarded -m beg",
    "x_forwarded -m beg",
    "x-real-ip",
    "x_real_ip",
    "x-real_ip",
    "x_real-ip",
)


class Refused(Exception):
    """HAProxy has not done what it was told."""


def config(shape: Shape, job: str) -> str:
    """The sockets are passed from descriptor 3 on."""
    idle = "1h" if shape.mode == "http" else "24d"
    binds = (f"bind fd@{3 + number}" for number in range(len(shape.listen)))
    sections = {
        "global": [
            "quiet",
            f"nbthread {min(len(os.sched_getaffinity(0)), _MAX_THREADS)}",
            "fd-hard-limit 65536",  # It allocates for every descriptor that it may have.
            f"stats socket unix@{job}.sock mode 600 level admin",
            *_account(),
        ],
        "defaults": [
            f"mode {shape.mode}",
            f"timeout connect {_RETRY_SECONDS * 1000:.0f}ms",  # This is also the pause between two tries.
            f"timeout client {idle}",
            f"timeout server {idle}",
            "timeout tunnel 24d",
            "timeout client-fin 1m",
            "option clitcpka",
            f"retries {_HOLD_SECONDS / _RETRY_SECONDS:.0f}",  # Only of a connection. No request is sent twice.
            "option redispatch 1",
        ],
        "frontend in": [*binds, *(_http_rules(shape) if shape.mode == "http" else ()), "default_backend app"],
        # With no server, HAProxy would answer 503 at once. This one's handshake always fails, so it goes on trying.
        "backend app": ["balance roundrobin", f"server hold unix@{job}.hold backup ssl verify none"],
        "frontend hold": ["mode tcp", f"bind unix@{job}.hold mode 666", "tcp-request connection reject"],
        # A flag that both a rule and `show stat` can read.
        "backend leaving": [f"server flag unix@{job}.hold disabled"],
    }
    return "".join(f"{name}\n" + "".join(f"    {line}\n" for line in lines) for name, lines in sections.items())


def _account() -> Iterator[str]:
    if os.geteuid() != 0:
        return
    uid = gid = _NOBODY
    with contextlib.suppress(KeyError):
        uid, gid = pwd.getpwnam("haproxy")[2:4]
    yield from (f"uid {uid}", f"gid {gid}")


def _http_rules(shape: Shape) -> Iterator[str]:
    yield from ("timeout http-request 1m", "timeout http-keep-alive 2m", "option http-ignore-probes")
    conditions = set()
    for network in shape.trusted:
        if network == "unix":
            conditions.add("!{ src -m found }")
        else:
            conditions.add("trusted")
            yield f"acl trusted src {ipaddress.ip_network(network, strict=False)}"
    unless = f" unless {' || '.join(sorted(conditions))}" if conditions else ""
    for header in _FORGEABLE:
        yield f"http-request del-header {header}{unless}"
    yield f"http-request add-header x-forwarded-proto http{unless}"
    yield "option forwardfor"
    yield "http-after-response set-header connection close if { nbsrv(leaving) gt 0 } !{ status 101 }"


class State(Struct):
    reading: Reading
    servers: dict[str, str]  # The name of the server that has each address.
    answers: dict[str, int]  # By the class of their status.


class Control:
    """Its methods raise OSError, trio.BrokenResourceError or Refused."""

    def __init__(self, folder: str, job: str) -> None:
        self._path = f"{folder}/{job}.sock"

    async def steer(self, routes: Mapping[str, int], *, withdraw: bool) -> State:
        """Makes it so, from whatever state it is in."""
        state = await self._read()
        commands = list(_commands(state, routes, withdraw=withdraw))
        if not commands:
            return state
        said = ""
        for first in range(0, len(commands), _COMMANDS_PER_LINE):
            said += await self._ask(";".join(commands[first : first + _COMMANDS_PER_LINE]))
        state = await self._read()
        if any(_commands(state, routes, withdraw=withdraw)):
            raise Refused(" ".join(said.split())[:200])
        return state

    async def _read(self) -> State:
        said = await self._ask("show stat")
        try:
            return _parse(said)
        except (KeyError, ValueError, TypeError):
            raise Refused(f"its statistics cannot be read: {said[:100]!r}") from None

    async def _ask(self, line: str) -> str:
        with ShortAddress(self._path) as address:
            stream = await trio.open_unix_socket(address)
        async with stream:
            await stream.send_all(f"{line}\n".encode())
            return b"".join([data async for data in stream]).decode(errors="replace")


def _commands(state: State, routes: Mapping[str, int], *, withdraw: bool) -> Iterator[str]:
    """The new come in before the old go. A server is reused and never deleted, which is safe in every HAProxy."""
    traffic, servers = state.reading.traffic, state.servers
    spare = [servers[at] for at, each in traffic.items() if not (each.weight or each.open or at in routes)]
    taken = set(servers.values())
    for address, weight in routes.items():
        if address in traffic and traffic[address].weight == weight:
            continue
        name = servers.get(address)
        if name is None and spare:
            host, _, port = address.rpartition(":")
            name = spare.pop()
            yield f"set server app/{name} addr {host.strip('[]')} port {port}"
        elif name is None:
            name = f"s{len(taken)}"
            taken.add(name)
            yield f"add server app/{name} {address} {_SERVER_OPTIONS}"
        if weight:
            yield f"enable health app/{name}"
            yield f"set server app/{name} weight {weight}"
            yield f"set server app/{name} state ready"
    for address, each in traffic.items():
        if each.weight and not routes.get(address):
            yield f"set server app/{servers[address]} state maint"
    if withdraw and not state.reading.is_withdrawn:
        yield "set maxconn frontend in 0"  # `disable frontend` would shut the socket down, which others share.
        yield "set server leaving/flag state ready"


def _parse(text: str) -> State:
    table = csv.DictReader(text.removeprefix("# ").splitlines(), restval="")
    rows = {(row["pxname"], row["svname"]): row for row in table}
    traffic, servers = {}, {}
    for (section, name), row in rows.items():
        if section == "app" and name not in ("hold", "BACKEND"):
            answers = sum(_number(row, f"hrsp_{code}") for code in (*CODES, "other"))
            requests, errors, broken, interim = (_number(row, key) for key in ("stot", "hrsp_5xx", "eresp", "hrsp_1xx"))
            count = Count(requests, answers, errors, broken, interim)
            weight = 0 if _is_off(row) else _number(row, "weight")
            traffic[row["addr"]] = Traffic(weight, _number(row, "scur"), count, row["status"].startswith("DOWN"))
            servers[row["addr"]] = name
    front = rows["in", "FRONTEND"]
    is_withdrawn = not _is_off(rows["leaving", "flag"])
    reading = Reading(is_withdrawn, _number(front, "scur"), _number(rows["app", "BACKEND"], "scur"), traffic)
    return State(reading, servers, {code: _number(front, f"hrsp_{code}") for code in CODES})


def _number(row: dict[str, str], column: str) -> int:
    return int(row[column] or 0)


def _is_off(row: dict[str, str]) -> bool:
    return row["status"].startswith("MAINT")
