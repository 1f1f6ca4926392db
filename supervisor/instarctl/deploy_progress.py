"""A progress bar for a call that deploys services."""

from __future__ import annotations

import argparse
import contextlib
import sys

from instar.errors import InstarError
from instarctl.output import Progress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from typing import Any

    from instar._channel import Channel

_POLL_SECONDS = 0.25


@contextlib.contextmanager
def deploy_progress(channel: Channel, options: argparse.Namespace, names: Sequence[str] = ()) -> Iterator[None]:
    """Of these services, or of all. The call occupies its connection, so a thread asks on another."""
    if options.json or not sys.stderr.isatty():
        yield
        return
    import threading

    is_over, drawing = threading.Event(), threading.Lock()

    def watch(progress: Progress) -> None:
        # Whatever goes wrong here must not touch the call, which tells of its own troubles.
        with contextlib.suppress(InstarError, OSError), contextlib.closing(_beside(channel, options)) as own:
            while not is_over.wait(_POLL_SECONDS):
                services = own.call("ListServices")["services"]
                ours = [service for service in services if not names or service["name"] in names]
                deploying = [service for service in ours if service["state"] == "deploying"]
                with drawing:
                    if deploying and not is_over.is_set():
                        progress.show(*_describe(deploying))

    with Progress() as progress:
        with contextlib.suppress(RuntimeError):  # At a limit on processes or memory, the call does without a bar.
            threading.Thread(target=watch, args=(progress,), daemon=True).start()
        try:
            yield
        finally:
            with drawing:  # The thread is not joined, as it may be waiting for the daemon.
                is_over.set()


def _beside(channel: Channel, options: argparse.Namespace) -> Channel:
    if not options.host:
        return channel.another()
    from instar._channel import Channel
    from instar._ssh import Remote, forbid_prompts

    forbid_prompts()
    return Channel(Remote(options.host, options.socket, options.dir))


def _describe(services: list[dict[str, Any]]) -> tuple[int, int, str]:
    counts = [service.get("deploy") or service for service in services]  # An older daemon counts old instances too.
    details = [service["name"] + (f" ({service['reason']})" if service["reason"] else "") for service in services]
    ready = sum(min(each["ready"], each["wanted"]) for each in counts)
    return ready, sum(each["wanted"] for each in counts), f"ready; deploying {', '.join(details)}"
