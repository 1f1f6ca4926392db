"""A real terminal: a tmux server of its own, with one pane."""

import re
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.harness import PATIENCE
from tests.support.programs import require


class Tmux:
    def __init__(self, command, env, columns=80, rows=24):
        """Once the command has ended, the pane says with which status, and stays."""
        require("tmux")
        self._folder = Path(tempfile.mkdtemp(prefix="instar-tmux-"))
        self._env = {**env, "LC_ALL": "C.UTF-8", "SHELL": "/bin/sh"}
        self._env.pop("TMUX", None)
        script = f'trap : INT; {shlex.join(map(str, command))}; echo "ended with $?"; exec cat'
        self.ask("-f", "/dev/null", "new-session", "-d", "-x", str(columns), "-y", str(rows), "sh", "-c", script)

    def ask(self, *arguments):
        command = ["tmux", "-u", "-S", self._folder / "socket", *arguments]
        return subprocess.run(command, env=self._env, check=True, stdout=subprocess.PIPE, text=True).stdout

    def variable(self, name):
        return self.ask("display-message", "-p", f"#{{{name}}}").strip()

    def pid(self):
        """Of the command."""
        shell = self.variable("pane_pid")
        return int(Path(f"/proc/{shell}/task/{shell}/children").read_text())

    def screen(self, *, styled=False):
        return self.ask("capture-pane", "-p", *(["-e", "-N"] if styled else []))

    def press(self, *keys):
        self.ask("send-keys", *keys)

    def type(self, text):
        self.ask("send-keys", "-l", "--", text)

    def resize(self, columns, rows):
        self.ask("resize-window", "-x", str(columns), "-y", str(rows))

    def until(self, condition, what=""):
        """Returns the screen for which it held."""
        give_up = time.monotonic() + PATIENCE
        while not condition(screen := self.screen()):
            assert time.monotonic() < give_up and "Traceback" not in screen, f"no {what or condition} in\n{screen}"
            time.sleep(0.1)
        return screen

    def expect(self, *patterns, without=None):
        """Waits for one screen that has all of these regular expressions."""

        def shows(screen):
            has_all = all(re.search(pattern, screen, re.MULTILINE) for pattern in patterns)
            return has_all and not (without and re.search(without, screen, re.MULTILINE))

        return self.until(shows, f"{patterns} without {without}")

    def close(self):
        print(self.ask("capture-pane", "-p", "-J", "-S", "-").rstrip())
        self.ask("kill-server")
        shutil.rmtree(self._folder)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
