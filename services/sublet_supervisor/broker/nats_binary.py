"""Finding a suitable nats-server, and fetching one into the user's cache if there is none."""

import fcntl
import hashlib
import io
import os
import platform
import re
import shutil
import subprocess
import tarfile
import tempfile
import urllib.request
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path

from sublet.errors import SubletError
from sublet.host import paths

# Before 2.10 there is no `sync_interval`, so acknowledged jobs would not survive a power cut.
OLDEST = (2, 10, 0)
# Some releases before this one lose streams when a server of a cluster is killed.
OLDEST_FOR_A_CLUSTER = (2, 10, 23)
RELEASE = "v2.10.27"
RELEASES_URL = "https://github.com/nats-io/nats-server/releases/download"

_DEBIAN_SUITE = "trixie"
_DEBIAN_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "ppc64le": "ppc64le", "s390x": "s390x"}
_DO_IT_YOURSELF = "install nats-server 2.10 or newer, and put it on PATH or name it in SUBLET_NATS_SERVER"


def _unsuitable(program: Path, oldest: tuple[int, ...] = OLDEST) -> str | None:
    try:
        said = subprocess.run([program, "--version"], capture_output=True, timeout=20, check=False).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{program} does not run ({getattr(error, 'strerror', error)})"
    found = re.search(rb"nats-server: v?(\d+)\.(\d+)\.(\d+)", said)
    if not found:
        return f"{program} is not a nats-server"
    version = tuple(map(int, found.groups()))
    has, needs = (".".join(map(str, numbers)).removesuffix(".0") for numbers in (version, oldest))
    return f"{program} is version {has}, older than {needs}" if version < oldest else None


def find(may_fetch: bool, say: Callable[[str], None], oldest: tuple[int, ...] = OLDEST) -> Path:
    if named := os.environ.get("SUBLET_NATS_SERVER"):
        program = Path(shutil.which(named) or named).absolute()
        if problem := _unsuitable(program, oldest):
            raise SubletError(f"SUBLET_NATS_SERVER: {problem}; name a newer one, or unset it")
        return program
    cached = Path(paths.cache_dir(), "nats-server")
    # Debian installs it in /usr/sbin, which is not on an ordinary user's PATH.
    installed = shutil.which("nats-server", path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"]))
    problems = []
    for program in [Path(path).absolute() for path in (installed, cached) if path and os.path.exists(path)]:
        if not (problem := _unsuitable(program, oldest)):
            return program
        problems.append(problem)
    lack = "; ".join(problems) or "no nats-server is installed"
    if not may_fetch or os.environ.get("SUBLET_NO_FETCH", "").lower() not in ("", "0", "false", "no"):
        raise SubletError(f"{lack}, and fetching is switched off; {_DO_IT_YOURSELF}")
    try:
        _fetch_into(cached, lambda source: say(f"{lack}; fetching {source} into {cached.parent}"))
    except (OSError, HTTPException, ValueError, tarfile.TarError, subprocess.SubprocessError) as error:
        raise SubletError(f"could not fetch a nats-server: {error}; {_DO_IT_YOURSELF}") from None
    return cached


def _fetch_into(target: Path, say: Callable[[str], None]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(target.parent / "fetch.lock", "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if target.exists() and not _unsuitable(target):  # somebody else was fetching it
            return
        mirror = os.environ.get("SUBLET_NATS_RELEASES")
        if not mirror and _on_debian():
            say("Debian's signed package")
            program = from_debian(_DEBIAN_SUITE)
        else:
            say(f"its makers' release {RELEASE}")
            program = _from_makers(mirror or RELEASES_URL)
        draft = target.with_suffix(".new")
        paths.write_atomically(draft, program, 0o755)
        if problem := _unsuitable(draft):
            draft.unlink()
            raise ValueError(problem)
        draft.replace(target)


def _on_debian() -> bool:
    try:
        return platform.freedesktop_os_release().get("ID") == "debian" and _DEBIAN_KEYRING.exists()
    except OSError:
        return False


def _call(*command: str, cwd: str | None = None) -> str:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600, check=False)
    if done.returncode:
        raise ValueError(f"{command[0]} said: {' '.join(done.stderr.split())[-400:]}")
    return done.stdout


def from_debian(suite: str) -> bytes:
    """Fetch Debian's nats-server with apt, which checks the signatures. Private lists let it run without root."""
    sources = _call("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE)")
    release = platform.freedesktop_os_release().get("VERSION_CODENAME", "")
    listed = [line.split() for line in sources.splitlines()]
    mirror = next((words[0] for words in listed if words[1:] in ([release], ["stable"], ["sid"])), None)
    if mirror is None:
        raise ValueError("apt has no Debian mirror among its sources")
    with tempfile.TemporaryDirectory() as scratch:
        for folder in ("lists/partial", "cache/archives/partial", "parts"):
            Path(scratch, folder).mkdir(parents=True)
        Path(scratch, "status").touch()
        Path(scratch, "sources.list").write_text(f"deb [signed-by={_DEBIAN_KEYRING}] {mirror} {suite} main\n")
        # apt reads this after the system's settings, so that proxies still apply and its update hooks do not run.
        Path(scratch, "apt.conf").write_text(
            f'Dir::Etc::sourcelist "{scratch}/sources.list"; Dir::Etc::sourceparts "{scratch}/parts";\n'
            f'Dir::State::lists "{scratch}/lists"; Dir::State::status "{scratch}/status";\n'
            f'Dir::Cache "{scratch}/cache"; Acquire::Languages "none"; APT::Update::Error-Mode "any";\n'
            "#clear APT::Update::Pre-Invoke;\n#clear APT::Update::Post-Invoke;\n"
            "#clear APT::Update::Post-Invoke-Success;\n"
        )
        _call("apt-get", "-c", f"{scratch}/apt.conf", "update")
        _call("apt-get", "-c", f"{scratch}/apt.conf", "download", f"nats-server/{suite}", cwd=scratch)
        _call("dpkg", "-x", str(next(Path(scratch).glob("nats-server_*.deb"))), f"{scratch}/unpacked")
        return Path(scratch, "unpacked/usr/sbin/nats-server").read_bytes()


def _download(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            return bytes(response.read())
    except OSError as error:
        raise ValueError(f"{url}: {error}") from None


def _from_makers(releases_url: str) -> bytes:
    architecture = _ARCHITECTURES.get(platform.machine())
    if architecture is None:
        raise ValueError(f"there is no release for {platform.machine()}")
    name = f"nats-server-{RELEASE}-linux-{architecture}"
    base = f"{releases_url.rstrip('/')}/{RELEASE}"
    sums = _download(f"{base}/SHA256SUMS").decode()
    archive = _download(f"{base}/{name}.tar.gz")
    if [hashlib.sha256(archive).hexdigest(), f"{name}.tar.gz"] not in (
        line.split() for line in sums.splitlines()
    ):
        raise ValueError(f"{name}.tar.gz does not match its entry in SHA256SUMS, so it was thrown away")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        for member in files:
            if member.name == f"{name}/nats-server" and (program := files.extractfile(member)):
                return program.read()
    raise ValueError(f"{name}.tar.gz holds no nats-server")
