"""`_channel` for trio and asyncio. Each is imported only once it runs, so a program pays for its own alone."""

import contextlib
import math
import select
from collections.abc import AsyncGenerator
from typing import Any

import sniffio

from instar._exchange import Exchange
from instar._link import Deadline, Link, Pause


class AsyncChannel(Link):
    async def call(self, method: str, deadline: Deadline | None = None, /, **parameters: object) -> dict[str, Any]:
        exchange = Exchange(method, parameters, more=False, patience=self.patience)
        (reply,) = [reply async for reply in self._replies(exchange, deadline)]
        return reply

    def stream(self, method: str, /, **parameters: object) -> AsyncGenerator[dict[str, Any], None]:
        return self._replies(Exchange(method, parameters, more=True, patience=self.patience), None)

    async def aclose(self) -> None:
        self.close()
        await _checkpoint()

    async def _replies(self, exchange: Exchange, deadline: Deadline | None) -> AsyncGenerator[dict[str, Any], None]:
        await _checkpoint()  # A task that is already cancelled must send nothing.
        with contextlib.closing(self._steps(exchange, deadline)) as steps:
            for step in steps:
                if isinstance(step, Pause):
                    await _wait(step)
                else:
                    yield step


async def _checkpoint() -> None:
    await _wait(Pause(seconds=0))


async def _wait(pause: Pause) -> None:
    if sniffio.current_async_library() == "asyncio":
        await _wait_in_asyncio(pause)
    else:
        await _wait_in_trio(pause)


async def _wait_in_trio(pause: Pause) -> None:
    import trio

    if pause.fd is None:
        await trio.sleep(pause.seconds or 0)
        return
    with trio.move_on_after(math.inf if pause.seconds is None else pause.seconds):
        if pause.events == select.POLLIN:
            await trio.lowlevel.wait_readable(pause.fd)
        else:
            await trio.lowlevel.wait_writable(pause.fd)


async def _wait_in_asyncio(pause: Pause) -> None:
    import asyncio

    if pause.fd is None:
        await asyncio.sleep(pause.seconds or 0)
        return
    loop = asyncio.get_running_loop()
    woken = asyncio.Event()
    with contextlib.ExitStack() as undo:
        if pause.events == select.POLLIN:
            loop.add_reader(pause.fd, woken.set)
            undo.callback(loop.remove_reader, pause.fd)
        else:
            loop.add_writer(pause.fd, woken.set)
            undo.callback(loop.remove_writer, pause.fd)
        if pause.seconds is not None:
            undo.callback(loop.call_later(pause.seconds, woken.set).cancel)
        await woken.wait()
