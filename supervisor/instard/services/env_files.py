"""Which env files no longer say what this generation has read from them."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import trio

from instar._envfile import parse_env
from instard.config.services import Service as Settings
from instard.config.sources import Sources, read_regular
from instard.notifier import Notifier
from instard.rpc.calls import Call, Handler, Wait

_LOOKED = "the env files were looked at"
_PATIENCE_SECONDS = 0.2


class EnvFiles:
    def __init__(self, config: Mapping[str, Settings], sources: Sources, notifier: Notifier) -> None:
        self._config = config
        self._loaded = {path: sources.files[path] for settings in config.values() for path in settings.env_files}
        self._notifier = notifier
        self._seen: dict[str, tuple[object, bool]] = {}  # A file's size and times, and whether it differed then.
        self._is_looking = self._has_waiters = False

    def changed(self, service: str) -> list[str]:
        paths = self._config[service].env_files if service in self._config else []
        return [path for path in paths if path in self._seen and self._seen[path][1]]

    def check_before(self, handler: Handler) -> Handler:
        return functools.partial(self._check_before, handler) if self._loaded else handler

    def _check_before(self, handler: Handler, call: Call, request: Any) -> object:
        """A file may be on a mount that hangs. So a thread looks, and a call soon goes on with what is known."""
        if "env_files" in call.progress or (self._is_looking and not self._has_waiters):
            return handler(call, request)
        call.progress["env_files"] = True
        if not self._is_looking:
            self._is_looking = self._has_waiters = True
            trio.lowlevel.spawn_system_task(self._look_for_a_while)
        return Wait(_LOOKED)

    async def _look_for_a_while(self) -> None:
        try:
            with trio.move_on_after(_PATIENCE_SECONDS):
                await trio.to_thread.run_sync(self._look, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1))
        except RuntimeError:  # No thread could be started.
            self._is_looking = False
        self._has_waiters = False
        self._notifier.notify(_LOOKED)

    def _look(self) -> None:
        try:
            self._seen = {path: self._compare(path) for path in self._loaded}
        finally:
            self._is_looking = False

    def _compare(self, path: str) -> tuple[object, bool]:
        try:
            info = os.stat(path)
            mark = (info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns)
            if path in self._seen and self._seen[path][0] == mark:
                return self._seen[path]
            data = read_regular(path)
            return mark, data != self._loaded[path] and parse_env(data) != parse_env(self._loaded[path])
        except (OSError, ValueError):
            return None, True
