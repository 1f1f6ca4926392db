"""A program that checks URLs or sends one message. It reads JSON on stdin, and writes its answer to stdout.

It runs from its text, and imports nothing of instar, which an upgrade may have replaced. Apprise's errors quote URLs,
so none of their words are passed on.
"""

import io
import json
import logging
import os
import re
import signal
import sys
from typing import Any

_CAUSES = {  # What Apprise logs, and our words for it.
    r"error=([345]\d\d)\b": "the server answered with status {}",
    r"\(([45]\d\d), b['\"]": "the server answered with code {}",
    r"Connection refused": "the connection was refused",
    r"Name or service not known|name resolution": "the server's name is unknown",
    r"SSLError|\[SSL": "TLS failed",
    r"timed out": "the server did not answer",
}


def _check(urls: list[str]) -> str:
    """What is wrong with the first that is bad, and its position."""
    import apprise

    if not apprise.Apprise.instantiate("json://localhost"):
        return "Apprise cannot load its services"
    for position, url in enumerate(urls):
        if not (service := apprise.Apprise.instantiate(url)):
            return f"unreadable {position}"
        if len(service) > 1:  # Apprise does not say which of them failed, so the others would be told at each try.
            return f"several {position}"
    return "ok"


def _send(url: str, message: dict[str, str]) -> str:
    import apprise

    service, services = apprise.Apprise.instantiate(url), apprise.Apprise()
    if not service:
        return "Apprise does not understand this URL"
    if service.overflow_mode == apprise.OverflowMode.UPSTREAM:  # One that is too long would be refused for ever.
        service.overflow_mode = apprise.OverflowMode.TRUNCATE
    services.add(service)
    said, log = io.StringIO(), logging.getLogger("apprise")
    log.addHandler(logging.StreamHandler(said))
    log.setLevel(logging.DEBUG)
    if services.notify(message["body"], message["title"], message["type"], apprise.NotifyFormat.TEXT):
        return "ok"
    lines = "\n".join(line for line in said.getvalue().splitlines() if re.match(r"Failed|\w+ Exception", line))
    found = (words.format(*match.groups()) for sign, words in _CAUSES.items() if (match := re.search(sign, lines)))
    return next(found, "the server did not answer, or refused the message")


def _main(order: dict[str, Any]) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.alarm(order["seconds"])
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        answer = _check(order["urls"]) if "urls" in order else _send(order["url"], order["message"])
    except Exception as error:
        answer = f"Apprise raised {type(error).__name__}"
    os.write(stdout, answer.encode())


if __name__ == "__main__":
    _main(json.load(sys.stdin))
