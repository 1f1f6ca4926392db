"""Each message is sent by a process of its own, `courier.py`.

Apprise blocks, and is larger than the daemon, so it stays out of it. A courier also outlives the daemon that started
it. It holds a lock on a receipt and writes the outcome there, so a handoff or a crash neither loses nor repeats a
message.
"""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

import msgspec

from instard.plugin import SetupError
from instard.plugins.notify.news import Message
from instard.plugins.notify.routes import Address

OK = "ok"
_SECONDS = 60
_BLANK = b" " * 128  # Room for the outcome, should the disk fill up meanwhile.
_PROBLEMS = {
    "unreadable": "Apprise cannot use {}. It has its own schemes, such as json:// for a webhook and mailto:// for SMTP",
    "several": "{} has several recipients; give each a URL of its own",
}


class Senders:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._command = [sys.executable, "-P", "-c", Path(__file__).with_name("courier.py").read_text()]
        self._children: list[subprocess.Popen[bytes]] = []

    def check(self, addresses: list[Address]) -> None:
        order = msgspec.json.encode({"seconds": _SECONDS, "urls": [each.url for each in addresses]})
        answer = subprocess.run(self._command, input=order, capture_output=True, cwd="/").stdout.decode()
        problem, _, position = answer.partition(" ")
        if problem in _PROBLEMS:
            raise SetupError(_PROBLEMS[problem].format(addresses[int(position)].place))
        if answer != OK:
            raise SetupError(f"its URLs cannot be checked: {answer or 'Apprise did not answer'}; reinstall Apprise")

    def start(self, name: str, address: Address, message: Message) -> None:
        with open(os.memfd_create("order"), "w+b") as order, self._receipt(name).open("wb") as receipt:
            order.write(msgspec.json.encode({"seconds": _SECONDS, "url": address.url, "message": message}))
            order.seek(0)
            receipt.write(_BLANK)
            receipt.seek(0)
            fcntl.flock(receipt, fcntl.LOCK_EX)
            self._children.append(
                subprocess.Popen(
                    self._command,
                    stdin=order,
                    stdout=receipt,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    start_new_session=True,
                )
            )

    def outcome(self, name: str) -> str | None:
        """`OK`, or why not. It is None while the courier runs."""
        try:
            with self._receipt(name).open("rb") as receipt:
                fcntl.flock(receipt, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return receipt.read().decode(errors="replace").strip() or f"it took over {_SECONDS} s, or was cut short"
        except BlockingIOError:
            return None
        except FileNotFoundError:
            return "it was cut short"

    def forget(self, name: str) -> None:
        self._receipt(name).unlink(missing_ok=True)

    def reap(self) -> bool:
        """Returns whether any of our own are left."""
        self._children = [child for child in self._children if child.poll() is None]
        return bool(self._children)

    def _receipt(self, name: str) -> Path:
        return self._folder / f"{name}.receipt"
