"""Real servers on loopback for the policy service to talk to: SMTP, a webhook, and Prometheus."""

import email
import email.policy
import json
import ssl
import subprocess
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from sublet.host import processes
from sublet_admin.certificates import Authority
from tests.support.cluster import free_port, http, until
from tests.support.needs import need_program


class MailServer:
    """An SMTP server that requires TLS and a login."""

    def __init__(self, folder, tls):
        authority = Authority()
        files = {
            "ca.pem": authority.pem,
            "mail.pem": b"".join(authority.issue("127.0.0.1")),
            "password": b"s3cret\n",
        }
        for name, content in files.items():
            (folder / name).write_bytes(content)
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(folder / "mail.pem")
        self.received, self.recipients, self.refusal = [], [], None
        how = (
            {"tls_context": context, "require_starttls": True, "auth_required": True}
            if tls == "starttls"
            else {"ssl_context": context, "auth_require_tls": False}
        )
        self.controller = Controller(
            self, "127.0.0.1", free_port(), authenticator=self._log_in, ready_timeout=40, **how
        )
        self.settings = {
            "mail_smtp": f"127.0.0.1:{self.controller.port}",
            "mail_tls": tls,
            "mail_user": "sublet",
            "mail_password_file": str(folder / "password"),
            "mail_sender": "Sublet <help@example.org>",
            "mail_to": "{user}@example.org",
            "policy_ca_file": str(folder / "ca.pem"),
        }

    def _log_in(self, server, session, envelope, mechanism, given):
        return AuthResult(success=tuple(given) == (b"sublet", b"s3cret"), handled=False)

    async def handle_RCPT(self, server, session, envelope, address, options):
        if refusal := self.refusal or (not session.authenticated and "530 log in first"):
            return refusal
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.recipients.append(envelope.rcpt_tos)
        self.received.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"


class Web(ThreadingHTTPServer):
    """An HTTP server. `answer` is given each request's body, and returns a status and a reply."""

    daemon_threads = True

    def __init__(self, answer):
        self.answer, self.tokens = answer, []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(handler):
                self.tokens.append(handler.headers["Authorization"])
                status, reply = self.answer(handler.rfile.read(int(handler.headers["Content-Length"])))
                handler.send_response(status)
                handler.send_header("Location", "/elsewhere")
                handler.end_headers()
                handler.wfile.write(json.dumps(reply).encode())

            def log_message(*_):
                """Requests are not logged."""

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"


class Listeners(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder

    def mail(self, tls="starttls"):
        server = MailServer(self._folder, tls)
        server.controller.start()
        self.callback(server.controller.stop)
        return server

    def web(self, answer):
        server = self.enter_context(Web(answer))
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self.callback(server.shutdown)
        return server

    def prometheus(self, port):
        """Start a Prometheus that scrapes this port five times a second. Returns its URL."""
        need_program("prometheus", "prometheus")
        scrape = {"job_name": "warden", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
        config = self._folder / "prometheus.yml"
        config.write_text(json.dumps({"global": {"scrape_interval": "200ms"}, "scrape_configs": [scrape]}))
        address = f"127.0.0.1:{free_port()}"
        flags = [f"--config.file={config}", f"--storage.tsdb.path={self._folder}/tsdb", "--log.level=warn"]
        process = subprocess.Popen(
            ["prometheus", *flags, f"--web.listen-address={address}"], preexec_fn=processes.stop_with_parent
        )
        self.callback(process.wait)
        self.callback(process.kill)

        def ready():
            with suppress(OSError):
                return http(f"http://{address}/-/ready")[0] == 200

        until(ready, "Prometheus")
        return f"http://{address}"
