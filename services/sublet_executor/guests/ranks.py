"""What each rank of a lease is told, and the commands that put MPI's ranks in their leases."""

from __future__ import annotations

import os
import shlex
import socket
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from sublet.contracts.layouts import Ranks, Rendezvous

if TYPE_CHECKING:
    from sublet_executor.keeper.protocol import MpiPlan, Rank

# mpirun runs this in place of ssh. The guest's first process passes the command on to that node's lease.
_AGENT = 'host=$1; shift; printf %s "$*" > "$TMPDIR/draft-$host" && mv "$TMPDIR/draft-$host" "$TMPDIR/$host"'
# Each word comes behind a +, since mpirun takes a bare : for its own. It also puts its own folder first in PATH.
_RANK_SCRIPT = (
    'eval "$SUBLET_RANK_SETUP"; for word; do shift; set -- "$@" "${word#+}"; done; '
    'pin=$(command -v taskset || echo taskset); PATH=$SUBLET_RANK_PATH; exec "$pin" -c "$cores" "$@"'
)
_ON_EACH_RANK = ("/bin/sh", "-c", _RANK_SCRIPT, "rank")


def rendezvous(address: str) -> Rendezvous:
    """Find two ports that are free just now."""
    with socket.socket() as first, socket.socket() as second:
        for sock in (first, second):
            sock.bind(("", 0))
        return Rendezvous(address, first.getsockname()[1], second.getsockname()[1], os.urandom(32).hex())


def describe(
    ranks: Ranks,
    devices: Sequence[str],
    cores: Sequence[int],
    cpus_of: Callable[[Iterable[int]], list[int]],
    first_node: Rendezvous,
) -> list[Rank]:
    """List each rank's variables and CPUs. Ranks with GPUs come first."""
    each = ranks.gpus_per_rank
    found: list[Rank] = []
    in_use = devices[: each * sum(rank < ranks.gpu_ranks for rank in ranks.own)]
    for local, rank in enumerate(ranks.own):
        env = {
            "RANK": rank,
            "LOCAL_RANK": local,
            "WORLD_SIZE": len(ranks.node_of),
            "LOCAL_WORLD_SIZE": len(ranks.own),
            "NODE_RANK": ranks.node_rank,
            "MASTER_ADDR": first_node.address,
            "MASTER_PORT": first_node.port,
            "OMP_NUM_THREADS": ranks.threads,
            "CUDA_VISIBLE_DEVICES": ",".join(
                in_use if ranks.see_all_gpus else in_use[local * each : (local + 1) * each]
            ),
        }
        own = cores[local * ranks.threads : (local + 1) * ranks.threads]
        found.append({"env": {name: str(value) for name, value in env.items()}, "cores": cpus_of(own)})
    return found


def plan_mpi(
    ranks: Ranks, described: Sequence[Rank], first_node: Rendezvous, folder: str, own_shm: bool
) -> MpiPlan:
    """Plan how Open MPI starts the ranks. `folder` is the lease's own, and starts empty."""
    cases = []
    for it in described:
        variables = shlex.join(map("=".join, it["env"].items()))
        cases.append(f"{it['env']['RANK']}) export {variables}; cores={','.join(map(str, it['cores']))};;")
    setup = f"case $OMPI_COMM_WORLD_RANK in {' '.join(cases)} esac"
    if not own_shm:  # two nodes on one host would give their files there the same names
        setup += '; export OMPI_MCA_btl_vader_backing_directory="$TMPDIR"'
    settings = {
        "plm": "rsh",
        "plm_rsh_agent": "sublet-agent",
        "plm_rsh_no_tree_spawn": "1",
        "orte_leave_session_attached": "1",
        "if_base_do_not_resolve": "1",
        # Inside a Slurm job or the like, mpirun would take that job's nodes for its own.
        "ras": "^slurm,lsf,tm,gridengine",
        "rmaps": "seq",
        "hwloc_base_binding_policy": "none",
    }
    if first_node.address.startswith("127."):
        settings |= {"oob_tcp_if_include": "lo", "btl_tcp_if_include": "lo"}
    hosts = "".join(
        f"sublet-lease-{node}\n" if node else f"{socket.gethostname()}\n" for node in ranks.node_of
    )
    return {
        "node": ranks.node_rank,
        "nodes": max(ranks.node_of) + 1,
        "address": first_node.address,
        "port": first_node.launch_port,
        "secret": first_node.secret,
        "folder": folder,
        "files": {"sublet-agent": f"#!/bin/sh\n{_AGENT}\n", "hosts": hosts},
        "arguments": ["-n", str(len(ranks.node_of)), "--hostfile", f"{folder}/hosts", *_ON_EACH_RANK],
        # A job may set these otherwise.
        "defaults": {f"OMPI_MCA_{name}": value for name, value in settings.items()}
        | dict.fromkeys(["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"], "1"),
        "env": {"SUBLET_RANK_SETUP": setup, "TMPDIR": folder, "SHELL": "/bin/bash"},
    }
