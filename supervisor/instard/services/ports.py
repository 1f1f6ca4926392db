"""A free port for each instance behind a proxy."""

import contextlib
import errno
import random
import socket
from collections.abc import Collection

# Above the ports that Linux gives to outgoing connections by default, as one of those could take it before the server.
PORTS = range(61000, 65536)


class Ports:
    def __init__(self) -> None:
        self._claims: dict[int, socket.socket] = {}

    def choose(self, taken: Collection[int]) -> int:
        """Raises OSError."""
        first = random.randrange(len(PORTS))
        for step in range(len(PORTS)):
            port = PORTS[(first + step) % len(PORTS)]
            if port not in taken and self._claim(port):
                return port
        raise OSError(errno.EADDRINUSE, f"none is free from {PORTS[0]} to {PORTS[-1]}")

    def _claim(self, port: int) -> bool:
        """Until the server has bound the port, an abstract socket keeps every other instard from choosing it."""
        with contextlib.ExitStack() as on_failure:
            claim = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            try:
                claim.bind(f"\0instar-port-{port}")
                is_dual = socket.has_dualstack_ipv6()
                with socket.socket(socket.AF_INET6 if is_dual else socket.AF_INET) as trial:
                    if is_dual:
                        trial.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
                    trial.bind(("", port))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                return False
            on_failure.pop_all()
            self._claims[port] = claim
            return True

    def keep_only(self, unbound: Collection[int]) -> None:
        for port in self._claims.keys() - unbound:
            self._claims.pop(port).close()
