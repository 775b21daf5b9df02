"""A real S3 server on loopback, with one bucket, and a record of the requests that it has answered."""

import fnmatch
import json
import os
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import obstore
from obstore.store import S3Store

from sublet.host import processes
from tests.support.cluster import free_port, http, until
from tests.support.needs import minio_program

URL = "s3://results/fleet"
KEY_ID, SECRET = "test-key-id", "test-secret-key"


class _AuditLog(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.entries += map(
            json.loads, self.rfile.read(int(self.headers["Content-Length"])).splitlines()
        )
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def running(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), _AuditLog) as audit:
        audit.entries = []
        server = S3Server(folder, audit)
        threading.Thread(target=audit.serve_forever, daemon=True).start()
        try:
            yield server.start()
        finally:
            server.stop()
            audit.shutdown()


class S3Server:
    def __init__(self, folder, audit):
        self._program, self._folder, self._audit = minio_program(), folder, audit
        self._address, self._process = f"127.0.0.1:{free_port()}", None
        self._endpoint = f"http://{self._address}"
        (folder / "data/results").mkdir(parents=True)

    def start(self):
        env = {
            "PATH": os.defpath,
            "HOME": str(self._folder),
            "MINIO_ROOT_USER": KEY_ID,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",  # or it asks its makers for a newer release
            "MINIO_CI_CD": "on",  # or it sets gigabytes of memory aside
            "MINIO_AUDIT_WEBHOOK_ENABLE": "on",
            "MINIO_AUDIT_WEBHOOK_ENDPOINT": f"http://127.0.0.1:{self._audit.server_port}",
        }
        command = [self._program, "server", "--quiet", "--address", self._address, self._folder / "data"]
        self._process = subprocess.Popen(command, env=env, preexec_fn=processes.stop_with_parent)
        until(self._is_ready, "the S3 server")
        return self

    def _is_ready(self):
        assert self._process.poll() is None, "the S3 server has exited"
        with suppress(OSError):
            return http(f"{self._endpoint}/minio/health/cluster")[0] == 200
        return False

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def variables(self, secret=SECRET):
        """These always hold keys, since a client that has none asks the cloud's metadata address."""
        return {
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_ENDPOINT_URL": self._endpoint,
            "AWS_ALLOW_HTTP": "true",
        }

    def settings(self, secret=SECRET):
        """Keywords for `Fleet.start_scheduler`."""
        return {"storage_url": URL, "prefix": ["env", *map("=".join, self.variables(secret).items())]}

    def sizes(self):
        """The size of each object, by the last part of its name."""
        store = S3Store.from_url(
            URL,
            endpoint=self._endpoint,
            access_key_id=KEY_ID,
            secret_access_key=SECRET,
            client_options={"allow_http": True},
        )
        return {it["path"].rpartition("/")[2]: it["size"] for it in obstore.list(store).collect()}

    def objects_in(self, operation, signed_url):
        """The names of the objects on which this operation has succeeded, through a signed URL or else with the keys."""
        return {
            it["api"]["object"].rpartition("/")[2]
            for it in self._audit.entries
            if (it.get("api", {}).get("name"), it.get("api", {}).get("status")) == (operation, "OK")
            and ("X-Amz-Signature" in it.get("requestQuery", {})) == signed_url
        }


def files_in(folder, pattern):
    """Unlike `Path.glob`, this passes over a folder that is removed meanwhile. A `*` also matches slashes."""
    found = (os.path.join(above, name) for above, _, names in os.walk(folder) for name in names)
    return [it for it in map(Path, fnmatch.filter(found, f"{folder}/{pattern}")) if it.is_file()]


def bytes_in(folder, pattern="*"):
    total = 0
    for file in files_in(folder, pattern):
        with suppress(FileNotFoundError):  # an older snapshot is being collected
            total += file.stat().st_size
    return total


def bytes_in_the_broker(site):
    return bytes_in(site.folder, "*/streams/FILES/msgs/*.blk")


def assert_nodes_used_signed_urls(site, bucket):
    until(lambda: bucket.sizes().keys() <= bucket.objects_in("PutObject", signed_url=True), "the audit log")
    until(lambda: bucket.objects_in("GetObject", signed_url=True), "a restore in the audit log")
    assert not bucket.objects_in("PutObject", signed_url=False)
    assert bytes_in_the_broker(site) < 4096
    for node in site.roles.keys() & {"n1", "n2"}:
        pids = processes.descendants(site.roles[node].pid)
        files = [*files_in(site.folder, f"{node}/*"), *files_in(site.folder, f"*/{node}/*")]
        held = [processes.read(str(it)) for it in (*files, *(f"/proc/{pid}/environ" for pid in pids))]
        assert not any(SECRET.encode() in it for it in held)
        assert "cannot reach storage.url" not in (site.folder / f"{node}.log").read_text()
