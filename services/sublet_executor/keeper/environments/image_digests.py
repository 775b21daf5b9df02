"""Finds the digest of an image, by which it is cached, and the source that Apptainer is to build it from."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from sublet_executor.keeper.environments import children, entries
from sublet_executor.keeper.protocol import CannotRun

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

REGISTRY = "docker://"
_ARCHIVES = ("oci-archive:", "docker-archive:")
_MANIFESTS = (
    *("oci.image.index.v1", "oci.image.manifest.v1"),
    *("docker.distribution.manifest.list.v2", "docker.distribution.manifest.v2"),
)
_ACCEPT = "Accept: " + ", ".join(f"application/vnd.{it}+json" for it in _MANIFESTS)
# The password goes through the environment, since anyone can read a command's arguments.
_CURL = """printf '%s\n' "$SECRET" | curl -q --config - --silent --location --max-time 30 "$@" """


def remembered(folder: str, name: str, find: Callable[[], str]) -> str:
    """The answer that `find` gave under this name before, which is kept as a link's text."""
    with suppress(FileNotFoundError):
        return os.readlink(f"{folder}/{name}")
    answer = find()
    os.makedirs(folder, exist_ok=True)
    with suppress(FileExistsError):
        os.symlink(answer, f"{folder}/{name}")
    return os.readlink(f"{folder}/{name}")


def _path_of(image: str) -> str:
    return image.partition(":")[2] if image.startswith(_ARCHIVES) else image


def of_file(image: str, answers: str) -> str:
    path = _path_of(image)
    try:
        found = os.stat(path)
        if not os.path.isfile(path):
            raise OSError(0, "it is not a file")
        os.close(os.open(path, os.O_RDONLY))
    except OSError as error:
        raise CannotRun(
            f"cannot read the image {os.path.abspath(path)} on the node: {error.strerror}; put it in a folder "
            f"that the job sees, or write a registry's image like {REGISTRY}python:3.12"
        ) from None
    name = entries.key(found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    return remembered(answers, name, lambda: entries.digest(path))


def source_of_file(image: str) -> str:
    """Apptainer would also take a definition file, which runs commands, so the kind is read from the file."""
    path = os.path.abspath(_path_of(image))
    with open(path, "rb") as file:
        head = file.read(512)
    if head[32:41] == b"SIF_MAGIC":
        return path
    if head[257:262] != b"ustar" and not head.startswith(b"\x1f\x8b"):
        raise CannotRun(f"the image {path} is not a SIF or an OCI archive; make one with docker save")
    if image.startswith(_ARCHIVES):
        return f"{image.partition(':')[0]}:{path}"
    is_dockers = children.succeeds('tar -tf "$1" manifest.json >/dev/null 2>&1', path)
    return f"{'docker' if is_dockers else 'oci'}-archive:{path}"


def split(image: str) -> tuple[str, str, str]:
    """The registry's host, the repository and the tag."""
    name = image.removeprefix(REGISTRY)
    host, slash, rest = name.partition("/")
    if not (slash and ("." in host or ":" in host or host == "localhost")):
        host, rest = "docker.io", name
    repository, _, tag = rest.partition(":")
    if host in ("docker.io", "index.docker.io"):
        host, repository = "index.docker.io", repository if "/" in repository else f"library/{repository}"
    return host, repository, tag or "latest"


def ask_registry(image: str, env: dict[str, str]) -> str | None:
    """The digest that a tag has now, or None if the registry does not say. Apptainer has no command for this."""
    host, repository, tag = split(image)

    def fetch(secret: str, *arguments: str) -> str:
        command = ["/bin/sh", "-c", _CURL, "sh", *arguments]
        return (children.output_of(command, env | {"SECRET": secret}) or b"").decode(errors="replace")

    def option(name: str, value: str) -> str:
        return name + ' = "' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'

    head = ["--head", "--header", _ACCEPT, f"https://{host}/v2/{repository}/manifests/{tag}"]
    if not (reply := fetch("", *head)) and host.partition(":")[0] in ("localhost", "127.0.0.1"):
        head[-1] = head[-1].replace("https", "http", 1)
        reply = fetch("", *head)
    user, password = (env.get(f"APPTAINER_DOCKER_{it}") for it in ("USERNAME", "PASSWORD"))
    login = option("user", f"{user}:{password}") if user else ""
    if challenge := re.search(r"(?im)^www-authenticate: *(\w+)(.*)", reply):
        terms = dict(re.findall(r'(\w+)="([^"]*)"', challenge[2]))
        if challenge[1].lower() == "bearer" and terms.get("realm", "").startswith("http"):
            asked = (f"service={terms.get('service', '')}", f"scope=repository:{repository}:pull")
            query = [word for it in asked for word in ("--data-urlencode", it)]
            token = re.search(
                r'"(?:access_)?token" *: *"([^"]+)"', fetch(login, "--get", *query, terms["realm"])
            )
            login = option("header", f"Authorization: Bearer {token[1]}") if token else ""
        reply = fetch(login, *head)
    found = re.search(r"(?im)^docker-content-digest: *sha256:([0-9a-f]{64})", reply)
    return found[1] if found else None
