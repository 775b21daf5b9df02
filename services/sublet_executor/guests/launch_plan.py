"""The orders for a guest's first process: its variables, its folder, its account and its confinement."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sublet import simulated
from sublet.contracts.gpus import Gpu
from sublet.contracts.leases import Grant
from sublet.host import paths
from sublet_executor.core import devices
from sublet_executor.core.lease import PULSE_EPOCH, Execute
from sublet_executor.guests import leftovers, ranks
from sublet_executor.guests.accounts import GuestAccounts
from sublet_executor.guests.resource_limits import Enforcement, LeaseLimits, ResourceLimits

if TYPE_CHECKING:
    from sublet.config.schema import Config

from typing import NamedTuple

_CREDENTIALS = (
    "NATS_",
    "SUBLET_CREDENTIALS",
    "OTEL_EXPORTER_OTLP_HEADERS",
    "OTEL_EXPORTER_OTLP_TRACES_HEADERS",
)
_MINIMAL = ("HOME", "USER", "LOGNAME", "LANG", "TZ", "SUBLET_STATE")
_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"


class LaunchPlanner:
    def __init__(self, config: Config, personal: bool, policy: GuestAccounts, caps: ResourceLimits) -> None:
        self._config = config
        self._policy = policy
        self._caps = caps
        self._mark = {leftovers.MARKER: leftovers.mark(config.node.directory)}
        settings = tuple(f"SUBLET_{name.upper()}" for name in config.__struct_fields__)
        self._own = {k: v for k, v in os.environ.items() if not k.startswith(_CREDENTIALS + settings)}
        base = self._own if personal else {name: os.environ[name] for name in _MINIMAL if name in os.environ}
        # Python holds back what it prints into a pipe, and output is meant to be live.
        self._base = {"PATH": _DEFAULT_PATH, "PYTHONUNBUFFERED": "1", **base}
        if config.node.simulate:
            folder = os.path.realpath(config.node.directory)
            self._base[simulated.FOLDER_VARIABLE] = os.path.join(folder, paths.SIMULATED_DIR)
        # The index of a simulated GPU would name a real one, which is not Sublet's to lend.
        self._indices_safe = not (config.node.simulate and os.path.exists("/dev/nvidiactl"))
        self._default_cwd = os.getcwd() if personal else None

    def limits(self, grant: Grant, gpus: Sequence[Gpu]) -> LeaseLimits:
        if grant.epoch == PULSE_EPOCH:
            return LeaseLimits(0, 0, 0)
        return self._caps.limits(grant.launch, len(grant.gpus), len(gpus))

    def enforcement(self, grant: Grant, gpus: Sequence[Gpu], cgroup: Path | None) -> Enforcement:
        return self._caps.enforce(
            self.limits(grant, gpus), cgroup, min(gpu.index for gpu in gpus if gpu.uuid in grant.gpus)
        )

    def orders(
        self,
        start: Execute,
        gpus: Sequence[Gpu],
        gpu_count: int,
        cgroup: Path | None,
        traceparent: str,
        folders: Folders,
    ) -> dict[str, object]:
        """As `sublet_executor.keeper.exec_guest` reads them. A pulse is Sublet's own code, and runs as the node does."""
        grant = start.grant
        launch, pulse = grant.launch, grant.epoch == PULSE_EPOCH
        sandbox = None if pulse else self._policy.sandbox
        account = None if pulse else self._policy.account_of(launch.user)
        enforcement = self.enforcement(grant, gpus, cgroup)
        visible = self._device_names(grant, gpus, gpu_count)
        described = mpi = None
        if launch.ranks and start.first_node:
            described = ranks.describe(
                launch.ranks, visible, start.cores, self._caps.cpus_of, start.first_node
            )
            if launch.ranks.mpi and folders.temporary:
                mpi = ranks.under_mpi(launch.ranks, described, start.first_node, folders.temporary)
        env = {
            **self._base,
            **({"HOME": account.home, "USER": account.name, "LOGNAME": account.name} if account else {}),
            **(self._own if pulse else launch.env),
            "CUDA_VISIBLE_DEVICES": ",".join(visible),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "SUBLET_JOB_ID": launch.job_id,
            "SUBLET_ATTEMPT": str(launch.attempt),
            "TRACEPARENT": traceparent,
            **({"SUBLET_CHECKPOINT_DIR": folders.checkpoint} if folders.checkpoint else {}),
            **self._mark,
        }
        allowed = None if pulse else self._config.guests.allow_commands
        return {
            "command": list(launch.command),
            "cwd": launch.cwd or self._default_cwd,
            "env": env,
            "node_path": self._base["PATH"],
            "asked_for": list(launch.env),
            "allow": None if allowed is None else list(allowed),
            "account": account and (account.uid, account.gid, account.groups),
            # A pulse that waited for the CPU would look like a GPU that stalls.
            "gives_way": not pulse,
            "writes": enforcement.writes,
            "cores": self._caps.cpus_of(start.cores) if start.cores else enforcement.cores,
            "ranks": described,
            "mpi": mpi,
            "sandbox": sandbox
            and {
                "program": sandbox.program,
                "mounts": sandbox.mounts(launch.user),
                "users_folders": sandbox.own_folders(launch.user),
                "read_only": sandbox.read_only(),
                "hidden": [*sandbox.hidden, *((folder, True) for folder in folders.others)],
                "own": [folder for folder in (folders.checkpoint, folders.temporary) if folder],
                "devices": sandbox.devices([gpu for gpu in gpus if gpu.uuid in grant.gpus]),
                "sets_argv0": sandbox.sets_argv0,
                "env": self._mark,
            },
        }

    def _device_names(self, grant: Grant, gpus: Sequence[Gpu], gpu_count: int) -> Sequence[str]:
        by_index = (grant.launch.pin or self._config.harvest.pin) == "index"
        if not (by_index and self._indices_safe and devices.all_identified(gpus, gpu_count)):
            return grant.gpus
        # In the sandbox CUDA finds only the leased GPUs, and numbers those.
        seen = [gpu for gpu in gpus if gpu.uuid in grant.gpus] if self._policy.sandbox else gpus
        order = [gpu.uuid for gpu in devices.in_pci_order(seen)]
        return [str(order.index(uuid)) for uuid in grant.gpus]


class Folders(NamedTuple):
    """A lease's own, and the folders that hold other leases'."""

    checkpoint: str | None = None
    temporary: str | None = None
    others: tuple[str, ...] = ()
