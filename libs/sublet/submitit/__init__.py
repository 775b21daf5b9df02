"""The plugin behind `submitit.AutoExecutor(cluster="sublet")`.

submitit loads every installed plugin, in its users' programs and in their Slurm jobs. So the modules that it loads
import the rest of Sublet only when a job is submitted or asked about.
"""

from sublet.submitit.environment import SubletJobEnvironment
from sublet.submitit.executor import SubletExecutor
from sublet.submitit.job import SubletJob

__all__ = ["SubletExecutor", "SubletJob", "SubletJobEnvironment"]
