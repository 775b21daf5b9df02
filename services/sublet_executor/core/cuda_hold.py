"""Decides which programs the CUDA hold claims GPUs for, and when each such claim has done its job."""

from collections.abc import Collection

from msgspec import Struct

from sublet.contracts.owner_api import DeviceView

_MONITORS = ("nvidia-smi", "nv-hostengine", "dcgm-exporter", "dcgmi", "nvtop")
# A program may test for CUDA minutes before it allocates. Without a limit, one notebook would block a node for days.
LONGEST_CLAIM_SECONDS = 600.0
# A program that has reached one of its GPUs may be on its way to the others.
_AFTER_FIRST_USE_SECONDS = 10.0


class Opener(Struct, frozen=True, kw_only=True):
    """A process that is waiting to open the hold file."""

    number: int
    pid: int
    # These two are None if it has gone, or is in a PID namespace that the node cannot see.
    start_ticks: int | None
    uid: int | None
    ancestors: tuple[int, ...] = ()
    program: str = ""
    is_sensor: bool = False
    # Which of NVIDIA's libraries it has loaded. OpenGL programs and backups open the file too.
    has_cuda: bool = True
    has_nvml: bool = False
    view: DeviceView = DeviceView()


class HoldRules(Struct, frozen=True, kw_only=True):
    only_named: bool
    executor_pid: int
    # This driver's NVML starts CUDA by itself, so that every monitor would look like an owner.
    nvml_starts_cuda: bool = False


def needs_claim(
    opener: Opener, rules: HoldRules, claiming_pids: Collection[int], claiming_jobs: Collection[str | None]
) -> bool:
    """Whether to claim GPUs for an opener, given the processes and Slurm jobs that have made claims of their own."""
    view, named = opener.view, opener.view.cuda_visible_devices
    is_ours = opener.is_sensor or rules.executor_pid in opener.ancestors
    if is_ours or opener.start_ticks is None or not opener.has_cuda or opener.program in _MONITORS:
        return False
    if view.slurm_job and view.slurm_job in claiming_jobs:
        return False
    if named is not None:
        # CUDA takes no GPU after the first name that it cannot use. No GPU with MIG on is ever lent.
        return bool(named.strip()) and not named.strip().startswith(("-", "NoDevFiles", "MIG-"))
    has_claimed = any(pid in claiming_pids for pid in (opener.pid, *opener.ancestors) if pid != 1)
    return not (rules.only_named or has_claimed or (rules.nvml_starts_cuda and opener.has_nvml))


def is_over(age_seconds: float, seconds_since_first_use: float | None, uses_every_gpu: bool) -> bool:
    """Once the driver lists the program on a GPU, that alone keeps guests off it."""
    used_long_ago = seconds_since_first_use is not None and seconds_since_first_use > _AFTER_FIRST_USE_SECONDS
    return uses_every_gpu or used_long_ago or age_seconds > LONGEST_CLAIM_SECONDS
