"""Reads what every login user and every guest on this host is using at one moment."""

from sublet.host import processes
from sublet_warden import process_stats, saved_limits
from sublet_warden.gpu_users import GpuUsers
from sublet_warden.slices import Slices, unit_of
from sublet_warden.usage import Consumer, GpuShare, HostScan
from sublet_warden.user_lookup import UserLookup


def scan(slices: Slices, accounts: UserLookup, gpu_users: GpuUsers) -> HostScan:
    view, users = gpu_users.view(), accounts.of(slices.uids())
    clock = saved_limits.now().clock
    # CPU totals are read first, so that they match the scan's time.
    totals = {uid: slices.cpu_seconds(uid) for uid in users}
    shares = {it.uuid: GpuShare(it.utilization_pct, it.guests_memory_bytes) for it in view.gpus}
    consumers, guests = {}, set()
    for tenant in view.tenancy.tenants:
        # A process's time passes to its parent when it is reaped, and in the end to the keeper. Reading
        # parents first can miss that time for one scan, but never counts it twice.
        keeper = process_stats.read(tenant.keeper_pid)
        found = process_stats.read_all(processes.descendants(tenant.keeper_pid))
        guests |= {it.pid for it in found}
        living = sum(it.cpu_seconds + it.reaped_cpu_seconds for it in found)
        consumers[tenant.lease_id] = Consumer(
            kind="guest",
            user=tenant.user,
            processes=found,
            cpu_seconds=keeper.reaped_cpu_seconds + living if keeper else None,
            memory_bytes=sum(it.memory_bytes for it in found),
            gpus=tuple(shares.get(uuid, GpuShare(None, None)) for uuid in tenant.gpus),
        )
    for uid, account in users.items():
        pids = slices.pids(uid)
        consumers[unit_of(uid)] = Consumer(
            kind="login",
            user=account.name,
            uid=uid,
            groups=account.groups,
            processes=process_stats.read_all(pids),
            cpu_seconds=totals[uid],
            memory_bytes=slices.memory_bytes(uid),
            gpus=view.gpus_of(pids - guests),
        )
    return HostScan(clock, consumers)
