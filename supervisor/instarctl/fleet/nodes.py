"""A set of nodes, and asking them all through ClusterShell."""

import base64
import configparser
import json
import logging
import math
import os
import re
import resource
import select
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ClusterShell.Defaults import config_paths
from ClusterShell.Event import EventHandler
from ClusterShell.NodeSet import NodeSet, NodeSetException
from ClusterShell.NodeUtils import GroupResolverError, GroupSourceError
from ClusterShell.Propagation import RouteResolvingError
from ClusterShell.Task import TimeoutError as TaskTimeout
from ClusterShell.Task import task_self
from ClusterShell.Topology import TopologyError

from instar._channel import ReaderGone
from instar._ssh import SSH_OPTIONS, check_node, explain, remote_command
from instar._units import format_duration
from instar.errors import CallError
from instarctl.output import Failure, Progress, UsageError, piped_stdout

MAX_NODES = 100_000
SSH_FAILED = 255
_GATEWAY_SECONDS = 15.0
logging.getLogger("ClusterShell").addHandler(logging.NullHandler())


def expand(pattern: str) -> list[str]:
    """The names of the nodes in ClusterShell's order, which gives the ranks."""
    size = 0
    # We count the nodes ourselves, since ClusterShell would expand a huge range before we could refuse it.
    for term in re.split(r"[,!&^](?![^\[]*\])", pattern):
        brackets = (re.findall(r"(\d{1,18})\d*(?:-(\d{1,18}))?", each) for each in re.findall(r"\[([^\]]*)", term))
        size += math.prod(sum(abs(int(last or first) - int(first)) + 1 for first, last in each) for each in brackets)
    try:
        if size > MAX_NODES:
            raise ValueError(f"it has more than {MAX_NODES} nodes")
        names = [check_node(name) for name in NodeSet(pattern)]
        if not names:
            raise ValueError("it has no node; is the group in ClusterShell's groups.conf?")
    except GroupResolverError as error:
        raise UsageError(f"ClusterShell's groups.conf has no usable source for {pattern[:100]!r}: {error}") from None
    except (ValueError, NodeSetException, GroupSourceError) as error:
        raise UsageError(f"cannot use the node list {pattern[:100]!r}: {error}") from None
    return names


def fold(names: Iterable[str]) -> str:
    return str(NodeSet.fromlist(list(names)))


@dataclass
class Answer:
    status: int | None = None  # None if the node gave none.
    out: list[bytes] = field(default_factory=list)
    err: list[bytes] = field(default_factory=list)
    silence: str = "no answer: its gateway failed or hangs"

    @property
    def problem(self) -> str:
        said = explain(b"\n".join(self.err).decode(errors="replace").replace("\r", "").strip()).removeprefix("instar: ")
        if self.status == SSH_FAILED and not self.out:
            return f"unreachable: {said or 'ssh failed without a word; see INSTAR_SSH'}"
        if self.status is None:
            return self.silence
        if said:
            return said
        return f"exited with {self.status}" if self.status else ""

    def reply(self) -> dict[str, Any] | CallError:
        """An error with no name means that the call may have run."""
        try:
            frame = json.loads(self.out[-1])  # A login script may have printed before it.
            return CallError(frame["error"], frame["parameters"]) if "error" in frame else dict(frame["parameters"])
        except (IndexError, ValueError, TypeError, KeyError):
            return CallError("", {"message": self.problem or "its answer is not instar's"})


Replies = dict[str, dict[str, Any] | CallError]


class _Later(EventHandler):  # type: ignore[misc]
    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__()
        self._action = action

    def ev_timer(self, timer: Any) -> None:
        self._action()


def _check_reader() -> None:
    watched = select.poll()
    watched.register(1, 0)
    if watched.poll(0):
        raise ReaderGone


class _Collector(EventHandler):  # type: ignore[misc]
    def __init__(self, nodes: Iterable[str], progress: Callable[[int, int], None]) -> None:
        super().__init__()
        self.answers = {node: Answer() for node in nodes}
        self.on_line: Callable[[str, bytes, bool], None] | None = None
        self.stdin = b""
        self.write_error: OSError | None = None
        self._progress = progress
        self._done = 0

    def _ev_routing(self, worker: Any, event: dict[str, Any]) -> None:
        """When a gateway is down, ClusterShell sends the command through another, but not its stdin."""
        if self.stdin:
            worker.task.timer(0.001, _Later(lambda: worker.write(self.stdin)))

    def ev_read(self, worker: Any, node: str, sname: str, msg: bytes) -> None:
        if (answer := self.answers.get(str(node))) is None:  # The line is from a gateway, not from a node.
            for each in self.answers.values():
                each.silence = f"no answer: its gateway {node} failed: {msg.decode(errors='replace').strip()}"
        elif self.on_line:
            try:
                self.on_line(str(node), msg, sname == "stderr")
            except OSError as error:
                self.write_error = error
                raise
        elif sname == "stderr":
            answer.err.append(msg)
        else:
            answer.out.append(msg)

    def ev_hup(self, worker: Any, node: str, rc: int) -> None:
        self.answers[str(node)].status = rc
        self._done += 1
        self._progress(self._done, len(self.answers))


class Fleet:
    def __init__(self, nodes: list[str], timeout: float | None, socket: str | None, folder: str | None) -> None:
        self.nodes = nodes
        self.timeout = timeout
        self._command = remote_command("relay", socket, folder)
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 20), hard))
        self._task = task = task_self()
        for name in ("stdout_msgtree", "stderr_msgtree"):
            task.set_default(name, False)
        clush = configparser.RawConfigParser()
        try:
            clush.read(config_paths("clush.conf"))
            task.set_info("fanout", max(clush.getint("Main", "fanout", fallback=task.info("fanout")), 1))
        except (configparser.Error, ValueError) as error:
            raise Failure(f"cannot read clush.conf: {error}") from None
        for name in ("ssh_user", "ssh_path", "ssh_options"):
            task.set_info(name, clush.get("Main", name, fallback=task.info(name)))
        task.set_info("ssh_path", os.environ.get("INSTAR_SSH") or task.info("ssh_path"))
        task.set_info("ssh_options", f"{task.info('ssh_options') or ''} {shlex.join(SSH_OPTIONS)}")

    def run(self, arguments: list[str], on_line: Callable[[str, bytes, bool], None] | None) -> dict[str, Answer]:
        if self.timeout is None:  # The command may never end, so no node may wait for another's turn.
            self._task.set_info("fanout", len(self.nodes))
        return self._ask(dict.fromkeys(self.nodes, _encode({"arguments": arguments})), "", on_line)

    def call(self, nodes: Iterable[str], method: str, label: str, /, **parameters: Any) -> Replies:
        request = _encode({"method": method, "parameters": parameters})
        return {node: answer.reply() for node, answer in self._ask(dict.fromkeys(nodes, request), label).items()}

    def call_each(self, parameters: Mapping[str, dict[str, Any]], method: str, label: str) -> Replies:
        """The parameters travel on command lines, so they must hold no secret."""
        requests = {node: _encode({"method": method, "parameters": each}) for node, each in parameters.items()}
        return {node: answer.reply() for node, answer in self._ask(requests, label).items()}

    def _ask(
        self, requests: Mapping[str, str], label: str, on_line: Callable[[str, bytes, bool], None] | None = None
    ) -> dict[str, Answer]:
        groups: dict[str, list[str]] = {}
        for node, request in requests.items():
            groups.setdefault(request, []).append(node)
        with Progress() as progress:
            collector = _Collector(requests, lambda done, total: None if on_line else progress.show(done, total, label))
            collector.on_line = on_line
            if not groups:
                return {}
            if not on_line:
                progress.show(0, len(requests), label)
            try:
                for request, nodes in groups.items():
                    # A gateway passes stdin to its latest command alone, so only a lone request can go there.
                    command = self._command if len(groups) == 1 else f"{self._command} {request}"
                    options = {"handler": collector, "stderr": True, "timeout": self.timeout}
                    worker = self._task.shell(command, nodes=NodeSet.fromlist(nodes), **options)
                    if len(groups) == 1:
                        collector.stdin = request.encode() + b"\n"
                        worker.write(collector.stdin)
                if on_line and piped_stdout():
                    self._task.timer(1.0, _Later(_check_reader), interval=1.0, autoclose=True)
                # A gateway enforces the time-out of the nodes behind it. It may hang, so we have a limit of our own.
                waves = math.ceil(len(requests) / self._task.info("fanout"))
                limit = self.timeout * waves + _GATEWAY_SECONDS if self.timeout else None
                self._task.resume(timeout=limit)
            except TaskTimeout:
                self._task.abort()
            except (BrokenPipeError, ReaderGone, KeyboardInterrupt):
                self._task.abort()  # Otherwise its ssh processes would outlive us.
                raise
            except RouteResolvingError as error:
                self._task.abort()
                for answer in collector.answers.values():
                    answer.silence += f" ({error})"
            except TopologyError as error:
                raise Failure(f"cannot use ClusterShell's topology.conf: {error}") from None
            except (OSError, ValueError) as error:
                self._task.abort()
                if error is collector.write_error:
                    raise
                raise Failure(f"cannot reach the nodes: {error}") from None
        for node in self._task.iter_keys_timeout():
            answer = collector.answers[str(node)]
            answer.silence = f"no answer within {format_duration(self.timeout or 0)}; see --node-timeout"
        return collector.answers


def _encode(request: dict[str, Any]) -> str:
    return base64.b64encode(json.dumps(request).encode()).decode()


def failures(replies: Replies) -> dict[str, str]:
    return {node: str(reply) for node, reply in replies.items() if isinstance(reply, CallError)}


def folded(texts: Mapping[str, str]) -> list[str]:
    """Each distinct text once, under the nodes that gave it."""
    groups: dict[str, list[str]] = {}
    for node, text in texts.items():
        if text:  # ssh names the node in its errors, which would keep them apart.
            groups.setdefault(re.sub(rf"(?<=host)(name)? {re.escape(node)}\b", r"\1", text), []).append(node)
    blocks = (fold(nodes) + (":\n" if "\n" in text else ": ") + text for text, nodes in groups.items())
    return [block.replace("\n", "\n  ") for block in blocks]
