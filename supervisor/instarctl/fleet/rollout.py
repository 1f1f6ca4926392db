"""A reconfigure of many nodes: a dry run everywhere, one canary, then batches, and back at the first failure."""

import argparse
import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from typing import Any

from instar._places import xdg_dir
from instar.errors import CallError
from instarctl.fleet.nodes import Fleet, Replies, failures, fold, folded
from instarctl.node import describe_changes
from instarctl.output import VERDICT_UNKNOWN, Failure, UsageError, complain, lines, print_json

_STANDS = {
    "untouched": "untouched, on its earlier config",
    "unchanged": "nothing has changed",
    "would_change": "a reconfigure would change",
    "applied": "applied",
    "refused": "not reconfigured",
    "rolled_back": "rolled back, on its earlier config",
    "taken_back": "taken back to its earlier config",
    "stranded": "still on the new config, as it could not be taken back",
    "unknown": "unknown; see `instar history` there",
}


class _Journal:
    """Each node's earlier generation and its changes, kept until the end so a second run can undo the first."""

    def __init__(self, path: str) -> None:
        self._path = path

    def read(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError, ValueError), open(self._path) as file:
            return dict(json.load(file))
        return {}

    def write(self, generations: dict[str, Any]) -> None:
        with open(self._path + ".new", "w") as file:
            json.dump(generations, file)
        os.replace(self._path + ".new", self._path)

    def delete(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)


@contextlib.contextmanager
def _journal(nodes: list[str], options: argparse.Namespace) -> Iterator[_Journal]:
    folder = os.path.join(xdg_dir("XDG_STATE_HOME", "~/.local/state"), "rollouts")
    os.makedirs(folder, exist_ok=True)
    path = os.path.join(folder, hashlib.sha256(ascii((nodes, options.dir, options.socket)).encode()).hexdigest()[:16])
    with open(path + ".lock", "w") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise Failure("another reconfigure of these nodes is under way; wait for it") from None
        yield _Journal(path)


def reconfigure(fleet: Fleet, options: argparse.Namespace) -> int:
    if options.to is not None:
        raise UsageError("each node counts its own generations, so --to takes --host, not --nodelist")
    rollout = _Rollout(fleet, options)
    with _journal(fleet.nodes, options) as journal:
        try:
            is_good = rollout.run(journal)
        except KeyboardInterrupt:
            rollout.report()
            complain("interrupted; run the same command again to finish")
            return VERDICT_UNKNOWN
    rollout.report()
    if is_good:
        return 0
    if astray := rollout.having("unknown", "stranded", "applied"):
        complain(f"the reconfigure failed, and {fold(astray)} may not be on the earlier config")
        return VERDICT_UNKNOWN
    if not options.dry_run:
        complain(
            "the reconfigure failed, and no node runs the new config; the files on their disks are still the new ones"
        )
    return 1


class _Rollout:
    def __init__(self, fleet: Fleet, options: argparse.Namespace) -> None:
        self._fleet = fleet
        self._options = options
        self._nodes: dict[str, dict[str, Any]] = {
            node: {"state": "untouched", "generation": None, "changes": [], "error": None} for node in fleet.nodes
        }

    def having(self, *states: str) -> list[str]:
        return [node for node, known in self._nodes.items() if known["state"] in states]

    def _batches(self, nodes: list[str]) -> list[list[str]]:
        size = self._options.batch or max(len(self._fleet.nodes) // 4, 1)
        return [nodes[first : first + size] for first in range(0, len(nodes), size)]

    def _note(self, replies: Replies, success: str, refusal: str, silence: str) -> bool:
        for node, reply in replies.items():
            known = self._nodes[node]
            if isinstance(reply, CallError):
                known.update(state=refusal if reply.name else silence, error=str(reply))
                known["generation"] = reply.parameters.get("generation")
            else:
                known.update(state=success, generation=reply["generation"], changes=reply["changes"])
        return not failures(replies)

    def run(self, journal: _Journal) -> bool:
        fleet, options = self._fleet, self._options
        replies = fleet.call(fleet.nodes, "Reconfigure", "dry run", dryRun=True)
        is_good = self._note(replies, "untouched", "refused", "refused")
        if options.dry_run:
            for node in self.having("untouched"):
                known = self._nodes[node]
                known["state"] = "would_change" if known["changes"] else "unchanged"
            return is_good
        earlier = self._still_true(journal.read())
        base: dict[str, Any] = {}
        todo = []
        for node, known in self._nodes.items():
            if node in earlier:
                base[node] = earlier[node]
                known["state"] = "applied" if known["generation"] else "unknown"
            else:
                base[node] = (known["generation"], known["changes"])
            if known["changes"] or (known["state"] == "untouched" and not options.if_changed):
                todo.append(node)
            elif known["state"] == "untouched":
                known["state"] = "unchanged"
        if not is_good:
            return False
        journal.write(base)
        is_good = self._apply(todo)
        if not is_good:
            self._take_back(base)
        if not self.having("unknown", "stranded"):
            journal.delete()
        return is_good

    def _still_true(self, earlier: dict[str, Any]) -> dict[str, Any]:
        """The entries of the nodes that an interrupted run has changed, or may have, and nobody has touched since."""
        moved = [node for node, (before, _) in earlier.items() if self._nodes[node]["generation"] == before + 1]
        ours = [node for node in earlier if self._nodes[node]["generation"] is None]
        for node, reply in self._fleet.call(moved, "History", "checking", limit=20).items():
            if isinstance(reply, CallError):
                raise Failure(f"cannot tell what an interrupted run did to {node}: {reply}")
            applied = [each["changes"] for each in reply["attempts"] if each["verdict"] == "applied"]
            if applied and applied[-1] == earlier[node][1]:
                ours.append(node)
        if ours:
            complain(f"an interrupted reconfigure has reached {fold(ours)}, or may have; going on from there")
        return {node: earlier[node] for node in ours}

    def _apply(self, nodes: list[str]) -> bool:
        batches = [nodes[:1], *self._batches(nodes[1:])]
        for number, batch in enumerate(batches):
            was_applied = set(self.having("applied"))
            for node in batch:
                self._nodes[node]["state"] = "unknown"
            label = f"batch {number} of {len(batches) - 1}" if number else "canary"
            replies = self._fleet.call(batch, "Reconfigure", label, probationSeconds=self._options.probation)
            if not self._note(replies, "applied", "rolled_back", "unknown"):
                for node in was_applied & set(batch):  # The node keeps the config that the interrupted run gave it.
                    self._nodes[node]["state"] = "applied"
                return False
        return True

    def _take_back(self, base: dict[str, Any]) -> None:
        """Includes nodes with an unknown verdict. There our call waits for it, and does nothing after a rollback."""
        for batch in self._batches(self.having("applied", "unknown")):
            calls = {
                node: {"to": base[node][0], "ifChanged": True, "probationSeconds": self._options.probation}
                for node in batch
            }
            replies = self._fleet.call_each(calls, "Reconfigure", "taking back")
            silent = self.having("unknown")
            for node in set(silent) & set(batch):
                reply = replies[node]
                if not isinstance(reply, CallError) and not reply["applied"]:
                    del replies[node]  # The first call may yet arrive.
            self._note(replies, "taken_back", "stranded", "unknown")

    def report(self) -> None:
        if self._options.json:
            print_json(self._nodes)
            return
        texts = {}
        for node, known in self._nodes.items():
            said = [_STANDS[known["state"]]]
            if known["state"] in ("applied", "would_change"):
                said += describe_changes(known["changes"])
            if error := lines(known["error"] or ""):
                said.append(error)
            texts[node] = "\n".join(said)
        print("\n".join(folded(texts)), flush=True)
