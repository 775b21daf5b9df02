"""What a client tells a node about the shell that a job came from.

It travels as one variable in `env`, and not as a field, because every job has it. As a field it would be a feature,
and would keep every job off the nodes that have not been upgraded. Those nodes ignore the variable.
"""

from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, Struct, json

from sublet.contracts.base import DECODE_ERRORS

SHELL_VARIABLE = "SUBLET_SHELL"

# These travel with `PATH`, since `module load` and its like set them too. Each says where to find code, and none is secret.
SEARCH_VARIABLES = (
    *("LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"),
    *("PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH", "CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "OPAL_PREFIX"),
    *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "PYENV_ROOT"),
    *("JAVA_HOME", "CLASSPATH", "PERL5LIB", "NODE_PATH", "R_LIBS", "R_LIBS_SITE", "R_LIBS_USER"),
    *("JULIA_PROJECT", "JULIA_LOAD_PATH", "JULIA_DEPOT_PATH"),
)
# The variables that list folders, in which a job with `sync` looks at its copy first. PYTHONPATH has `SentFolder.imports`.
FOLDER_LISTS = (
    *("PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"),
    *(
        "PKG_CONFIG_PATH",
        "CMAKE_PREFIX_PATH",
        "CLASSPATH",
        "PERL5LIB",
        "NODE_PATH",
        "R_LIBS",
        "JULIA_LOAD_PATH",
    ),
)

# A launcher sets these for the processes of one of its own jobs. In another job, they make a program take the wrong rank.
_LAUNCHER_PREFIXES = (
    *(
        "SLURM_",
        "SLURMD_",
        "SRUN_",
        "SUBMITIT_",
        "PBS_",
        "LSB_",
        "JSM_",
        "SGE_TASK_",
        "FLUX_",
        "COBALT_",
        "OAR_",
    ),
    *("_CONDOR_", "ALPS_", "PALS_", "PMI_", "PMIX_", "MV2_COMM_WORLD_", "MPI_LOCAL", "TORCHELASTIC_"),
    *("OMPI_COMM_WORLD_", "OMPI_MCA_ess", "OMPI_MCA_orte_", "OMPI_MCA_pmix", "PRTE_LAUNCHED", "SUBLET_TASK_"),
)
_LAUNCHER_NAMES = {
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "ROLE_RANK", "CROSS_RANK", "ROLE_NAME"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE", "LOCAL_SIZE", "CROSS_SIZE"),
    *(
        "MASTER_ADDR",
        "MASTER_PORT",
        "TF_CONFIG",
        "JOB_COMPLETION_INDEX",
        "JOB_ID",
        "PE_HOSTFILE",
        "NSLOTS",
        "NHOSTS",
    ),
    *(
        "OMPI_UNIVERSE_SIZE",
        "ROCR_VISIBLE_DEVICES",
        "GPU_DEVICE_ORDINAL",
        "ZE_AFFINITY_MASK",
        "NOTIFY_SOCKET",
    ),
    *("SUBLET_ARRAY_ID", "SUBLET_CHECKPOINT_DIR", "SUBLET_CLAIM_ID", SHELL_VARIABLE),
}
# These say where a launcher's own commands find their settings.
_LAUNCHER_SETTINGS = {"SLURM_CONF", "SLURM_CONF_SERVER", "PBS_CONF_FILE"}

PROGRAM_NAME = r"^\w[\w.+-]{0,99}$"
_Path = Annotated[str, Meta(pattern=r"^/[^\x00]*$", max_length=4096)]
_Limit = Annotated[int, Meta(ge=-1, le=2**62)]


class Shell(Struct, frozen=True, kw_only=True, omit_defaults=True):
    umask: Annotated[int, Meta(ge=0, le=0o777)] | None = None
    # Soft limits, as `ulimit` sets them. -1 is none.
    stack_bytes: _Limit = 0
    open_files: _Limit = 0
    # The `SEARCH_VARIABLES` in `env` that the client added, and that the user did not name.
    carried: tuple[str, ...] = ()
    # Where the shell finds the programs that belong to its Python environment, by name.
    programs: Annotated[dict[Annotated[str, Meta(pattern=PROGRAM_NAME)], _Path], Meta(max_length=64)] = {}
    # The client had standard input that it could not send whole.
    stdin_unsent: bool = False


def shell_of(env: Mapping[str, str]) -> Shell:
    """A job that came from no shell, or whose variable makes no sense, has the defaults."""
    try:
        return json.decode(env.get(SHELL_VARIABLE, "{}"), type=Shell)
    except DECODE_ERRORS:
        return Shell()


def without_shell(env: Mapping[str, str]) -> dict[str, str]:
    """A job's variables without `SHELL_VARIABLE`, and without those that it lists as carried."""
    left_out = {SHELL_VARIABLE, *shell_of(env).carried}
    return {name: value for name, value in env.items() if name not in left_out}


def is_a_launchers(name: str) -> bool:
    return (name.startswith(_LAUNCHER_PREFIXES) or name in _LAUNCHER_NAMES) and name not in _LAUNCHER_SETTINGS
