"""Runs a tutorial as its reader would, and checks what it prints.

The `bash` blocks of a page run in one shell, with no variable of ours. Each must print on stdout what the `text` block
after it shows, or nothing if there is none. In what is shown, `...` stands for anything within a line, and columns may
be of any width.
"""

import re
import subprocess

from tests.support.harness import PATIENCE, ROOT, free_port

TUTORIALS = sorted(ROOT.glob("docs/tutorials/*.md"))
# Besides instar, bash and coreutils, each tutorial needs these programs on its PATH.
NEEDS = {"gpu-box": (), "scheduler": ("python3",), "web-app": ("node", "curl", "haproxy")}

_NEXT_BLOCK = "--- the next block ---"
# The folder is made in the shell, as a prefix may give that another root.
_PROLOGUE = """
export TMPDIR=$(mktemp -d)
export HOME=$TMPDIR
trap '[ ! -S "${INSTAR_DIR:-.}/instar.sock" ] || instar shutdown --kill >&2 || true; cd /; rm -rf "$TMPDIR"' EXIT
cd
"""


def steps(text):
    """Each block of commands, with the output that is shown for it."""
    found = []
    for language, block in re.findall(r"(?ms)^```(bash|text)\n(.*?)^```", text):
        if language == "bash":
            found.append([block, ""])
        else:
            found[-1][1] += block
    return found


def pattern(shown):
    return re.sub(r"(\\ )+", " +", re.escape(shown)).replace(re.escape("..."), ".*")


def run_tutorial(page, path, prefix=()):
    """`path` is the shell's whole PATH. `prefix` is a command that runs its arguments, such as `["chroot", root]`."""
    expected = steps(page.read_text().replace("5000", str(free_port())))
    assert any(shown for _, shown in expected), f"{page.name} shows no output"
    script = _PROLOGUE + f"echo '{_NEXT_BLOCK}'\n".join(commands for commands, _ in expected)
    # Unlike the time-out of `subprocess`, `timeout` sends SIGTERM, which lets the trap stop a stuck tutorial's daemon.
    shell = ["timeout", str(PATIENCE * 4), "bash", "-e", "-c", script]
    command = [*prefix, "env", "-i", f"PATH={path}", "LANG=C.UTF-8", *shell]
    ran = subprocess.run(command, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, text=True)
    printed = ran.stdout.split(f"{_NEXT_BLOCK}\n")
    stopped_in = expected[len(printed) - 1][0]
    assert ran.returncode == 0, f"{page.name}: exit {ran.returncode} in\n{stopped_in}\n{printed[-1]}{ran.stderr}"
    for (commands, shown), output in zip(expected, printed, strict=True):
        problem = f"{page.name}:\n{commands}\nshould print\n{shown}\nbut printed\n{output}\n{ran.stderr}"
        assert re.fullmatch(pattern(shown), output), problem
