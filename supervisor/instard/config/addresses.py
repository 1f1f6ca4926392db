"""An address in the config: `host:port`, or the path of a Unix socket."""

import os
import re
import socket


def parse_address(text: str, folder: str) -> str:
    """The one spelling by which generations recognise a listener. Raises ValueError."""
    text = text.removeprefix("unix:") if "/" in text else text
    if "/" in text and "://" not in text:
        return os.path.abspath(os.path.join(folder, text))
    match = re.fullmatch(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9.-]+):([0-9]{1,5})", text)
    if not match or not 0 < int(match[2]) < 65536:
        raise ValueError(f"{text!r} is not an address: write 127.0.0.1:9741, 0.0.0.0:9741, [::1]:9741 or ./a.sock")
    try:
        family, *_, address = socket.getaddrinfo(match[1].strip("[]"), None, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        raise ValueError(f"cannot resolve the host {match[1]}") from None
    host = "127.0.0.1" if match[1] == "localhost" else str(address[0])
    return f"[{host}]:{int(match[2])}" if family == socket.AF_INET6 and ":" in host else f"{host}:{int(match[2])}"
