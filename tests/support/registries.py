"""Packages and images that a test makes, and a server on loopback that is both a Python index and an OCI registry."""

import hashlib
import io
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.needs import need

_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_TOKEN = "a-token"


def apptainer_folder():
    folder = Path(sys.prefix, "apptainer")
    need(
        folder.exists(),
        f"needs Apptainer: micromamba create --prefix {folder} --channel conda-forge apptainer",
    )
    return folder


def uv_program():
    found = shutil.which("uv", path=Path(sys.prefix, "bin"))
    need(found, "needs uv: pip install uv")
    return found


def lock(project, registry, version):
    """Make a folder a uv project that needs this version of `greeting`."""
    (project / "pyproject.toml").write_text(
        f'[project]\nname = "study"\nversion = "1"\nrequires-python = ">=3.9"\ndependencies = ["greeting=={version}"]\n'
        f'[[tool.uv.index]]\nurl = "{registry.index}"\ndefault = true\n'
    )
    command = [uv_program(), "lock", "--quiet", "--no-cache", "--python", "/usr/bin/python3"]
    subprocess.run(command, cwd=project, check=True)


def wheel(name, version):
    """A package whose `__version__` is its version."""
    made, info = io.BytesIO(), f"{name}-{version}.dist-info"
    with zipfile.ZipFile(made, "w") as archive:
        for path, text in {
            f"{name}.py": f"__version__ = {version!r}\n",
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/RECORD": "",
        }.items():
            archive.writestr(zipfile.ZipInfo(path), text)
    return made.getvalue()


def _tar(files, from_host=()):
    made = io.BytesIO()
    with tarfile.open(fileobj=made, mode="w", dereference=True) as archive:
        for folder in sorted({str(above) for path in files for above in Path(path).parents[:-1]}):
            entry = tarfile.TarInfo(folder)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(entry)
        for path, data in files.items():
            entry = tarfile.TarInfo(path)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
        for path in sorted(from_host):
            archive.add(path)
    return made.getvalue()


class Image:
    """An image of some of this host's programs, whose /etc/edition holds `edition`."""

    def __init__(self, edition, programs=("/bin/sh", "/bin/cat", "/bin/sleep"), folders=()):
        linked = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
        from_host = {*programs, *folders, *re.findall(r"(/\S+) \(0x", linked)}
        self.blobs = {}
        layer = self._add(_tar({"etc/edition": edition.encode()}, from_host), "layer.v1.tar")
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "config": {"Env": ["PATH=/usr/bin:/bin", 'MOTTO=a "b" $(c)', "CUDA_VISIBLE_DEVICES=7"]},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        }
        described = self._add(json.dumps(config).encode(), "config.v1+json")
        manifest = {"schemaVersion": 2, "mediaType": _MANIFEST, "config": described, "layers": [layer]}
        self.manifest = self._add(json.dumps(manifest).encode(), "manifest.v1+json")

    def _add(self, data, kind):
        self.blobs[digest := f"sha256:{hashlib.sha256(data).hexdigest()}"] = data
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest, "size": len(data)}

    def save(self, path):
        """Write it as an OCI archive."""
        files = {f"blobs/{digest.replace(':', '/')}": data for digest, data in self.blobs.items()}
        files["oci-layout"] = b'{"imageLayoutVersion": "1.0.0"}'
        files["index.json"] = json.dumps({"schemaVersion": 2, "manifests": [self.manifest]}).encode()
        path.write_bytes(_tar(files))
        return path

    def save_as_sif(self, path):
        archive, tools = self.save(path.with_suffix(".oci")), apptainer_folder() / "bin"
        env = {"PATH": f"{tools}:{os.environ['PATH']}", "HOME": str(path.parent), "TMPDIR": str(path.parent)}
        command = ["apptainer", "--silent", "build", "--disable-cache", path, f"oci-archive:{archive}"]
        subprocess.run(command, env=env, check=True)
        return path


class Registry(ThreadingHTTPServer):
    """It has `greeting` 1.0 and 2.0, and the images in `tags`, for which it wants a token as public registries do."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.index = f"http://{self.host}/simple"
        self.tags, self.requests = {}, []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle(self):
        """Clients try TLS first, and that may hold no end of line."""
        if self.rfile.peek(1)[:1] == b"\x16":
            self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
        else:
            super().handle()

    def do_GET(self):
        self.server.requests.append(f"{self.command} {self.path}")
        status, data, headers = self._answer(self.path.partition("?")[0])
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    do_HEAD = do_GET

    def _answer(self, path):
        last, tags = path.rpartition("/")[2], self.server.tags
        if path == "/simple/greeting/":
            names = (f"greeting-{it}-py3-none-any.whl" for it in ("1.0", "2.0"))
            return (
                200,
                "".join(f'<a href="/{it}">{it}</a>' for it in names).encode(),
                {"Content-Type": "text/html"},
            )
        if last.endswith(".whl"):
            return 200, wheel(*last.split("-")[:2]), {}
        if path == "/token":
            return 200, json.dumps({"token": _TOKEN}).encode(), {}
        if path.startswith("/v2/") and self.headers["Authorization"] != f"Bearer {_TOKEN}":
            return (
                401,
                b"",
                {"WWW-Authenticate": f'Bearer realm="http://{self.server.host}/token",service="test"'},
            )
        digest = tags[last].manifest["digest"] if last in tags else last
        for image in tags.values():
            if digest in image.blobs:
                return 200, image.blobs[digest], {"Content-Type": _MANIFEST, "Docker-Content-Digest": digest}
        return 404, b"", {}
