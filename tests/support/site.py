"""A small server behind the proxy, in releases that `current` points at."""

import contextlib
import http.client
import json
import sys
import threading
from collections import Counter

from tests.support.harness import PATIENCE, free_port
from tests.support.programs import require
from tests.support.services import look, service

# It binds its own port, and dies on SIGTERM with whatever it is doing. Files in its release make it misbehave.
SERVER = """
import http.server, json, os, sys, time

if os.path.exists("crashes"):
    sys.exit("no module named sense")

class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, wbufsize = "HTTP/1.1", -1

    def do_GET(self):
        is_probe = self.path == "/healthz"
        if not is_probe:
            with open("requests", "a") as file:
                print(self.path, file=file)
        size = len(self.rfile.read(int(self.headers["Content-Length"] or 0)))
        while self.path == "/slow" and not os.path.exists("go"):
            time.sleep(0.01)
        if not is_probe and os.path.exists("drops"):
            raise KeyError
        if self.path == "/deaf":
            self.server.socket.shutdown(2)
            time.sleep(600)
        said = {"release": os.path.basename(os.getcwd()), "pid": os.getpid(), "size": size}
        body = json.dumps({**said, "headers": self.headers.items(), "env": dict(os.environ)}).encode()
        is_sick = os.path.exists("sick") or self.headers["Host"] == "wrong"
        self.send_response(500 if is_sick or (os.path.exists("fails") and not is_probe) else 200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET
    log_message = lambda *_: None

http.server.ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
"""


class Site:
    def __init__(self, node):
        self.node, self.port = node, free_port()

    def release(self, name, *faults):
        self.node.write(f"releases/{name}/server.py", SERVER)
        for fault in faults:
            self.mark(name, fault)
        (link := self.node.dir / "link").symlink_to(f"releases/{name}")
        link.replace(self.node.dir / "current")

    def mark(self, release, name):
        self.node.write(f"releases/{release}/{name}", "")

    def requests_to(self, release):
        path = self.node.dir / f"releases/{release}/requests"
        return path.read_text().split() if path.exists() else []

    def config(self, name="web", **keys):
        usual = {
            "command": [sys.executable, "-S", "server.py"],
            "cwd": "current",
            "listen": [f"127.0.0.1:{self.port}"],
            "proxy": "http",
            "ready": {"http": "/healthz"},
        }
        keys = {key: value for key, value in (usual | keys).items() if value is not None}
        if "proxy" in keys:
            require("haproxy")
        return service(name, **keys)

    def connect(self, port=None):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port or self.port, timeout=PATIENCE))

    def get(self, path="/", over=None, **options):
        with contextlib.nullcontext(over) if over else self.connect() as connection:
            connection.request("POST" if "body" in options else "GET", path, **options)
            return answer_on(connection)

    def proxy(self):
        return self.node.client.get_job(look(self.node, "web").proxy_id)

    @contextlib.contextmanager
    def under_load(self):
        """Two clients, of which one keeps its connection. Yields the count of each outcome, such as "v1 200"."""
        seen, done = [Counter(), Counter()], threading.Event()

        def call(counts, headers):
            with self.connect() as connection:
                while not done.wait(0.002):
                    try:
                        answer = self.get(over=connection, headers=headers)
                        counts[f"{answer.get('release')} {answer['status']}"] += 1
                    except (OSError, http.client.HTTPException) as error:
                        counts[repr(error)] += 1
                        connection.close()

        clients = [
            threading.Thread(target=call, args=each) for each in ((seen[0], {}), (seen[1], {"Connection": "close"}))
        ]
        for client in clients:
            client.start()
        try:
            yield lambda: Counter(dict(seen[0])) + Counter(dict(seen[1]))
        finally:
            done.set()
            for client in clients:
                client.join()


def answer_on(connection):
    response = connection.getresponse()
    body = response.read()
    return {"status": response.status, **(json.loads(body) if body.startswith(b"{") else {})}
