"""Getting a nats-server, from a local stand-in for each source."""

import functools
import hashlib
import os
import platform
import subprocess
import tarfile
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from sublet import SubletError
from sublet_supervisor.broker import nats_binary
from tests.support.needs import need, need_program


def program(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho 'nats-server: v{version}'\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder served on loopback, an empty cache, and only a nats-server that is too old."""
    (tmp_path / "site").mkdir()
    web = HTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    )
    threading.Thread(target=web.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    monkeypatch.setenv("SUBLET_NATS_RELEASES", f"http://127.0.0.1:{web.server_port}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv(
        "PATH", f"{program(tmp_path / 'bin/nats-server', '2.9.10').parent}:{os.environ['PATH']}"
    )
    yield tmp_path / "site"
    web.shutdown()


def release(site, checksum=None):
    name = f"nats-server-{nats_binary.RELEASE}-linux-{nats_binary._ARCHITECTURES[platform.machine()]}"
    archive = site / nats_binary.RELEASE / f"{name}.tar.gz"
    archive.parent.mkdir()
    with tarfile.open(archive, "w:gz") as files:
        files.add(program(site / "built", "2.10.27"), f"{name}/nats-server")
    checksum = checksum or hashlib.sha256(archive.read_bytes()).hexdigest()
    (archive.parent / "SHA256SUMS").write_text(f"{'0' * 64}  other.zip\n{checksum}  {archive.name}\n")


def test_the_makers_release_is_fetched_once_and_it_says_so(site, tmp_path):
    release(site)
    said = []
    assert [nats_binary.find(True, said.append) for _ in range(2)] == [
        tmp_path / "cache/sublet/nats-server"
    ] * 2
    assert ["version 2.9.10, older than 2.10; fetching its makers' release" in line for line in said] == [
        True
    ]


@pytest.mark.parametrize(("checksum", "cause"), [("f" * 64, "does not match"), (None, "404")])
def test_a_wrong_or_missing_download_leaves_nothing_in_the_cache(site, tmp_path, checksum, cause):
    if checksum:
        release(site, checksum)
    with pytest.raises(SubletError, match=f"{cause}.*SUBLET_NATS_SERVER"):
        nats_binary.find(True, print)
    assert not list((tmp_path / "cache/sublet").glob("nats-server*"))


def test_fetching_can_be_forbidden(site, monkeypatch):
    release(site)
    with pytest.raises(SubletError, match="fetching is switched off"):
        nats_binary.find(False, print)
    monkeypatch.setenv("SUBLET_NO_FETCH", "1")
    with pytest.raises(SubletError, match="fetching is switched off"):
        nats_binary.find(True, print)


def test_a_suitable_installed_one_is_used_and_a_named_one_is_never_second_guessed(
    site, tmp_path, monkeypatch
):
    installed = program(tmp_path / "bin/nats-server", "2.11.0")
    assert nats_binary.find(False, print) == installed
    monkeypatch.setenv("SUBLET_NATS_SERVER", str(program(tmp_path / "old", "2.9.0")))
    with pytest.raises(SubletError, match=r"SUBLET_NATS_SERVER.*older than 2\.10"):
        nats_binary.find(True, print)


@pytest.mark.parametrize("signed", [True, False])
def test_on_debian_only_a_signed_package_is_taken(site, tmp_path, monkeypatch, signed):
    need(nats_binary._on_debian(), "needs Debian")
    need_program("gpg", "gpg gpg-agent")
    program(site / "package/usr/sbin/nats-server", "2.10.27")
    script = """
        export GNUPGHOME=$PWD/keys; mkdir -m 700 keys; trap 'gpgconf --kill gpg-agent' EXIT
        gpg -q --batch --passphrase '' --quick-gen-key archive ed25519 sign; gpg --export > keyring.gpg
        arch=$(dpkg --print-architecture); index=main/binary-$arch/Packages
        mkdir -pm 755 package/DEBIAN dists/trixie/${index%/*}
        printf '%s\\n' 'Package: nats-server' 'Version: 2' "Architecture: $arch" > package/DEBIAN/control
        dpkg-deb -b package n.deb
        sum() { sha256sum $1 | cut -d' ' -f1; }
        cp package/DEBIAN/control dists/trixie/$index
        printf 'Filename: n.deb\\nSize: %s\\n' $(stat -c%s n.deb) >> dists/trixie/$index
        echo "SHA256: $(sum n.deb)" >> dists/trixie/$index
        cd dists/trixie
        printf 'Codename: trixie\\nDate: %s\\nSHA256:\\n' "$(date -Ru)" > Release
        echo " $(sum $index) $(stat -c%s $index) $index" >> Release
    """
    subprocess.run(
        ["sh", "-ec", script + "gpg --clearsign -o InRelease Release" * signed], cwd=site, check=True
    )
    (site / "sources.list").write_text(f"deb {os.environ.pop('SUBLET_NATS_RELEASES')} stable main\n")
    (site / "apt.conf").write_text(
        f'Dir::Etc::sourcelist "{site}/sources.list"; Dir::Etc::sourceparts "{site}/none";'
        f'Dir::Etc::parts "{site}/package"; Dir::Cache "{tmp_path}"; APT::Sandbox::User "root";'
    )
    monkeypatch.setenv("APT_CONFIG", str(site / "apt.conf"))
    monkeypatch.setattr(nats_binary, "_DEBIAN_KEYRING", site / "keyring.gpg")
    if signed:
        assert "v2.10.27" in nats_binary.find(True, print).read_text()
    else:
        with pytest.raises(SubletError, match="not signed"):
            nats_binary.find(True, print)
