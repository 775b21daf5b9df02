"""`sublet doctor`: checks of this host and its cluster, each with advice on how to mend a fault."""

import asyncio
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from sublet.accounting.coverage import describe_coverage, nodes_by_coverage
from sublet.auth import logins
from sublet.bus import server_info
from sublet.bus.connection import Bus
from sublet.bus.server_info import BrokerInfo
from sublet.client.aio import AsyncClient
from sublet.config.schema import Config
from sublet.contracts import storage
from sublet.contracts.cli_output import Check
from sublet.contracts.credentials import Credentials
from sublet.contracts.gpus import Gpu
from sublet.errors import SubletError
from sublet.files.transfer import transfer_on
from sublet.units import format_duration, format_size, plural
from sublet_executor.guests import accounts, lease_cgroups, resource_limits
from sublet_sensor.drivers import nvml
from sublet_sensor.service import open_driver
from sublet_supervisor.broker.nats_binary import OLDEST_FOR_A_CLUSTER

_SKEW_SECONDS = 2.0
_LOW_DISK_BYTES = 2**30
_NEARLY_FULL = 0.9
# A storage service takes a moment to follow a new leader.
_STORAGE_PATIENCE_SECONDS = 2


async def _check_driver(config: Config, is_node: bool) -> Check:
    if config.node.simulate:
        return Check("driver", "ok", plural(config.node.simulate, "simulated GPU"))
    try:
        return Check("driver", "ok", plural(await open_driver(nvml.Nvml(), seconds=10), "GPU"))
    except SubletError as error:
        problem, _, fix = str(error).partition("; ")
        return Check("driver", "fail" if is_node else "warn", problem, f"a node needs NVIDIA's driver; {fix}")


def _check_host(config: Config, is_node: bool) -> Iterator[Check]:
    if not nvml.in_private_pid_namespace():
        yield Check("pid namespace", "ok", "the host's")
    elif config.node.simulate or config.harvest.lend_in_pid_namespace:
        yield Check("pid namespace", "ok", "private, which these settings allow")
    else:
        fix = "run with the host's: docker run --pid=host, or hostPID: true"
        yield Check("pid namespace", "fail" if is_node else "warn", "private, so owners cannot be seen", fix)
    delegate = "run the node from the systemd unit in deploy/, which has Delegate=yes, on Linux 5.14 or later"
    if probe := lease_cgroups.create(f"doctor-{os.getpid()}"):
        lease_cgroups.remove(probe)
        if lacking := resource_limits.lacking():
            detail = f"guests are contained, but {', '.join(lacking)} cannot be capped by the kernel"
            yield Check("cgroups", "warn", detail, delegate)
        else:
            yield Check("cgroups", "ok", "guests are contained and capped")
    else:
        detail = "none may be made here, so keepers alone contain and cap guests"
        yield Check("cgroups", "warn", detail, delegate)
    if is_node and config.harvest.allow_exec:
        try:
            guests = accounts.GuestAccounts(config, personal=False, on_a_bus=True, secret_files=())
            if guests.no_sandbox:
                yield Check("guests", "warn", *guests.no_sandbox.split("; ", 1))
            else:
                yield Check("guests", "ok", "their accounts and sandbox are in order")
        except SubletError as error:
            yield Check("guests", "fail", *str(error).split("; ", 1))


def check_brokers(found: Sequence[BrokerInfo], expected: int) -> Iterator[Check]:
    names = ", ".join(f"{it.name} {it.version}" for it in found)
    old = [it for it in found if tuple(map(int, re.findall(r"\d+", it.version)[:3])) < OLDEST_FOR_A_CLUSTER]
    if len(found) < expected:
        has_majority = 2 * len(found) > expected
        fix = "start the others with sublet broker, and open their route ports (each broker's port plus 2000) to each other"
        detail = f"{len(found)} of {expected} answer: {names}"
        yield Check("broker", "warn" if has_majority else "fail", detail, fix)
    elif old and expected > 1:
        fix = "upgrade to 2.10.23 or newer: some before it lose streams when killed"
        yield Check("broker", "fail", names, fix)
    else:
        yield Check("broker", "ok", names)
    if not_storing := [it.name for it in found if not it.storing]:
        fix = "free its disk; it then restarts by itself"
        yield Check("fsync", "fail", f"{', '.join(not_storing)} stores nothing", fix)
    elif not_syncing := [it.name for it in found if not it.syncs_each_write]:
        detail = f"a power cut would lose jobs that {', '.join(not_syncing)} acknowledged"
        yield Check("fsync", "fail", detail, "set jetstream { sync_interval: always }, as sublet broker does")
    elif found:
        yield Check("fsync", "ok", "every write is synced")
    if found:
        worst = max(found, key=lambda it: abs(it.clock_skew_seconds))
        detail = f"{format_duration(abs(worst.clock_skew_seconds))} from {worst.name}"
        if abs(worst.clock_skew_seconds) > _SKEW_SECONDS:
            fix = "run chrony or another NTP client; only the times shown are affected"
            yield Check("clock", "warn", detail, fix)
        else:
            yield Check("clock", "ok", detail)


async def _check_cluster(credentials: Credentials, file: str | None) -> list[Check]:
    try:
        bus = await Bus.connect(credentials, "doctor")
    except SubletError as error:
        problem, _, fix = str(error).partition("; ")
        if fix:
            return [Check("credentials", "fail", problem, fix)]
        fix = "start it with sublet broker or sublet up, and open its port"
        return [Check("broker", "fail", problem, fix)]
    try:
        if file and os.stat(file).st_mode & 0o077:
            login = Check("credentials", "fail", f"others can read {file}", f"chmod 600 {file}")
        elif not bus.authenticated:
            login = Check("credentials", "fail", "the broker asks for none", "set it up with sublet init")
        else:
            transport = "over TLS" if credentials.ca else "without TLS"
            login = Check("credentials", "ok", f"{credentials.user}, {transport}")
        checks = [login, *check_brokers(await server_info.survey(bus), bus.replicas)]
        is_user = (credentials.user or "").startswith(logins.USER_PREFIX)
        if is_user or credentials.user == logins.HUB:
            checks.append(await _check_store(bus, as_hub=not is_user))
    finally:
        await bus.close()
    if is_user:
        async with AsyncClient(credentials=credentials) as client:
            try:
                gpus = await client.gpus()
                checks += [Check("scheduler", "ok", f"sees {plural(len(gpus), 'GPU')}"), *_check_holds(gpus)]
            except SubletError:
                checks.append(Check("scheduler", "fail", "none answers", "start one with sublet scheduler"))
    return checks


async def _check_store(bus: Bus, as_hub: bool) -> Check:
    """The storage service tries the store itself, so this finds what its own account and unit forbid."""
    link = transfer_on(bus, as_hub=as_hub, patience_seconds=_STORAGE_PATIENCE_SECONDS)
    try:
        await link.ask(storage.GetProcess())
    except SubletError:
        fix = "start a scheduler, which runs one, or upgrade it; until then no job's files are saved"
        return Check("store", "fail", "no storage service answers", fix)
    try:
        use = await link.ask(storage.CheckStore())
    except SubletError as error:
        problem, _, fix = str(error).partition("; ")
        usual = (
            "give the store free space, and let the scheduler's account write there: a folder must exist and, "
            "under systemd, be in ReadWritePaths, and S3 needs the AWS_ variables"
        )
        return Check("store", "fail", problem, usual if "doctor" in fix or not fix else fix)
    place = use.url or "the broker"
    detail = f"{format_size(use.used_bytes)} of {format_size(use.room_bytes)} used in "
    detail += f"your share of {place}" if use.is_share else place
    if use.used_bytes < _NEARLY_FULL * use.room_bytes:
        return Check("store", "ok", detail)
    fix = "free some with sublet discard, or give it more: checkpoints.storage, storage.share or storage.url"
    return Check("store", "warn", detail, fix)


def _check_holds(gpus: Sequence[Gpu]) -> Iterator[Check]:
    for coverage, nodes in nodes_by_coverage(gpus).items():
        detail = f"on {nodes}, {describe_coverage(coverage)}"
        fix = "until it works, owners there must use sublet claim; see docs/owners.md"
        yield Check("CUDA hold", "ok", detail) if coverage.covers else Check("CUDA hold", "warn", detail, fix)


def _check_disk(folder: Path) -> Check:
    free = shutil.disk_usage(folder).free
    detail = f"{format_size(free)} free in {folder}"
    if free > _LOW_DISK_BYTES:
        return Check("disk", "ok", detail)
    return Check("disk", "warn", detail, "free some")


async def run_checks(
    config: Config, credentials: Credentials | None, file: str | None, store: Path | None
) -> list[Check]:
    is_node = config.harvest.enabled
    checks = [
        await _check_driver(config, is_node),
        *await asyncio.to_thread(lambda: list(_check_host(config, is_node))),
    ]
    if credentials:
        checks += await _check_cluster(credentials, file)
    else:
        fix = "give --config, set SUBLET_CREDENTIALS, or start one with sublet up"
        checks.append(Check("credentials", "warn", "there is no cluster to check", fix))
    return checks + ([_check_disk(store)] if store and store.is_dir() else [])
