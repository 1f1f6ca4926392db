"""A daemon's process, from its imports to its exit."""

import functools
import gc
import logging
import os
import socket
import sys
from typing import NoReturn

import trio

from instar.text import printable
from instard import linux
from instard.api.doctor import diagnose
from instard.cgroups import systemd
from instard.cgroups.capacity import within
from instard.cgroups.trees import Tree, check_required, choose
from instard.config.sources import Sources
from instard.daemon.boot import Boot
from instard.daemon.exit import crash, exit_now
from instard.daemon.load import find_site, load
from instard.daemon.wiring import Daemon
from instard.errors import LoadError
from instard.front.signals import STOP
from instard.gpus.pool import GpuPool
from instard.handoff.incoming import check_compatible
from instard.handoff.link import Failed, Link, Offer
from instard.runner.keeper_code import KeeperCode
from instard.scheduler.queue import total_of, why_too_big
from instard.schedules import checks
from instard.stderr import say
from instard.store import DamagedStore, Store, set_aside

log = logging.getLogger(__name__)
_OBJECTS_PER_COLLECTION = 5000  # With the usual 700, most of the time for a large request goes to collections.
_PATIENCE_SECONDS = 120.0
_AFTER_DAMAGE = "restore a backup, or start again without it: running jobs are found, the queue and history are lost"


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        source = "daemon" if record.name.startswith("instard.") else record.name
        try:
            say(source, record.levelname.lower(), self.format(record))
        except Exception:
            self.handleError(record)


def main(boot: Boot) -> NoReturn:
    logging.basicConfig(handlers=[_Stderr()], format="%(message)s", level=logging.INFO)
    if boot.mode == "check":
        exit_now(_check(boot))
    trio.run(_live, boot)


def _check(boot: Boot) -> int:
    try:
        loaded = load(Sources(boot.config, boot.config_required), boot.state_dir)
        config, addresses = loaded.config, loaded.addresses
        site = find_site(config, boot.state_dir, KeeperCode(boot.state_dir).running_pid(), -1)
        backend, support = choose(loaded.backends, config.cgroup, site)
        check_required(config.cgroup, support)
    except LoadError as error:
        print(f"instard: {_shown(str(error))}", file=sys.stderr)
        return 1
    read = boot.config if boot.config in loaded.sources.files else f"no {boot.config}, so the defaults apply"
    lines = [("ok", "config", read), *(("ok", "plugin", name) for name in config.plugins)]
    lines += (("ok", "listen", f"{address} for {protocol}") for address, protocol in addresses.items())
    tree, gpus = Tree(backend, loaded.backends[backend].roots(site)), GpuPool(loaded.gpus, config.gpus.enforce)
    why_never = functools.partial(why_too_big, total_of(config.queue, within(site.cgroups), len(gpus)), {})
    findings = diagnose(config, tree, support, gpus, None)
    findings += checks.findings(loaded.schedules.values(), config.jobs, support, gpus, why_never)
    lines += ((each.level, each.subject, each.message) for each in findings)
    for level, subject, message in lines:
        print(f"{level:<8} {subject:<8} {printable(message)}")
    return int(any(level == "error" for level, _, _ in lines))


def _shown(message: str) -> str:
    return "\n".join(map(printable, message.rstrip().split("\n")))


async def _live(boot: Boot) -> NoReturn:
    link = Link(socket.socket(fileno=boot.link_fd)) if boot.mode == "candidate" else None
    try:
        async with trio.open_nursery() as nursery:
            try:
                daemon = await (_succeed(boot, link, nursery) if link else _begin(boot, nursery))
            except LoadError as error:
                if isinstance(error, DamagedStore) and not link:
                    log.error("cannot start: %s. It is now in %s; %s", error, set_aside(boot.state_dir), _AFTER_DAMAGE)
                elif link:
                    await link.send(Failed(error.reason, str(error).encode(errors="backslashreplace").decode()))
                else:
                    log.error("cannot start: %s", error)
                exit_now(os.EX_CONFIG)
            except ConnectionError as error:
                log.error("giving up, as the old daemon is gone: %s", error.strerror)
                exit_now(1)
            except Exception:
                crash()
            try:
                await daemon.serve()
            except Exception:
                crash()
            exit_now(0)
    except BaseException:
        crash()


async def _open_store(boot: Boot) -> Store:
    """A restart waits for a disk that cannot be written, as the front would soon give up."""
    while True:
        try:
            return Store(boot.state_dir)
        except LoadError as error:
            if boot.mode != "restart" or error.reason != "store" or isinstance(error, DamagedStore):
                raise
            log.error("%s; trying again", error)
        boot.tell_front("alive", within=_PATIENCE_SECONDS)
        await trio.sleep(1)


async def _begin(boot: Boot, nursery: trio.Nursery) -> Daemon:
    store = await _open_store(boot)
    with store.readable():
        if boot.mode == "start":
            store.check()
        # A restart loads the applied config, as the file on disk may hold a half-made edit.
        applied = None
        if boot.mode == "restart":
            applied = store.history.generation() if store.exists else 0
        daemon = await _assemble(boot, store.history.sources(applied) if applied else None, store, nursery)
        await daemon.start(applied)
    return daemon


async def _succeed(boot: Boot, link: Link, nursery: trio.Nursery) -> Daemon:
    offer, _ = await link.receive()
    assert isinstance(offer, Offer)
    check_compatible(offer, boot.front_protocol)
    store = Store(boot.state_dir)
    with store.readable():
        sources = None if offer.to is None else store.history.sources(offer.to)
        daemon = await _assemble(boot, sources, store, nursery)
        await daemon.succeed(link, offer)
    return daemon


async def _assemble(boot: Boot, sources: Sources | None, store: Store, nursery: trio.Nursery) -> Daemon:
    loaded = load(sources or Sources(boot.config, boot.config_required), boot.state_dir)
    logging.getLogger().setLevel(loaded.config.daemon.log_level.upper())
    systemd.allow_for([loaded.config.jobs.grace, *(service.grace for service in loaded.config.services.values())])
    daemon = Daemon(boot, loaded, store, nursery)
    gc.collect()
    linux.release_free_memory()
    gc.freeze()  # So that no collection walks all that we imported, least of all during a pause.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    gc.enable()
    nursery.start_soon(daemon.front.watch)
    await nursery.start(_receive_signals, daemon)
    return daemon


async def _receive_signals(daemon: Daemon, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
    with trio.open_signal_receiver(*STOP) as signals:
        task_status.started()
        async for _ in signals:
            daemon.front.beat()  # The front has just cut its patience short, in case we are stuck.
            daemon.stop.request()
