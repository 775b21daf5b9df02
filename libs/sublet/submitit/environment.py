"""What `submitit.JobEnvironment()` tells a job that runs on Sublet."""

import math
import os
from collections.abc import Sequence

from submitit.core.job_environment import JobEnvironment


class SubletJobEnvironment(JobEnvironment):
    _env = {
        "job_id": "SUBLET_JOB_ID",
        "array_job_id": "SUBLET_ARRAY_ID",
        "array_task_id": "SUBLET_TASK_ID",
        "num_tasks": "WORLD_SIZE",
        "node": "NODE_RANK",
        "global_rank": "RANK",
        "local_rank": "LOCAL_RANK",
    }

    @property
    def num_nodes(self) -> int:
        return math.ceil(self.num_tasks / int(os.environ.get("LOCAL_WORLD_SIZE", 1)))

    @property
    def hostnames(self) -> Sequence[str]:
        """Only the first node's address is known, which is where ranks meet."""
        return [os.environ.get("MASTER_ADDR", self.hostname)]
