"""Which TCP sockets there are, and whose they are. All of it reads /proc, and belongs in a thread."""

import contextlib
import ipaddress
import os
import socket
import struct
from collections.abc import Iterable, Iterator

import trio
from msgspec import Struct

LIMITER = trio.CapacityLimiter(1)  # More threads would only take the interpreter from the loop.
_LISTENS = b"0A"
_CONNECT_SECONDS = 1.0


class TcpSocket(Struct, frozen=True):
    host: str
    port: int
    uid: int
    inode: int
    listens: bool


class Holdings(Struct):
    """The sockets of some processes."""

    inodes: set[int] = set()
    closed_uids: set[int] = set()  # Of those that we may not look into, as root in a container may not.

    def has(self, sock: TcpSocket) -> bool:
        return sock.inode in self.inodes or sock.uid in self.closed_uids


class NotListening(Exception):
    pass


class Displaced(NotListening):
    """Somebody else listens there."""


def tcp_sockets(*, connected_too: bool = False) -> Iterator[TcpSocket]:
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{table}", "rb") as lines:
            next(lines)
            for fields in map(bytes.split, lines):
                if fields[3] != _LISTENS and not connected_too:
                    break  # The kernel lists the listeners first, and there may be a million others.
                host, _, port = fields[1].partition(b":")
                packed = b"".join(struct.pack("=I", int(host[at : at + 8], 16)) for at in range(0, len(host), 8))
                address = ipaddress.ip_address(packed)
                address = getattr(address, "ipv4_mapped", None) or address
                yield TcpSocket(str(address), int(port, 16), int(fields[7]), int(fields[9]), fields[3] == _LISTENS)


def holdings(pids: Iterable[int]) -> Holdings:
    held = Holdings()
    for pid in pids:
        try:
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(FileNotFoundError):
                    link = os.readlink(f"/proc/{pid}/fd/{fd}")
                    if link.startswith("socket:["):
                        held.inodes.add(int(link[8:-1]))
        except PermissionError:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{pid}/status", "rb") as file:
                held.closed_uids.update(int(line.split()[2]) for line in file if line.startswith(b"Uid:"))
        except (FileNotFoundError, ProcessLookupError):
            continue
    return held


def own_address(port: int, pids: Iterable[int], known: str | None) -> str:
    """Where the processes listen on that port, if nobody else does. Raises NotListening, or OSError."""
    listeners, held = list(tcp_sockets()), holdings(pids)
    on_port = [each for each in listeners if each.port == port]
    if not on_port:
        others = sorted({each.port for each in listeners if each.inode in held.inodes})
        instead = f", but on {', '.join(map(str, others[:3]))}; have it use $PORT or {{port}}" if others else ""
        raise NotListening(f"it does not listen on its port, {port}{instead}")
    if not all(map(held.has, on_port)):
        raise Displaced(f"the listener on its port, {port}, is not one of its own processes")
    wildcards = {"0.0.0.0": ["127.0.0.1"], "::": ["127.0.0.1", "::1"]}  # Only a try tells whether `::` takes IPv4.
    hosts = sorted({host for each in on_port for host in wildcards.get(each.host, [each.host])})
    addresses = {f"[{host}]:{port}" if ":" in host else f"{host}:{port}": host for host in hosts}
    if known in addresses:
        return known
    for address, host in addresses.items():
        if len(addresses) == 1 or _accepts(host, port):
            return address
    raise NotListening(f"its port, {port}, takes no connection")


def _accepts(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError:
        return False
    return True
