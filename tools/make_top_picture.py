"""Writes docs/top.svg: `instar top` in tmux, on a real daemon with real jobs. It needs root.

The daemon has namespaces of its own, in which the host's name, the accounts and the GPUs are stand-ins.
"""

import html
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from rich.console import Console  # noqa: E402
from rich.style import Style  # noqa: E402
from rich.text import Text  # noqa: E402

from tests.support.harness import Node  # noqa: E402
from tests.support.services import service  # noqa: E402
from tests.support.standins import Drivers  # noqa: E402
from tests.support.tmux import Tmux  # noqa: E402

COLUMNS, ROWS = 116, 33
WIDTH, HEIGHT, MARGIN = 8.4, 19, 12  # Of a cell, and around the screen, in pixels.
BACKGROUND, FOREGROUND, FAINT = "#16191f", "#d7dae0", "#7f8794"
COLOURS = {1: "#f07178", 2: "#8fcf7a", 3: "#e8c06d", 6: "#5fc0d0"}
GIB = 1 << 30
DISGUISE = 'echo gpu01 >/proc/sys/kernel/hostname; mount --bind "$0" /etc/passwd; exec "$@"'
# It holds so many MiB, works for such a share of the time, and logs as it goes.
WORK = """#!/usr/bin/python3
import itertools, os, time
memory, share = b"x" * (int(os.environ["MIB"]) << 20), float(os.environ["SHARE"])
for step in itertools.count(1):
    until = time.process_time() + share
    while time.process_time() < until:
        pass
    print(f"step {step * 100}  loss {2.4 / step**0.3:.4f}", flush=True)
    time.sleep(1 - share)
"""


def start(node: Node) -> str:
    drivers = Drivers(node)
    for minor in range(4):
        drivers.nvidia(f"1{minor}", minor, f"GPU-{minor}")
    readings = ((97, 71200), (94, 70800), (38, 20500), (0, 0))
    drivers.nvidia_smi("\n".join(f"echo GPU-{n}, {busy}, {mib}, 81920" for n, (busy, mib) in enumerate(readings)))
    teams = "".join(f"{name}:x:{uid}:65534::/:/bin/sh\n" for uid, name in enumerate(("vision", "speech"), 61001))
    passwd = node.write("passwd", Path("/etc/passwd").read_text() + teams)
    for name in ("train.py", "embed.py", "serve.py", "evaluate.py"):
        node.write(name, WORK, 0o755)
    config: str = '[queue]\ncpus = 8\nmemory = "8G"\n'
    ready = {"command": ["sh", "-c", "while [ -e slow$INSTAR_SERVICE_INDEX ]; do sleep 0.2; done"]}
    config += service("api", command=["./serve.py"], instances=2, env={"MIB": "60", "SHARE": "0.03"}, ready=ready)
    config += service("worker", command=["./serve.py"], env={"MIB": "90", "SHARE": "0.05"})
    drivers.start(config, "unshare", "--uts", "sh", "-c", DISGUISE, passwd)
    return config


def populate(node: Node, config: str) -> str:
    def submit(command: str, name: str, user: str, mib: int = 50, share: float = 0.1, **options: Any) -> str:
        env = {"MIB": str(mib), "SHARE": str(share)}
        return node.client.submit(command.split(), name=name, user=user, cwd=node.dir, env=env, **options)

    node.client.start_services("api", "worker")
    node.configure(config.replace("[queue]", '[queue]\norder = "fair"'))
    node.client.reconfigure()
    big = {"cpus": 2, "gpus": 2, "memory_bytes": 2 * GIB, "time_seconds": 4 * 3600}
    train = submit("./train.py --lr 3e-4", "resnet", "vision", 900, 0.8, **big)
    small = {"cpus": 1, "memory_bytes": GIB, "time_seconds": 1800}
    submit("./train.py --size small", "asr", "speech", 400, 0.4, gpus=1, **small)
    submit("./embed.py", "embed", "speech", 150, 0.15, array="0-39%2", cpus=0.5, memory_bytes=GIB // 2, time_seconds=60)
    submit("./train.py --lr 1e-3", "vit", "vision", **big)
    submit("./evaluate.py", "evaluate", "vision", after_ok=[train], **small)
    return train


def runs_of(line: Text) -> Iterator[tuple[int, str, Style]]:
    """The column, the text and the style of each stretch that has one style."""
    console, column = Console(), 0
    styles = (line.get_style_at_offset(console, offset) for offset in range(len(line)))
    for style, group in itertools.groupby(styles):
        length = len(list(group))
        yield column, line.plain[column : column + length], style
        column += length


def to_svg(screen: str, columns: int, rows: int) -> str:
    """Each word has its own place, so the columns line up in any monospace font."""
    shapes = []
    for row, line in enumerate(Text.from_ansi(screen).split()):
        top, spans = MARGIN + row * HEIGHT, []
        for column, text, style in runs_of(line):
            number = style.color.number if style.color else None
            colour = COLOURS.get(number or 0, FAINT if style.dim else FOREGROUND)
            if style.reverse:
                shapes.append(box(column, top, len(text), HEIGHT, colour))
                colour = BACKGROUND
            for match in re.finditer(r"█+|▒+|─+|━+|[^ █▒─━]+", text):
                first, word = column + match.start(), match[0]
                if word[0] in "█▒─━":
                    thickness = {"─": 1, "━": 2}.get(word[0], HEIGHT - 6)
                    fill = f"{colour}70" if word[0] == "▒" else colour
                    shapes.append(box(first, top + (HEIGHT - thickness) // 2, len(word), thickness, fill))
                else:
                    looks = "" if colour == FOREGROUND else f' fill="{colour}"'
                    looks += ' font-weight="bold"' if style.bold else ""
                    spans.append(f'<tspan x="{MARGIN + first * WIDTH:g}"{looks}>{html.escape(word)}</tspan>')
        if spans:
            shapes.append(f'<text y="{top + HEIGHT - 5}">{"".join(spans)}</text>')
    size = f'width="{2 * MARGIN + columns * WIDTH:g}" height="{2 * MARGIN + rows * HEIGHT}"'
    box_of_view = " ".join(re.findall(r"[0-9.]+", size))
    font = 'font-family="DejaVu Sans Mono,Menlo,Consolas,monospace" font-size="14"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {box_of_view}" {font} fill="{FOREGROUND}">',
            f'<title>instar top</title><rect {size} rx="8" fill="{BACKGROUND}"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def box(column: int, top: int, columns: int, height: int, colour: str) -> str:
    left = MARGIN + column * WIDTH
    return f'<rect x="{left:g}" y="{top}" width="{columns * WIDTH:g}" height="{height}" fill="{colour}"/>'


def main() -> None:
    node = Node("auto")
    try:
        train = populate(node, start(node))
        with Tmux([node.bin / "instar", "top"], node.env, COLUMNS, ROWS) as terminal:
            terminal.expect(f"^>{train} +resnet +vision +running")
            terminal.press("l")
            terminal.expect("step 800 ")
            slow = node.write("slow1", "")
            with node.popen("restart", "api"):
                terminal.expect("1/2 ready")
                screen = terminal.screen(styled=True)
                slow.unlink()
    finally:
        node.close()
    (ROOT / "docs/top.svg").write_text(to_svg(screen, COLUMNS, ROWS))


if __name__ == "__main__":
    main()
