"""A real interactive shell on a terminal that can be closed, and reading a pipe without waiting for a newline."""

import os
import select
import signal
import subprocess
import termios

from tests.support.harness import BIN, PATIENCE, until

PROMPT = "outer$ "


def heed_signals():
    """Whatever runs the tests may ignore them."""
    for signum in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):
        signal.signal(signum, signal.SIG_DFL)


def expect(pipe, wanted):
    """Returns all that was read."""
    seen = b""
    while wanted not in seen:
        assert select.select([pipe], [], [], PATIENCE)[0], f"no {wanted} in {seen}"
        data = os.read(pipe.fileno(), 1 << 16)
        assert data, f"no {wanted} in {seen}"
        seen += data
    return seen


def job_named(node, name):
    def find():
        return [job for job in node.json("ps", "--all")["jobs"] if job["name"] == name]

    return node.client.get_job(until(find, f"job {name}")[0]["id"])


class Shell:
    """bash, or another command, as the leader of a session."""

    def __init__(self, node, *command, env=None):
        self._master, slave = os.openpty()
        self.resize(24, 200)
        self.seen, self._read_to = "", 0
        env = {**(env or node.env), "PS1": PROMPT, "TERM": "dumb", "HISTFILE": "", "PATH": f"{BIN}:/usr/bin:/bin"}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        words = ["setsid", "--ctty", *(command or ("bash", "--norc", "--noediting", "-i"))]
        self.process = subprocess.Popen(words, env=env, cwd=node.dir, preexec_fn=heed_signals, **streams)
        self._slave = slave  # Or reading would fail once the command has ended.
        if not command:
            self.expect(PROMPT)

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._master, (rows, columns))

    def is_raw(self):
        return not termios.tcgetattr(self._master)[3] & termios.ISIG

    def foreground(self):
        return os.tcgetpgrp(self._master)

    def type(self, text):
        os.write(self._master, text.encode())

    def expect(self, text):
        def has_come():
            while select.select([self._master], [], [], 0)[0]:
                self.seen += os.read(self._master, 1 << 16).decode(errors="replace")
            return text in self.seen[self._read_to :]

        until(has_come, repr(text))
        self._read_to = self.seen.index(text, self._read_to) + len(text)

    def hang_up(self):
        if self._master is not None:
            os.close(self._slave)
            os.close(self._master)
            self._master = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self.seen)
        self.hang_up()
        try:
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()
