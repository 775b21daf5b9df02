"""What the launcher and its jobs agree on."""

import os
from pathlib import Path
from typing import NamedTuple

from hydra.core.utils import JobReturn
from omegaconf import DictConfig

# The file in the checkpoint folder that holds the run's `Ended`.
RESULT = "hydra-result.pkl"
# A variable with this prefix holds the submitter's value for ${oc.env:NAME}.
SHELL_PREFIX = "SUBLET_SHELL_"


class Ended(NamedTuple):
    returned: JobReturn
    # Whether its output folder has anything to fetch.
    has_files: bool


def output_folder(run: DictConfig) -> Path:
    return Path(os.path.abspath(os.path.join(run.hydra.sweep.dir, run.hydra.sweep.subdir)))
