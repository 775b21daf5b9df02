"""Gives a set-up's installers a place in its entry, and finds the environment whose Python the job is to run."""

from __future__ import annotations

import os
import re

from sublet_executor.keeper.environments import folder_watch

# In an entry: where uv puts a project's environment, and a virtualenv for pip, Poetry and the like.
PROJECT, LAYER = "project", "layer"
# It runs in the Python that the job would have had, whose packages the new virtualenv also sees. Their programs, like
# torchrun, name that Python on their first line, so each gets a script that runs it in the new one.
_MAKE_LAYER = """
import glob, os, re, shlex, site, sys, sysconfig, venv
layer, below = sys.argv[1], site.getsitepackages()
below = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + below
venv.create(layer, symlinks=True)
with open(glob.glob(layer + "/lib/*/site-packages")[0] + "/zz-below.pth", "w") as file:
    file.write("import site; list(map(site.addsitedir, %a))\\n" % below)
scripts = {}
for path in glob.glob(glob.escape(sysconfig.get_path("scripts")) + "/*"):
    try:
        with open(path, "rb") as file:
            python = re.match(rb"#!(?:/bin/sh\\n...exec' ['\\"]?)?(/\\S*/python[0-9.]*)['\\"]?\\s", file.read(4096))
        if python and os.path.samefile(python.group(1), sys.executable) and not re.search("/pip[0-9.]*$", path):
            scripts[os.path.basename(path)] = '#!/bin/sh\\nexec "${0%/*}/python" ' + shlex.quote(path) + ' "$@"\\n'
    except OSError:
        pass
for name, text in dict(scripts, pip=sys.argv[2], pip3=sys.argv[2]).items():
    if not os.path.lexists(layer + "/bin/" + name):
        with open(layer + "/bin/" + name, "wb") as file:
            file.write(os.fsencode(text))
            os.chmod(file.name, 0o755)
"""
# The first line that fails ends a set-up, so that half of one is never cached.
_START = """
if command -v python3 >/dev/null; then (cd / && exec python3 -c "$1" "$2" "$3"); fi
if [ -x /bin/bash ]; then exec /bin/bash -e -c "$4"; fi
exec /bin/sh -e -c "$4"
"""
_PIP = """#!/bin/sh
python=${0%/*}/python
"$python" -c 'import pip' 2>/dev/null || "$python" -m ensurepip --default-pip >&2
exec "$python" -m pip "$@"
"""


def script(entry: str, command: str) -> list[str]:
    """The words that make the virtualenv, if there is a Python to make it with, and then run the set-up."""
    return ["/bin/sh", "-c", _START, "sh", _MAKE_LAYER, f"{entry}/{LAYER}", _PIP, command]


def _syncs_project(text: str) -> bool:
    return bool(re.search(r"\buv\b.*\b(sync|run)\b", text)) and not re.search(r"\buv pip sync\b", text)


def for_setup(entry: str, cwd: str, env: dict[str, str], text: str, in_folder: bool) -> dict[str, str]:
    """A set-up's variables. `text` is its command and scripts, and `in_folder` leaves uv's environment at .venv."""
    project = env.get("UV_PROJECT_ENVIRONMENT") or (".venv" if in_folder else f"{entry}/{PROJECT}")
    project, layer = os.path.normpath(os.path.join(cwd, project)), f"{entry}/{LAYER}"
    found = {name: value for name, value in env.items() if name not in ("VIRTUAL_ENV", "CONDA_PREFIX")}
    found |= {"UV_PROJECT_ENVIRONMENT": project, "PATH": f"{layer}/bin:{env['PATH']}"}
    if _syncs_project(text) or re.search(r"\buv +venv\b", text):
        found |= {"VIRTUAL_ENV": project, "PATH": f"{project}/bin:{found['PATH']}"}
    elif not re.search(r"\b(venv|virtualenv)\b", text):
        found["VIRTUAL_ENV"] = layer
    # Links into uv's own cache cannot cross from one mount to another, and it warns of that.
    return {"UV_LINK_MODE": "copy"} | found if in_folder else found


def chosen(entry: str, text: str, new: list[str], used: list[str]) -> str | None:
    """The environment that a set-up has prepared, of its entry's and of those in the working folder."""
    project, layer = f"{entry}/{PROJECT}", f"{entry}/{LAYER}"
    if folder_watch.is_environment(project):
        return project
    filled = [layer] if folder_watch.packages(layer) else []
    # pip may have found all that it was asked for.
    asked = [layer] if re.search(r"\bpip3? +install\b", text) and os.path.isdir(layer) else []
    return next(iter([*new, *filled, *used, *asked]), None)


def activate(entry: str, text: str, environment: str | None, env: dict[str, str]) -> None:
    """Put the environment first on the job's PATH. The entry's virtualenv may hold tools, such as uv itself."""
    if folder_watch.packages(layer := f"{entry}/{LAYER}") or environment == layer:
        env["PATH"] = f"{layer}/bin:{env['PATH']}"
    else:  # the host may have no `python`
        env["PATH"] += f":{layer}/bin"
    if environment:
        environment = os.path.abspath(environment)
        is_conda = os.path.isdir(f"{environment}/conda-meta")
        env.pop("VIRTUAL_ENV" if is_conda else "CONDA_PREFIX", None)
        env["CONDA_PREFIX" if is_conda else "VIRTUAL_ENV"] = environment
        if environment != layer:
            env["PATH"] = f"{environment}/bin:{env['PATH']}"
            env.setdefault("UV_PROJECT_ENVIRONMENT", environment)  # so that `uv run` finds it
        if _syncs_project(text):  # or in each new copy it would install the project again, under running jobs
            env.setdefault("UV_NO_SYNC", "1")
