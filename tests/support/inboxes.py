"""An HTTP and an SMTP server on loopback, which keep the notifications that they are sent."""

import email.policy
import http.server
import json
import threading

from aiosmtpd.controller import Controller

from tests.support.harness import free_port, until

SECRET = "s3cretT0ken"


class Inbox:
    def __init__(self):
        self.messages = []

    def text(self):
        return "\n".join(each["message"] for each in self.messages)

    def expect(self, words):
        """The message that has them."""
        return until(lambda: next((each for each in self.messages if words in each["message"]), None), words)


class Webhook(Inbox):
    """It answers with `status`, once `gate` is set. `arrived` counts the requests, also those that wait."""

    def __init__(self):
        super().__init__()
        self.status, self.arrived, self.gate = 200, 0, threading.Event()
        self.gate.set()
        inbox = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                inbox.arrived += 1
                inbox.gate.wait()
                if (status := inbox.status) == 200:
                    inbox.messages.append(message | {"path": self.path})
                self.send_error(status, explain=self.path)  # As servers do, it quotes the URL.

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"json://me:{SECRET}@127.0.0.1:{self._server.server_port}/{SECRET}?rto=60"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.gate.set()
        self._server.shutdown()
        self._server.server_close()


class Mailbox(Inbox):
    def __init__(self):
        super().__init__()
        self._server = Controller(self, hostname="127.0.0.1", port=free_port(), ready_timeout=60)
        self._server.start()

    def url(self, to):
        return f"mailto://127.0.0.1:{self._server.port}?from=instar@example.org&to={to}"

    async def handle_DATA(self, server, session, envelope):
        mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
        body = mail.get_body().get_content().replace("&nbsp;", " ")
        self.messages.append({"to": envelope.rcpt_tos, "title": mail["Subject"], "message": body, "mail": mail})
        return "250 OK"

    def close(self):
        self._server.stop()
