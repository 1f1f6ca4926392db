"""The daemon's side of the front's protocol."""

import os
import select

import trio

from instard.daemon.boot import Boot, say_ok, stop_capturing


class Front:
    def __init__(self, boot: Boot, watchdog: float) -> None:
        self._boot = boot
        self._watchdog = watchdog
        self.pid = boot.front_pid
        self.predecessor = boot.parent

    def say_ok(self) -> None:
        """To the predecessor."""
        say_ok(self._boot.ok_fd, self._boot.stderr_fd)

    def serving(self) -> None:
        self._boot.tell_front("serving")

    def promote(self) -> None:
        self._boot.tell_front("promote", parent=self._boot.parent)
        self.beat()
        stop_capturing()

    def stopping(self, status: int) -> None:
        self._boot.tell_front("stopping", status=status)

    def beat(self) -> None:
        self._boot.tell_front("alive", within=self._watchdog)

    def exit_if_dead(self) -> None:
        """At once, as in a crash: a new front may be starting, and there must not be two owners."""
        if select.select([self._boot.front_fd], [], [], 0)[0]:
            os._exit(1)

    async def watch(self) -> None:
        while True:
            self.beat()
            with trio.move_on_after(self._watchdog / 4):
                await trio.lowlevel.wait_readable(self._boot.front_fd)
            self.exit_if_dead()
