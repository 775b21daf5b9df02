"""Adds `hydra/launcher=sublet`. Hydra imports this in every program, so it imports Sublet only for a launch."""

from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

# These can be set with no + before them. The launcher takes any other option of a job too.
_LISTED = (
    *("gpus", "gpu_memory", "gpu_model", "cpus", "mem", "time", "priority", "retries", "name", "cwd", "pin"),
    *("layout", "sync", "setup", "image", "node", "exclude", "env_file", "python", "array_parallelism"),
)


class SubletLauncher(Launcher):
    def __init__(self, /, **options: Any) -> None:
        self._options = options

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._sweep = hydra_context, task_function, config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from sublet.hydra.launch import launch

        return launch(*self._sweep, self._options, job_overrides, initial_job_idx)


ConfigStore.instance().store(
    group="hydra/launcher",
    name="sublet",
    node={"_target_": f"{__name__}.SubletLauncher", "_convert_": "all", "env": {}, **dict.fromkeys(_LISTED)},
    provider="sublet",
)
