"""Slurm's prolog and epilog. A failure in either would drain the node, so each only warns.

A claim lasts as long as a process, and Slurm waits for the prolog to exit. So the prolog leaves a process behind
to hold the claim: until the epilog stops it, or Slurm says that the job is over, or the machine restarts.
"""

from __future__ import annotations

import os
import select
import signal
import sys
import time

from sublet.errors import SubletError
from sublet.host import paths, processes
from sublet.owner import markers, nodes
from sublet.owner.claim import Claim, warn
from sublet.units import parse_duration
from sublet_slurm import conf

# This is below Slurm's MessageTimeout and BatchStartTimeout, which are 10 s by default.
_WAIT_SECONDS = 8.0
_ASK_SLURM_SECONDS = 300.0
_GRACE_SECONDS = 0.5


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename.partition(".")[0]


def run(hook: str) -> int:
    try:
        job = os.environ.get("SLURM_JOB_ID", "")
        if not (job.isascii() and job.isdigit()):
            raise SubletError(f"there is no SLURM_JOB_ID; name this as the {hook.title()} in slurm.conf")
        if hook == "prolog":
            _prolog(job)
        else:
            _epilog(job)
    except (OSError, SubletError) as error:
        warn(f"{error}; carrying on")
    return 0


def _prolog(job: str) -> None:
    if not (os.environ.get("SLURM_JOB_GPUS") or os.environ.get("CUDA_VISIBLE_DEVICES")):
        return
    folder = paths.own_node_dir()
    if folder != paths.FLEET_NODE_DIR and not os.path.isdir(folder):  # root must not make a user's folder
        raise SubletError(f"there is no node at {folder}; correct SUBLET_STATE")
    wait = _seconds("SUBLET_SLURM_WAIT_SECONDS", _WAIT_SECONDS)
    reader, writer = os.pipe()
    if os.fork() == 0:
        os.close(reader)
        _become_holder(job, folder, wait, writer)
    os.close(writer)
    deadline = time.monotonic() + wait + _GRACE_SECONDS
    while select.select([reader], [], [], max(deadline - time.monotonic(), 0))[0]:
        if not (output := os.read(reader, 65536)):
            return
        sys.stderr.buffer.write(output)
    warn(f"the claim was not met in {wait:g}s; carrying on")


def _epilog(job: str) -> None:
    for name in markers.names(f"claim/{markers.key(paths.own_node_dir())}/{_id_prefix(job)}"):
        # Anyone may take such a name, so only a holder that runs as this account is stopped.
        if (found := markers.taken_by(name)) and found[0] and found[1] == os.geteuid():
            with processes.Handle(found[0]) as holder:
                holder.signal(signal.SIGTERM)
                holder.wait(_GRACE_SECONDS)


def _become_holder(job: str, folder: str, wait: float, to_prolog: int) -> None:
    """Hold the job's claim, and exit when it ends. Closing `to_prolog` lets the job start."""
    os.setsid()  # Slurm kills the prolog's process group
    os.chdir("/")
    devnull = os.open(os.devnull, os.O_RDWR)
    for source, target in ((devnull, 0), (devnull, 1), (to_prolog, 2)):
        os.dup2(source, target)
    os.close(to_prolog)
    lend_after = _seconds("SUBLET_SLURM_LEND_IDLE_AFTER", float("inf"))
    ask_every = max(_seconds("SUBLET_SLURM_ASK_EVERY", _ASK_SLURM_SECONDS), 0.1)
    # A requeued job keeps its id, and anyone may make a claim, so part of the name is random.
    claim_id = _id_prefix(job) + os.urandom(4).hex()
    claim = Claim(None, wait, strict=False, state=None)
    try:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        claim.acquire_as(claim_id, _view(job), nodes.Nodes([folder], folder == paths.FLEET_NODE_DIR))
        os.dup2(devnull, 2)
        until = time.monotonic() + lend_after
        while (left := until - time.monotonic()) > 0:
            time.sleep(min(left, ask_every))
            if left > ask_every and _is_over(job):
                break
    finally:
        claim.release()
        os._exit(0)


def _is_over(job: str) -> bool:
    """Whether Slurm says that the job has ended. While Slurm cannot be asked, the job may well be running."""
    try:
        from sublet_slurm import scontrol

        return not scontrol.has_job(job, node_name())
    except (ImportError, SubletError):  # the import fails if Sublet was upgraded under this process
        return False


def _view(job: str) -> dict[str, object]:
    uid = os.environ.get("SLURM_JOB_UID", "")
    view: dict[str, object] = {
        "in_slurm": True,
        "slurm_job": job,
        "slurm_job_uid": int(uid) if uid.isdecimal() else None,
    }
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if visible.startswith("GPU-"):
        return view | {"gpus": visible.split(",")}
    try:
        indices = [int(index) for index in (os.environ.get("SLURM_JOB_GPUS") or visible).split(",")]
        return view | {"slurm_gpus": {"indices": indices, **conf.numbering(node_name())}}
    except (OSError, ValueError) as error:
        warn(f"claiming every GPU, since Slurm's numbering is not known: {error}")
        return view


def _id_prefix(job: str) -> str:
    return f"slurm{job}x"


def _seconds(variable: str, default: float) -> float:
    """A duration from the environment. A mistake in it only warns, since it must not cost a job its claim."""
    try:
        return parse_duration(os.environ[variable]) if os.environ.get(variable) else default
    except ValueError as error:
        warn(f"ignoring {variable}: {error}")
        return default
