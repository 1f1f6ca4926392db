"""Copies a service's log to the journal, or to our own stdout and stderr."""

import contextlib
import logging
import os
import select
import socket
import struct

import trio

from instard.logs.log import Entry, Log
from instard.model.service import Service
from instard.runner.streams import Streams
from instard.store import Store, StoreError, topics

log = logging.getLogger(__name__)
JOURNAL = "/run/systemd/journal/socket"
_FLUSH_SECONDS = 2.0


class Forwarder:
    """Reads the log like any follower, so a slow reader costs the service nothing, and a restart no line."""

    def __init__(self, store: Store, streams: Streams) -> None:
        self._store = store
        self._streams = streams

    def mark(self, service: Service) -> None:
        if service.newest and service.newest.settings.log == "file":
            service.forwarded = None
        elif service.newest:
            end = (Log(self._store.state_dir, service.name).end(), 0)
            service.forwarded = min(service.forwarded or end, end)  # A power cut may have shortened the log.

    async def flush(self) -> None:
        with contextlib.suppress(StoreError), trio.move_on_after(_FLUSH_SECONDS):
            while any(map(self._is_behind, self._store.services.all())):
                await self._store.notifier.wait(topics.SERVICES)

    def _is_behind(self, service: Service) -> bool:
        if service.forwarded is None:
            return False
        return service.forwarded[0] < Log(self._store.state_dir, service.name).end()

    async def follow(self, name: str) -> None:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as journal:
            mode, pause = "inherit", 0.0
            while (service := self._store.services.get(name)) and (before := service.forwarded):
                mode = service.newest.settings.log if service.newest else mode
                source = self._streams.log(name)
                entries, offset, is_gap = source.after(before[0])
                if offset == before[0]:
                    await self._store.notifier.wait(self._streams.watch(name, offset))
                    continue
                if is_gap:
                    log.warning("service %s: some output is not forwarded, as %s", name, source.why_missing(before[0]))
                service.forwarded = (offset, 0)
                for entry in entries:
                    sent = before[1] if entry.start == before[0] else 0
                    try:
                        while sent < len(entry.data):
                            if mode == "journal":
                                sent += _to_journal(journal, name, entry, sent)
                            else:
                                sent += _to_ours(entry, sent)
                    except OSError:
                        service.forwarded = (entry.start, sent)
                        break
                pause = min(pause * 2 + 0.001, 1) if service.forwarded == before else 0
                try:
                    if service.forwarded != before:
                        with self._store.transaction():
                            self._store.services.save(service)
                except StoreError:
                    pause = 5
                await trio.sleep(pause)


def _to_ours(entry: Entry, sent: int) -> int:
    # A pipe that polls as writable takes PIPE_BUF bytes without blocking. Its O_NONBLOCK is not ours to set.
    if not select.select([], [1 + entry.stream], [], 0)[1]:
        raise BlockingIOError
    return os.write(1 + entry.stream, entry.data[sent : sent + select.PIPE_BUF])


def _to_journal(journal: socket.socket, name: str, entry: Entry, sent: int) -> int:
    end = entry.data.find(b"\n", sent)
    line = entry.data[sent : end if end >= 0 else None]
    fields = f"SYSLOG_IDENTIFIER={name}\nPRIORITY=6\nINSTAR_JOB_ID={entry.number}\nINSTAR_SERVICE_INDEX={entry.index}\n"
    journal.sendto(fields.encode() + b"MESSAGE\n" + struct.pack("<Q", len(line)) + line + b"\n", JOURNAL)
    return len(line) + 1
