"""A program that checks URLs or sends one message. It reads JSON on stdin, and writes its answer to stdout.

It runs from its text, and imports nothing of instar, which an upgrade may have replaced. Apprise's errors quote URLs,
so none of their words are passed on.
"""

import json
import os
import signal
import sys
from typing import Any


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
    if services.notify(message["body"], message["title"], message["type"], apprise.NotifyFormat.TEXT):
        return "ok"
    return "the server did not answer, or refused the message"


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
