"""Frames with file descriptors on a non-blocking Unix stream: the keeper's link and the handoff's.

Descriptors queue up apart from the bytes. They arrive no later than the frame that they were sent with,
and each frame says how many it takes. Those that one message cannot carry go ahead of their frame, each batch
with a space, which JSON ignores.
"""

import array
import os
import socket
from collections import deque
from collections.abc import Sequence

MAX_FDS = 253  # The kernel's SCM_MAX_FD.
_ANCILLARY_BYTES = socket.CMSG_SPACE(MAX_FDS * 4)
_CUT_SHORT = int(socket.MSG_CTRUNC)  # Arithmetic on the enum is slow.


class Frames:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.sock = sock
        self._unparsed = bytearray()
        self._received_fds: deque[int] = deque()
        self._unsent: deque[tuple[bytearray, list[int]]] = deque()

    def queue(self, frame: bytes, fds: Sequence[int] = ()) -> None:
        """`frame` is JSON with no newline. `fds` become ours, and are closed once sent."""
        while len(fds) > MAX_FDS:
            self._unsent.append((bytearray(b" "), list(fds[:MAX_FDS])))
            fds = fds[MAX_FDS:]
        if fds or not self._unsent:
            self._unsent.append((bytearray(), list(fds)))
        self._unsent[-1][0].extend(frame + b"\n")

    def flush(self) -> bool:
        """Sends what the socket takes, and returns whether that was everything."""
        while self._unsent:
            data, fds = self._unsent[0]
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
            try:
                sent = self.sock.sendmsg([data], rights, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return False
            while fds:
                os.close(fds.pop())
            del data[:sent]
            if not data:
                self._unsent.popleft()
        return True

    def receive(self) -> list[bytearray]:
        """The frames that one read completes. Raises ConnectionError at the end."""
        try:
            # We avoid socket.recv_fds, which drops MSG_CMSG_CLOEXEC before Python 3.12.
            data, rights, flags, _ = self.sock.recvmsg(1 << 17, _ANCILLARY_BYTES, socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            return []
        for _, _, packed in rights:
            self._received_fds.extend(array.array("i", packed[: len(packed) // 4 * 4]))
        if flags & _CUT_SHORT:
            raise ConnectionAbortedError(0, "out of file descriptors; raise the hard limit (ulimit -Hn)")
        if not data:
            raise ConnectionResetError(0, "the other side closed the link")
        self._unparsed += data
        if b"\n" not in data:
            return []
        *frames, self._unparsed = self._unparsed.split(b"\n")
        return frames

    def take_fds(self, count: int) -> list[int]:
        return [self._received_fds.popleft() for _ in range(count)]

    def close(self) -> None:
        for fd in self._received_fds:
            os.close(fd)
        for _, fds in self._unsent:
            for fd in fds:
                os.close(fd)
        self._received_fds.clear()
        self._unsent.clear()
        self.sock.close()
