"""Puts one generation together, from the lowest layer up. Each object is given only what it uses."""

import contextlib
import functools
import logging
import sys

import trio
from prometheus_client import ProcessCollector
from prometheus_client.core import GaugeMetricFamily

from instar import messages as m
from instar._exchange import INTERFACE
from instard import linux
from instard.api import draining, feeds, parts, pruning, schedules, usage
from instard.api.control import Control
from instard.api.health import Health
from instard.api.intake import Intake
from instard.api.interface import interface
from instard.api.load import LoadMethod
from instard.api.names import Names
from instard.api.overview import About, Overview
from instard.api.queries import Queries
from instard.api.queueing import Queueing
from instard.api.rerunning import Rerunning
from instard.api.services import ServiceMethods
from instard.api.streams import StreamMethods
from instard.api.submission import Submission
from instard.api.suspending import Suspending
from instard.cgroups.site import instance_name
from instard.cgroups.trees import Trees
from instard.daemon import losses
from instard.daemon.boot import Boot
from instard.daemon.candidate import Preflight, Probation
from instard.daemon.cgroup_setup import CgroupSetup
from instard.daemon.front_link import Front
from instard.daemon.front_upkeep import FrontUpgrade, InstanceFiles
from instard.daemon.generation import Generation
from instard.daemon.hardware import Hardware
from instard.daemon.load import Loaded
from instard.daemon.loop import Loop
from instard.daemon.serve import Reconfigurer, Tidier
from instard.daemon.shutdown import Shutdown, WorkEnder
from instard.daemon.stand_in import StandIn
from instard.daemon.start import Starter
from instard.daemon.stop import Stop
from instard.daemon.writer import Writer
from instard.gpus.pool import GpuPool
from instard.handoff.cargo import Cargo
from instard.handoff.incoming import Incoming
from instard.handoff.link import Link, Offer
from instard.handoff.outgoing import Outgoing, Terms
from instard.handoff.requests import Requests, Wish
from instard.http import collectors
from instard.http.endpoint import Http
from instard.jobs.changes import Jobs
from instard.jobs.loop import JobLoop
from instard.jobs.retention import Retention
from instard.jobs.room import Room
from instard.metrics.registry import Registry
from instard.plugins.host import PluginHost
from instard.rpc.access import Gate
from instard.rpc.calls import Call, Handler, Interface, Method
from instard.rpc.connection import WireProtocol
from instard.rpc.listeners import Listeners
from instard.rpc.server import Server
from instard.rpc.varlink import FewMethods, Varlink
from instard.runner.actions import Runner
from instard.runner.disk import log_caps
from instard.runner.groups import Groups
from instard.runner.keeper import Keeper
from instard.runner.keeper_code import KeeperCode
from instard.runner.launches import Launches
from instard.runner.scripts import Scripts
from instard.runner.streams import Streams
from instard.scheduler.loop import Scheduler
from instard.scheduler.queue import Queue
from instard.scheduler.reservations import Reservations
from instard.schedules.loop import Schedules
from instard.services.deploys import Deploys
from instard.services.env_files import EnvFiles
from instard.services.forwarder import Forwarder
from instard.services.instances import Instances
from instard.services.loop import ServiceLoop
from instard.services.metrics import ServiceMetrics
from instard.services.probes import Probes
from instard.services.proxy_files import ProxyFiles
from instard.services.sockets import Sockets
from instard.services.spawner import Spawner
from instard.services.steering import Steering
from instard.services.unused import UnusedSockets
from instard.services.view import View
from instard.services.watchers import Watchers
from instard.store import Store, StoreError
from instard.store.schema import READER

log = logging.getLogger(__name__)


class Daemon:
    """Only `main` has one, and it can only start it, let it succeed another, and let it serve."""

    def __init__(self, boot: Boot, loaded: Loaded, store: Store, nursery: trio.Nursery) -> None:
        self._boot = boot
        self._loaded = loaded
        self._store = store
        self._nursery = nursery
        self.front = Front(boot, loaded.config.daemon.watchdog)
        self._front_upgrade = FrontUpgrade(boot)
        self.stop = Stop(store.notifier)
        self._gate = Gate(loaded.config.access, loaded.config.rpc, linux.raise_fd_limit())
        self._wire_jobs()
        self._wire_services()
        self._wire_server()
        self._wire_loop()
        self._wire_metrics()
        self._wire_stand_in()

    def _wire_jobs(self) -> None:
        loaded, config, store = self._loaded, self._loaded.config, self._store
        scope = instance_name(store.state_dir) if config.cgroup.systemd_scope else None
        self._keeper = keeper = Keeper(KeeperCode(store.state_dir), scope, store.notifier, loaded.registry)
        self._trees = trees = Trees(loaded.backends, config.cgroup, store)
        self._cgroups = CgroupSetup(config, trees, keeper, store, self._boot.front_pid)
        pool, groups = GpuPool(loaded.gpus, config.gpus.enforce), Groups(trees, store)
        launches = Launches(config.jobs, store, groups, pool, keeper, Scripts(self._boot.run_dir))
        self._runner = Runner(keeper, groups, launches, loaded.registry)
        self._streams = Streams(store.state_dir, keeper, store.notifier)
        self._jobs = Jobs(store, self._runner, config, loaded.hooks)
        self._job_loop = JobLoop(store, self._jobs, self._runner, config.jobs.grace)
        self._room = Room(store, config.store, self._gate.is_admin)
        self._retention = Retention(store, config.retention, self._room)
        self._health = Health(store, config.store, keeper)
        keeper.log_caps = functools.partial(log_caps, store.state_dir, config.store)
        store.sync(config.store.sync)
        self._queue = Queue(
            store, config.queue, Reservations(store, pool), keeper.slots, trees.capacity, loaded.prolog_seconds
        )
        self._scheduler = Scheduler(store, self._jobs, self._queue, self._runner, config.jobs)
        self._schedules = Schedules(loaded.schedules, store, self._jobs, self._queue, config.jobs)

    def _wire_services(self) -> None:
        loaded, store, keeper = self._loaded, self._store, self._keeper
        self._sockets = sockets = Sockets(keeper)
        files = ProxyFiles(store.state_dir, loaded.config.daemon.haproxy)
        spawner = Spawner(store, self._jobs, self._scheduler, sockets, files)
        instances = Instances(store, self._jobs, spawner, self._runner)
        self._deploys = Deploys(store, self._queue.reservations, loaded.hook_seconds)
        probes = Probes(self._runner, store.notifier, store.state_dir)
        steering, unused = Steering(store, instances, files), UnusedSockets(store, sockets, self._runner.groups)
        watchers = Watchers(store, probes, Forwarder(store, self._streams), steering, unused)
        self._env_files = EnvFiles(loaded.config.services, loaded.sources, store.notifier)
        self._view = View(store.jobs, self._env_files)
        loaded.registry.add_collector(ServiceMetrics(store, self._runner.groups, steering).collect)
        self._services = ServiceLoop(store, instances, self._deploys, watchers, sockets)
        self._services.on_essential_end = lambda status: self.stop.request(status=status)
        keeper.listeners = [sockets, self._cgroups, self._job_loop, probes, self._streams, self._services]
        self._generation = Generation(loaded, store, self._cgroups, self._deploys, self._schedules)
        self._hardware = Hardware(loaded, self._queue.reservations.pool, self._trees, store, self._services.review_all)

    def _wire_server(self) -> None:
        loaded, config, store, registry = self._loaded, self._loaded.config, self._store, self._loaded.registry
        self._intake = Intake(store.notifier)
        self._schedules.may_submit = self._intake.takes
        self._requests = Requests(store, self._boot.hangup_fd)
        self._listeners = Listeners(loaded.addresses)
        self._plugins = PluginHost(loaded.offers, store, self._listeners, registry, config.reconfigure.plugin_grace)
        gate = self._gate
        self._varlink = varlink = Varlink(gate, store, registry)
        for each in (self._interface(), *self._plugins.interfaces()):
            varlink.add(each)
        protocols: dict[str, WireProtocol] = {"varlink": varlink, "http": Http(registry)}
        self._server = Server(self._listeners, protocols, store.notifier, gate, registry)

    def _interface(self) -> Interface:
        config, store, jobs, queue = self._loaded.config, self._store, self._jobs, self._queue
        addresses, front_pid = self._loaded.addresses, self._boot.front_pid
        about = About(config, addresses, front_pid, self._front_upgrade, self._view, self._schedules, self._plugins)
        self._overview = overview = Overview(about, store, queue, self._trees, self._keeper, self._health)
        submission = Submission(
            config, store, jobs, self._scheduler, self._intake, self._room, self._plugins.can_notify
        )
        queries = Queries(store, self._runner.groups, queue)
        control = Control(config.jobs, store, jobs, queue, self._runner.groups)
        suspending = Suspending(store, jobs, queue, config.jobs.vote_ttl)
        queueing = Queueing(config.jobs, store, jobs, queue, self._intake)
        streams = StreamMethods(store, self._streams, self._keeper)
        services = ServiceMethods(store, self._deploys, self._intake, self._view)
        with_fresh_hardware, with_fresh_env = self._hardware.check_before, self._env_files.check_before
        handlers: dict[str, Handler] = {
            "Status": with_fresh_hardware(overview.status),
            "Doctor": with_fresh_env(with_fresh_hardware(overview.doctor)),
            "Submit": with_fresh_hardware(submission.submit),
            "Release": functools.partial(parts.release, store, jobs),
            "GetJob": queries.get_job,
            "ListJobs": queries.list_jobs,
            "ListProcesses": queries.list_processes,
            "Wait": queries.wait,
            "Cancel": control.cancel,
            "Hold": queueing.hold,
            "Unhold": queueing.unhold,
            "Requeue": queueing.requeue,
            "Rerun": with_fresh_hardware(Rerunning(config.jobs, store, submission).rerun),
            "ListRuns": queries.list_runs,
            "ListSchedules": functools.partial(schedules.list_schedules, self._schedules),
            "StartSchedule": functools.partial(schedules.start, store, self._schedules, self._intake),
            "Signal": control.signal,
            "Update": with_fresh_hardware(control.update),
            "Prune": functools.partial(pruning.prune, store),
            "Suspend": suspending.suspend,
            "Resume": suspending.resume,
            "VoteResume": suspending.vote,
            "Logs": streams.read,
            "Input": streams.write,
            "Drain": functools.partial(draining.drain, store, queue),
            "Undrain": functools.partial(draining.undrain, store, queue),
            "ListServices": with_fresh_env(services.list_services),
            "StartServices": with_fresh_env(services.start),
            "StopServices": services.stop,
            "RestartServices": with_fresh_env(services.restart),
            "RollbackServices": services.rollback,
            "AbortDeploy": services.abort,
            "ListReleases": services.list_releases,
            "ScaleService": services.scale,
            "GetUsage": functools.partial(usage.get_usage, store),
            "GetLoad": with_fresh_hardware(LoadMethod(store, queue.reservations).get_load),
            "Events": functools.partial(feeds.events, store),
            "History": functools.partial(feeds.history, store),
            "Metrics": self._metrics,
            "Reconfigure": self._requests.reconfigure,
            "Shutdown": self.stop.shutdown,
        }
        return interface(handlers, Names(store, streams))

    def _metrics(self, call: Call, request: m.Nothing) -> m.Metrics:
        return m.Metrics(self._loaded.registry.render().decode())

    def _wire_stand_in(self) -> None:
        handlers: dict[str, Handler] = {
            "Status": self._overview.status,
            "Doctor": self._overview.doctor_aside,
            "Metrics": self._metrics,
        }
        varlink = FewMethods(self._gate, self._store, Registry())
        varlink.add(Interface(INTERFACE, "", {name: Method(m.Nothing, each) for name, each in handlers.items()}))
        stand_in = StandIn(self._store, self._server, self.front.beat)
        stand_in.protocols = {"varlink": varlink, "http": Http(self._loaded.registry)}
        self._health.stalled_for = stand_in.stalled_for
        stand_in.start()

    def _wire_loop(self) -> None:
        scheduled = [self._schedules] if self._schedules.planned else []
        workers = [self._job_loop, self._hardware, self._services, *scheduled, self._scheduler, self._retention]
        loop = Loop(self._store, self._server, self._varlink, workers)
        self._store.upkeep.on_loss = functools.partial(losses.go_on, self._store, self._keeper, self._server)
        loop.after_turn = self._keeper.flush
        self._writer = Writer(self._nursery, self._store, self.front, loop, self._keeper, self._plugins)
        self._cargo = Cargo(self._listeners, self._server, self._sockets, self._trees, self._loaded.registry)

    def _wire_metrics(self) -> None:
        registry, server = self._loaded.registry, self._server
        registry.add_collector(functools.partial(collectors.collect, self._store, list(self._loaded.config.plugins)))
        registry.add_collector(lambda: [GaugeMetricFamily("instar_connections", "Open connections.", len(server))])
        registry.add_collector(functools.partial(collectors.collect_queue, self._queue))
        help = "Unfinished requests and unread replies."
        registry.add_collector(lambda: [GaugeMetricFamily("instar_buffered_bytes", help, server.buffers.total)])
        registry.add_collector(self._health.collect)
        registry.add_collector(ProcessCollector(registry=None).collect)

    async def start(self, loaded_generation: int | None) -> None:
        starter = Starter(self._generation, self._writer, self._cgroups, self._listeners)
        await starter.start(self._boot, self.stop, loaded_generation)
        self.front.serving()
        where = f"{self._boot.run_dir}/instar.sock, with cgroup backend {self._trees.current.backend}"
        log.info("generation %d serves on %s", self._store.history.generation(), where)

    async def succeed(self, link: Link, offer: Offer) -> None:
        preflight = Preflight(
            self._generation, self._cgroups, self._keeper, self._queue, self._sockets, self._front_upgrade
        )
        probation = Probation(self._generation, self._cgroups, self._keeper, self._queue, self._services)
        incoming = Incoming(self._cargo, self._writer, self.front, preflight, probation)
        self._requests.withholds_verdicts = True
        self._intake.defer_new_features(offer.reader < READER)
        self.stop.on_request = incoming.interrupt
        if self.stop.is_requested:
            incoming.interrupt()
        await incoming.run(link, offer)
        self._intake.defer_new_features(False)

    async def serve(self) -> None:
        """Returns when this process should exit."""
        self._boot.reopen_logs()  # The daemon before us may not have, and we could not while we loaded.
        tidier = Tidier(self._server, self._retention, self._plugins, self._cgroups, self._keeper, self._front_upgrade)
        await tidier.run(self.stop, self._nursery)
        with contextlib.suppress(StoreError):
            self._runner.launches.scripts.keep_only(self._store.jobs.is_unfinished)
        files = InstanceFiles(self._boot, self._server, self._store)
        reconfigurer = Reconfigurer(
            self._requests, self._deploys, self._server, self._intake, files, self._begin_handoff
        )
        if await reconfigurer.run(self.stop):
            return
        why = "the daemon is shutting down"
        self._intake.close(why)
        self._queue.pause(why)
        work = WorkEnder(self._loaded, self._store, self._jobs, self._job_loop, self._services)
        await Shutdown(work, self._writer, self._keeper, self._cgroups, self._server).run(self.stop, self.front)

    def _begin_handoff(self, wish: Wish) -> Outgoing:
        boot = self._boot
        boot.reopen_logs()
        command, timeout = [boot.python, *sys.orig_argv[1:]], self._loaded.config.reconfigure.timeout
        terms = Terms(command, [boot.front_fd, boot.hangup_fd], timeout, self._keeper.info)
        return Outgoing(wish, terms, self._requests, self._cargo, self._writer)
