"""Five common servers as their users run them, their releases, and wrk."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import urllib.request

from tests.support.harness import BIN, until
from tests.support.programs import require

NODE = """
require("http").createServer((request, response) => {
  response.statusCode = STATUS;
  response.end("NAME");
}).listen(process.env.PORT);
"""
ASGI = """
async def app(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": STATUS})
        await send({"type": "http.response.body", "body": b"NAME"})
"""
WSGI = """
def app(environ, start_response):
    start_response("STATUS Whatever", [])
    return [b"NAME"]
"""
NGINX = """
daemon off;
pid @PORT@.pid;
events {}
http {
    access_log off;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
    server { listen 127.0.0.1:@PORT@; return STATUS NAME; }
}
"""
# A folder of files can neither crash http.server nor make it answer 500, so its bad releases shadow one of its imports.
SHADOW = """
import __main__
def guess_type(path):
    __main__.HTTPStatus = type("Status", (), {"OK": STATUS})
    return None, None
"""
_RUN_NGINX = "sed s/@PORT@/$PORT/g nginx.conf >$PORT.conf && exec /usr/sbin/nginx -e stderr -p . -c $PORT.conf"

# The command, and the file that holds a release's code.
SERVERS = {
    "node": (["node", "server.js"], "server.js", NODE),
    "http.server": ([sys.executable, "-m", "http.server", "-b", "127.0.0.1", "{port}"], "mimetypes.py", SHADOW),
    "uvicorn": ([f"{BIN}/uvicorn", "app:app", "--port", "{port}"], "app.py", ASGI),
    "gunicorn": ([f"{BIN}/gunicorn", "--no-control-socket", "--bind", "127.0.0.1:{port}", "app:app"], "app.py", WSGI),
    "nginx": (["sh", "-c", _RUN_NGINX], "nginx.conf", NGINX),
}


class Server:
    def __init__(self, kind, folder, port):
        require("haproxy", "wrk", *{kind} & {"node", "nginx"})
        self.command, self._file, self._code = SERVERS[kind]
        self.folder, self.port, self.url = folder, port, f"http://127.0.0.1:{port}/"

    def release(self, name):
        """Makes it and points `current` at it. Those named "crashes" and "500" do that."""
        (folder := self.folder / "releases" / name).mkdir(parents=True, exist_ok=True)
        (folder / "index.html").write_text(name)
        code = self._code.replace("NAME", name).replace("STATUS", "500" if name == "500" else "200")
        if name in ("crashes", "500") or self._code is not SHADOW:
            (folder / self._file).write_text("no such thing;" if name == "crashes" else code)
        (link := self.folder / "link").symlink_to(folder)
        link.replace(self.folder / "current")

    def get(self):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.url, timeout=60) as answer:
            return answer.read().decode()

    def on_its_own_port(self):
        return shlex.join(["env", f"PORT={self.port}", *(word.format(port=self.port) for word in self.command)])


class Report:
    def __init__(self, text):
        self.text = text
        self.requests = int(re.search(r"(\d+) requests in", text)[1])
        self.rate = float(re.search(r"Requests/sec: +([\d.]+)", text)[1])
        errors = " ".join(re.findall(r"(?:Socket errors|Non-2xx or 3xx responses):(.*)", text))
        self.failed = sum(map(int, re.findall(r"\d+", errors)))


def wrk_command(url, *, connections, keep_alive, seconds=600):
    headers = [] if keep_alive else ["-H", "Connection: close"]
    return ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=20s", *headers, url]


@contextlib.contextmanager
def under_wrk(url, connections):
    """One with keep-alive and one without. Yields a list that has their two reports after the block."""
    reports = []
    with contextlib.ExitStack() as stack:
        loads = []
        for keep_alive in (True, False):
            command = ["nice", *wrk_command(url, connections=connections, keep_alive=keep_alive)]
            loads.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True)))
            stack.callback(loads[-1].kill)
            until(lambda: len(os.listdir(f"/proc/{loads[-1].pid}/task")) > 1, "wrk to start its thread")
        yield reports
        for load in loads:
            load.send_signal(signal.SIGINT)
        reports.extend(Report(load.stdout.read()) for load in loads)
