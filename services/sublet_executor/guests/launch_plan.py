"""Makes the launch plan for a guest's first process: its variables, folder, account, limits and runtime."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from sublet import simulated
from sublet.config.schema import Config
from sublet.contracts.layouts import Rendezvous
from sublet.contracts.leases import Grant
from sublet.contracts.shell import is_a_launchers
from sublet.host import paths
from sublet_executor.core import devices
from sublet_executor.core.lease import Lease
from sublet_executor.core.node import NodeState
from sublet_executor.guests import from_shell, image_tools, in_copy, leftovers, ranks
from sublet_executor.guests.accounts import GuestAccounts
from sublet_executor.guests.guest_cgroups import GuestCgroups
from sublet_executor.guests.resource_limits import Enforcement, LeaseLimits, ResourceLimits
from sublet_executor.keeper.runtimes import sandbox_contents
from sublet_executor.keeper.runtimes.process import ProcessRuntime, Runtime

if TYPE_CHECKING:
    from sublet_executor.keeper.protocol import Environment, LaunchPlan
    from sublet_executor.keeper.runtimes.process import Guest

_CREDENTIALS = (
    "NATS_",
    "SUBLET_CREDENTIALS",
    "OTEL_EXPORTER_OTLP_HEADERS",
    "OTEL_EXPORTER_OTLP_TRACES_HEADERS",
)
_MINIMAL = ("HOME", "USER", "LOGNAME", "LANG", "TZ", "LD_LIBRARY_PATH", "SUBLET_STATE")
# Under `sublet up`, these would name folders that a sandbox hides.
_FOLDER_VARIABLES = ("TMPDIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME")
# An image brings its own software, so it gets only these of the node's variables.
_FOR_IMAGES = re.compile(
    r"HOME|USER|LOGNAME|TZ|PYTHONUNBUFFERED|SUBLET_\w+|SSL_CERT_FILE|(?i:(https?|no)_proxy)"
)
_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
TEMPORARY_FOLDERS = ("home", from_shell.LACKING_FOLDER, *sandbox_contents.PRIVATE.values())


class Folders(NamedTuple):
    checkpoint: str | None = None
    # It holds the folders in `TEMPORARY_FOLDERS`, and is deleted with the lease.
    temporary: str | None = None
    # The folders that hold other leases' folders.
    others: tuple[str, ...] = ()
    # Each kept folder that the guest cannot write on the host, with the folder in `temporary` to put there.
    stand_ins: tuple[tuple[str, str], ...] = ()
    # The job's copy of its sent folder: where the guest finds it, and where it is on the host.
    copy: tuple[str, str] | None = None
    # The user's cache, which outlasts the lease.
    cache: str | None = None


class LaunchPlanner:
    def __init__(
        self, config: Config, personal: bool, node: NodeState, accounts: GuestAccounts, caps: ResourceLimits
    ) -> None:
        self._config = config
        self._node = node
        self._accounts = accounts
        self._caps = caps
        self._mark = {leftovers.MARKER: leftovers.mark(config.node.directory)}
        settings = tuple(f"SUBLET_{name.upper()}" for name in config.__struct_fields__)
        self._own = {k: v for k, v in os.environ.items() if not k.startswith(_CREDENTIALS + settings)}
        base = self._own if personal else {name: os.environ[name] for name in _MINIMAL if name in os.environ}
        base = {name: value for name, value in base.items() if not is_a_launchers(name)}
        if accounts.gives_homes:
            base = {name: value for name, value in base.items() if name not in _FOLDER_VARIABLES}
        # Python holds back what it prints into a pipe, and output is meant to be live.
        self._base = {"PATH": _DEFAULT_PATH, "PYTHONUNBUFFERED": "1", **base}
        folder = os.path.realpath(config.node.directory)
        if config.node.simulate:
            self._base[simulated.FOLDER_VARIABLE] = os.path.join(folder, paths.SIMULATED_DIR)
        self._base_for_images = {name: it for name, it in self._base.items() if _FOR_IMAGES.fullmatch(name)}
        self._nodes_folders = [folder, *([os.path.dirname(folder)] if personal else ())]
        self._image_tools = image_tools.find()
        self.has_apptainer = self._image_tools.apptainer is not None
        # The index of a simulated GPU would name a real one, which is not Sublet's to lend.
        self._indices_safe = not (config.node.simulate and os.path.exists("/dev/nvidiactl"))
        self._default_cwd = None if accounts.gives_homes else os.getcwd()

    def enforcement(self, lease: Lease, cgroup: GuestCgroups) -> Enforcement:
        grant = lease.grant
        limits = LeaseLimits(0, 0, 0)
        if lease.kind != "pulse":
            limits = self._caps.limits(grant.launch, len(grant.gpus), len(self._node.gpus))
        return self._caps.enforce(limits, cgroup, min(self._node.indices(grant.gpus), default=0))

    def view(self, grant: Grant, folders: Folders) -> list[tuple[str, str]] | None:
        """What a job's sandbox shows, if it has one."""
        runtime = next(it for it in self._accounts.runtimes if it.accepts(grant.launch))
        return runtime.view(self._guest(grant, folders, self._accounts.own_home_of(grant.launch.user), 0))

    def plan(
        self,
        lease: Lease,
        first_node: Rendezvous | None,
        caps: Enforcement,
        traceparent: str,
        folders: Folders,
    ) -> LaunchPlan:
        """Make a lease's plan. A pulse is Sublet's own code, and runs as the node does."""
        launch, pulse = lease.grant.launch, lease.kind == "pulse"
        runtimes = [ProcessRuntime()] if pulse else self._accounts.runtimes
        runtime = next(it for it in runtimes if it.accepts(launch))
        account = None if pulse else self._accounts.account_of(launch.user)
        allowlist = None if pulse else self._config.guests.allow_commands
        visible = self._device_names(lease, runtime)
        own_ranks = mpi = None
        if launch.ranks and first_node:
            if not runtime.has_network:  # all the ranks are here, and the sandbox has a loopback of its own
                first_node = replace(first_node, address="127.0.0.1")
            own_ranks = ranks.describe(launch.ranks, visible, lease.cores, self._caps.cpus_of, first_node)
            if launch.ranks.mpi and folders.temporary:
                folder = f"{folders.temporary}/tmp"
                mpi = ranks.plan_mpi(launch.ranks, own_ranks, first_node, folder, runtime.is_sandbox)
        has_home = folders.temporary and self._accounts.gives_homes
        own_home = None if pulse else self._accounts.own_home_of(launch.user)
        checkpoint = (
            sandbox_contents.CHECKPOINT_PATH
            if runtime.is_sandbox and folders.checkpoint
            else folders.checkpoint
        )
        job_env = from_shell.job_variables(launch, self._base, allowlist is not None)
        env = {
            **from_shell.inherited(self._base_for_images if launch.image else self._base, launch),
            **({"HOME": account.home, "USER": account.name, "LOGNAME": account.name} if account else {}),
            **({"HOME": f"{folders.temporary}/home"} if has_home else {}),
            **(self._own if pulse else job_env),
            "CUDA_VISIBLE_DEVICES": ",".join(visible),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "SUBLET_JOB_ID": launch.job_id,
            "SUBLET_ATTEMPT": str(launch.attempt),
            "TRACEPARENT": traceparent,
            **({"SUBLET_CHECKPOINT_DIR": checkpoint} if checkpoint else {}),
            **self._mark,
        }
        cwd = launch.cwd
        if launch.sync and folders.copy:
            cwd = in_copy.working_folder(launch.sync, cwd, folders.copy[1])
            env |= in_copy.variables(launch.sync, folders.copy[0], env, may_import=allowlist is None)
        return {
            "command": list(launch.command),
            "cwd": cwd or self._default_cwd,
            "env": env,
            "own_home": None if "HOME" in launch.env else own_home,
            "mark": self._mark,
            "allowlist": None if allowlist is None else list(allowlist),
            "job_variables": list(job_env),
            "shell": from_shell.plan(
                launch, folders.temporary, None if pulse else self.view(lease.grant, folders)
            ),
            "node_path": self._base["PATH"],
            "account": (account.uid, account.gid, account.groups) if account else None,
            # A pulse that waited for the CPU would look like a GPU that stalls.
            "low_priority": not pulse,
            "stand_ins": list(folders.stand_ins),
            "cgroup_writes": caps.writes,
            "cores": self._caps.cpus_of(lease.cores) if lease.cores else caps.cores,
            "ranks": own_ranks,
            "mpi": mpi,
            "environment": self._environment(lease.grant, runtime, folders, env),
            "runtime": runtime.name,
            "runtime_options": runtime.options(
                self._guest(lease.grant, folders, own_home, caps.limits.memory_bytes)
            ),
        }

    def _environment(
        self, grant: Grant, runtime: Runtime, folders: Folders, env: dict[str, str]
    ) -> Environment:
        launch, guests = grant.launch, self._config.guests
        listed = [it.replace("{user}", launch.user) for it in (*guests.readable, *guests.writable)]
        has_home = folders.temporary and self._accounts.gives_homes
        return {
            "cache": folders.cache,
            "lease_home": f"{folders.temporary}/home" if has_home else None,
            "setup": launch.setup,
            "image": launch.image,
            "registries": None if runtime.has_network else list(guests.registries),
            "is_own_copy": folders.copy is not None,
            "kept": list(launch.keep),
            "nodes_folders": [*self._nodes_folders, *folders.others],
            "submission": f"{grant.start_id} {launch.job_id.partition('_')[0]}",
            "apptainer": self._image_tools.apptainer,
            "driver_files": self._image_tools.driver_files if launch.image else [],
            "shown": [*folders.others, *listed, *filter(None, [env.get(simulated.FOLDER_VARIABLE)])],
        }

    def _guest(self, grant: Grant, folders: Folders, own_home: str | None, memory_bytes: int) -> Guest:
        return {
            "launch": grant.launch,
            "gpus": [gpu for gpu in self._node.gpus if gpu.uuid in grant.gpus],
            "checkpoint": folders.checkpoint,
            "temporary": folders.temporary,
            "others": folders.others,
            "cache": folders.cache,
            "own_home": own_home,
            "memory_bytes": memory_bytes,
        }

    def _device_names(self, lease: Lease, runtime: Runtime) -> list[str]:
        grant, gpus = lease.grant, self._node.gpus
        by_index = (grant.launch.pin or self._config.harvest.pin) == "index"
        seen = [gpu for gpu in gpus if gpu.uuid in grant.gpus] if runtime.is_sandbox else gpus
        count = len(grant.gpus) if runtime.is_sandbox else self._node.gpu_count
        # CUDA may leave out a GPU that has MIG on or does not answer, and number the rest differently.
        doubtful = any(
            not gpu.simulated and (gpu.state == "unknown" or gpu.memory_total_bytes is None)
            for gpu in seen
            if gpu.uuid not in grant.gpus
        )
        safe = self._indices_safe or runtime.is_sandbox
        if doubtful or not (by_index and safe and devices.all_identified(seen, count)):
            return list(grant.gpus)
        order = [gpu.uuid for gpu in devices.in_pci_order(seen)]
        return [str(order.index(uuid)) for uuid in grant.gpus]
