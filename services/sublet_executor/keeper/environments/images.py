"""Has Apptainer unpack a job's image into its user's cache, and makes that folder a process's root.

Both happen inside the lease's sandbox, if it has one. So an image shows nothing that the guest could not reach anyway.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress

from sublet_executor.keeper.environments import children, entries, image_digests, image_root
from sublet_executor.keeper.environments.cache_layout import FILES, IMAGES
from sublet_executor.keeper.environments.image_digests import REGISTRY
from sublet_executor.keeper.protocol import CannotRun
from sublet_executor.keeper.run_ranks import say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sublet_executor.keeper.environments.registry_proxy import RegistryProxy
    from sublet_executor.keeper.protocol import Environment

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The job's variables that a pull gets.
_FOR_PULLS = re.compile(
    r"(?i)APPTAINER_DOCKER_(USERNAME|PASSWORD)|(https?|no)_proxy|SSL_CERT_(FILE|DIR)|HOME"
)
_SCRIPTS = "/.singularity.d/env"
_SHELLS_OWN = ("PWD", "OLDPWD", "SHLVL", "PS1", "_", "HOME")
_PRINT_VARIABLES = f"""
for script in {_SCRIPTS}/*.sh; do . "$script"; done >&2
exec /bin/cat /proc/self/environ
"""


def _dockers_variables(root: str) -> dict[str, str]:
    """Apptainer escapes these twice for its own interpreter, so a shell would misread them."""
    with suppress(OSError), open(f"{root}{_SCRIPTS}/10-docker2singularity.sh", "rb") as file:
        lines = re.findall(r'(?m)^export (\w+)="(?:\$\{\w+:-"(.*)"\}|(.*))"$', os.fsdecode(file.read()))
        unescape = re.compile(r"\\(.)").sub
        return {name: unescape(r"\1", unescape(r"\1", twice) or once) for name, twice, once in lines}
    return {}


class Image:
    def __init__(self, wanted: Environment, env: dict[str, str], proxy: RegistryProxy) -> None:
        """Find or build the image, and add its variables to the job's. Raises `CannotRun`."""
        self._wanted, self._proxy, self._name = wanted, proxy, wanted["image"] or ""
        self._env = {name: value for name, value in env.items() if _FOR_PULLS.fullmatch(name)}
        self._env["PATH"] = children.SYSTEM_PATH
        self._shown = [*wanted["shown"], env.get("HOME", "/")]
        digest = self._digest()
        folder = f"{wanted['cache']}/{IMAGES}/{digest}"
        entry, variables = entries.find(folder, lambda *_: True) or entries.find_or_build(
            folder,
            lambda *_: True,
            lambda entry: self._build(entry, digest),
            "waiting for another job here to build the same image",
        )
        self.root = f"{entry}/root"
        libraries = (env.get("LD_LIBRARY_PATH"), variables.get("LD_LIBRARY_PATH"), image_root.DRIVER_FOLDER)
        env |= {"PYTHONNOUSERSITE": "1", **variables, **env}
        env["LD_LIBRARY_PATH"] = ":".join(dict.fromkeys(":".join(filter(None, libraries)).split(":")))
        env["PATH"] = f"{variables.get('PATH', _PATH)}:{image_root.DRIVER_FOLDER}"

    def enter(self) -> None:
        try:
            image_root.enter(self.root, self._shown, self._wanted["driver_files"])
        except OSError as error:
            raise CannotRun(
                f"the node cannot enter the image: {error}; it needs unprivileged user namespaces"
            ) from None

    def _digest(self) -> str:
        answers = f"{self._wanted['cache']}/{IMAGES}/digests"
        if not self._name.startswith(REGISTRY):
            return image_digests.of_file(self._name, answers)
        if "@sha256:" in self._name:
            return self._name.rpartition(":")[2]
        # A tag can move, so each submission asks once. With no answer, it builds the image for itself.
        name = entries.key(self._name, self._wanted["submission"])
        return image_digests.remembered(
            answers,
            name,
            lambda: image_digests.ask_registry(self._name, self._env | self._proxy.open()) or f"tag-{name}",
        )

    def _source(self, digest: str) -> str:
        if not self._name.startswith(REGISTRY):
            return image_digests.source_of_file(self._name)
        if digest.startswith("tag-"):
            return self._name
        host, repository, _ = image_digests.split(self._name.partition("@")[0])
        return f"{REGISTRY}{host}/{repository}@sha256:{digest}"

    def _build(self, entry: str, digest: str) -> dict[str, str]:
        if not (program := self._wanted["apptainer"]):
            raise CannotRun("this node has no Apptainer, which --image needs; ask the admin to install it")
        if not os.access(program, os.X_OK):
            raise CannotRun(
                f"the job cannot reach the node's {program}; ask the admin to list the folder that "
                "Apptainer is installed in, in guests.readable"
            )
        source, self.root = self._source(digest), f"{entry}/root"
        say(f"building the image {self._name}")
        os.mkdir(temporary := f"{entry}/tmp")
        env = {
            **self._env,
            **self._proxy.open(),
            "PATH": f"{os.path.dirname(program)}:{_PATH}",
            "TMPDIR": temporary,
            "APPTAINER_CACHEDIR": f"{self._wanted['cache']}/{FILES}/apptainer",
        }
        command = [program, "--silent", "build", "--fix-perms", "--sandbox", self.root, source]
        if code := children.wait(children.start(command, env)):
            advice = self._proxy.advice() if source.startswith(REGISTRY) else ""
            raise CannotRun(f"Apptainer could not build the image {self._name} (code {code}){advice}")
        children.remove(temporary)
        # A file that was replaced during the build must not be cached under the old one's digest.
        if not source.startswith(REGISTRY) and self._digest() != digest:
            raise CannotRun(f"the image {self._name} changed while it was being read; submit the job again")
        return self._variables()

    def _variables(self) -> dict[str, str]:
        """Run the image's own scripts for its variables, if it has a shell."""
        variables = {"PATH": _PATH} | _dockers_variables(self.root)
        if all(os.path.lexists(f"{self.root}/bin/{it}") for it in ("sh", "cat")):
            printed = children.output_of(["/bin/sh", "-c", _PRINT_VARIABLES], variables, self.enter) or b""
            variables |= dict(it.split("=", 1) for it in os.fsdecode(printed).split("\0") if "=" in it)
        return {name: value for name, value in variables.items() if name not in _SHELLS_OWN}
