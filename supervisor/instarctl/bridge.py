"""What runs on the far side of ssh: bridge for one node, and relay for a fan-out."""

from __future__ import annotations

import argparse
import base64
import contextlib
import json
import os
import select
import socket
import sys
import threading

from instar._channel import Channel
from instar._exchange import HUNG_UP
from instar._stdio import write_all
from instar.errors import CallError, ConnectionLost, NoDaemon
from instarctl.main import main
from instarctl.output import UsageError, print_json, print_refusal


def bridge(channel: Channel, options: argparse.Namespace) -> None:
    try:
        sock = channel.connect()
    except OSError as error:
        raise NoDaemon(f"no daemon at {channel.path}: {error.strerror}") from None
    input_ended = threading.Event()
    threading.Thread(target=_upstream, args=(sock, input_ended), daemon=True).start()
    _exit_with_reader()
    has_answered = False
    with contextlib.suppress(ConnectionResetError):
        while data := sock.recv(1 << 18):
            write_all(1, data)
            has_answered = True
    if not has_answered and not input_ended.is_set():  # Or the client could not tell this from a failure of ssh.
        raise ConnectionLost(HUNG_UP)


def _upstream(sock: socket.socket, input_ended: threading.Event) -> None:
    with contextlib.suppress(OSError):
        while select.select([0], [], []) and (data := os.read(0, 1 << 18)):
            sock.sendall(data)
        input_ended.set()
        sock.shutdown(socket.SHUT_WR)  # The daemon still answers the calls that it has received.


def _exit_with_reader() -> None:
    """Without this, a quiet stream would keep us running for ever after ssh has gone."""

    def watch(timeout: int | None = None) -> None:
        poll = select.poll()
        poll.register(1, 0)
        if poll.poll(timeout):
            os._exit(1)

    watch(0)  # A call whose caller has given up must not begin.
    threading.Thread(target=watch, daemon=True).start()


def relay_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("request", nargs="?", help="JSON in base64; by default it is read from stdin")


def relay(channel: Channel, options: argparse.Namespace) -> int:
    """A request has the `arguments` of a command, or a `method` and its `parameters`. No shell sees them."""
    try:
        request = json.loads(base64.b64decode(options.request or sys.stdin.readline()))
    except ValueError:
        raise UsageError("this is for instar --nodelist") from None
    _exit_with_reader()
    if "arguments" in request:
        return main(request["arguments"], is_relayed=True)
    try:
        reply = channel.call(request["method"], **request["parameters"])
        reply.get("job", {}).pop("nodes", None)  # The caller knows them, and every node would repeat them.
        print_json({"parameters": reply})
    except CallError as error:
        print_refusal(error)
    return 0
