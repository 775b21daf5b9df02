"""Calls to Slurm's controller, through its commands. Each raises `SubletError` if it gets no answer."""

import os
import subprocess

from sublet.errors import SubletError

_ANSWER_SECONDS = 12.0
_NOT_ON_A_NODE = (
    *("PENDING", "COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "PREEMPTED"),
    *("NODE_FAIL", "BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY"),
)


def has_job(job: str, node: str) -> bool:
    try:
        lines = _run("squeue", "-ah", "--states=all", f"--jobs={job}", f"--nodelist={node}", "--format=%A %T")
    except SubletError as error:
        if "Invalid job id" in str(error):  # it ended long enough ago to be forgotten
            return False
        raise
    rows = (line.partition(" ") for line in lines)
    return any(listed == job and state not in _NOT_ON_A_NODE for listed, _, state in rows)


def nodes() -> list[list[str]]:
    """Each node's name, state, generic resources and reason. A node is listed once for each partition."""
    lines = _run("sinfo", "-ahN", "--Format=NodeList:|,StateComplete:|,Gres:|,Reason:")
    return [row for line in lines if len(row := line.split("|", 3)) == 4]


def drain(node: str, reason: str) -> None:
    _run("scontrol", "update", f"NodeName={node}", "State=DRAIN", f"Reason={reason}")


def undrain(node: str) -> None:
    """End a drain. Unlike RESUME, UNDRAIN cannot bring back a node that has gone down meanwhile."""
    _run("scontrol", "update", f"NodeName={node}", "State=UNDRAIN")


def _run(*command: str) -> list[str]:
    # These variables would filter the listings.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SINFO_", "SQUEUE_"))}
    try:
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_ANSWER_SECONDS
        )
    except OSError as error:
        advice = "put Slurm's commands on PATH"
        raise SubletError(f"cannot run {command[0]}: {error.strerror}; {advice}") from None
    except subprocess.TimeoutExpired:
        raise SubletError(f"{command[0]} got no answer in {_ANSWER_SECONDS:g}s; see: scontrol ping") from None
    if done.returncode:
        raise SubletError(f"{command[0]} failed: {' '.join(done.stderr.decode(errors='replace').split())}")
    return [line.strip() for line in done.stdout.decode(errors="replace").split("\n")]
