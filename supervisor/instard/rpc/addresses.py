"""Listening on `host:port`, or on the path of a Unix socket."""

import contextlib
import errno
import os
import socket
import stat

from instar._places import ShortAddress

_IP_FREEBIND = 15


def listen(address: str, backlog: int = 1024) -> socket.socket:
    if address.startswith("/"):
        return _listen_unix(address, backlog)
    family, host, port = _split(address)
    return socket.create_server((host, port), family=family, backlog=backlog)


def listen_early(address: str, backlog: int = 1024) -> socket.socket:
    """On a `host:port` that no interface has yet. Connections arrive as soon as one does."""
    family, host, port = _split(address)
    with contextlib.ExitStack() as on_failure:
        sock = on_failure.enter_context(socket.socket(family))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)  # It holds for IPv6 too.
        sock.bind((host, port))
        sock.listen(backlog)
        on_failure.pop_all()
        return sock


def is_absent(address: str) -> bool:
    """Whether it is a `host:port` that no interface has."""
    if address.startswith("/"):
        return False
    family, host, _ = _split(address)
    try:
        with socket.socket(family) as probe:
            probe.bind((host, 0))
    except OSError as error:
        return error.errno == errno.EADDRNOTAVAIL
    return False


def _split(address: str) -> tuple[socket.AddressFamily, str, int]:
    host, _, port = address.rpartition(":")
    return socket.AF_INET6 if host.startswith("[") else socket.AF_INET, host.strip("[]"), int(port)


def _listen_unix(path: str, backlog: int) -> socket.socket:
    with ShortAddress(path) as address, contextlib.ExitStack() as on_failure:
        with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(address) == errno.ECONNREFUSED:
                os.unlink(path)  # Left by a daemon that was killed.
        sock = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        sock.bind(address)
        sock.listen(backlog)
        on_failure.pop_all()
        return sock
