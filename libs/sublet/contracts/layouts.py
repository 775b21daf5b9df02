"""Jobs made of ranks, on one node or several. `sublet.jobspec.layout` parses and resolves these types."""

from typing import Annotated

from msgspec import Meta, Struct

from sublet.contracts.base import Id, Text

# A number, or an expression over $CPN and $GPN.
Count = int | str


class Layout(Struct, frozen=True, kw_only=True):
    """A job's ranks, in the standard spelling. There are as many ranks as the larger count of processes."""

    cpu_processes: Count = 1
    cpu_threads: Count = 1
    # How many ranks have GPUs. They are the first ranks.
    gpu_processes: Count = 1
    gpus_per_rank: Count = 1
    ranks_per_node: Count | None = None
    mpi: bool = False
    # Each rank sees all the job's GPUs on its node, as under torchrun.
    see_all_gpus: bool = False


class Share(Struct, frozen=True):
    """The ranks, cores and GPUs that a job has on one node."""

    ranks: tuple[int, ...]
    cores: int
    gpus: int


class Plan(Struct, frozen=True, kw_only=True):
    """What `sublet layout` prints."""

    nodes: int
    cores: int
    gpus: int
    threads_per_process: int
    ranks: int
    mpi: bool
    per_node: tuple[Share, ...]


class Ranks(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One lease's part of a job. The lease is only reserved, until `Start`."""

    own: tuple[int, ...]
    threads: int
    gpu_ranks: int
    gpus_per_rank: int
    # This node's number in the job, and that of each rank's node.
    node_rank: int
    node_of: tuple[int, ...]
    mpi: bool = False
    see_all_gpus: bool = False


class Rendezvous(Struct, frozen=True):
    """Where the first node of a job is to be found."""

    address: Text
    port: Annotated[int, Meta(ge=0, le=65535)]
    # On this port it gives the command that starts an MPI daemon to each node that knows `secret`.
    launch_port: Annotated[int, Meta(ge=0, le=65535)]
    secret: Id
