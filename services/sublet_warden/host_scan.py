"""One look at everything that runs for a user on this host."""

from sublet.host import processes
from sublet_warden import process_stats, saved_limits
from sublet_warden.gpu_users import GpuUsers
from sublet_warden.slices import Slices, unit_of
from sublet_warden.usage import GpuShare, HostScan, Party
from sublet_warden.user_lookup import UserLookup


def look(slices: Slices, accounts: UserLookup, node: GpuUsers) -> HostScan:
    view, users = node.view(), accounts.of(slices.uids())
    clock = saved_limits.now().clock
    # These first, so that they are read at the time that the look gives.
    totals = {uid: slices.cpu_seconds(uid) for uid in users}
    shares = {it.uuid: GpuShare(it.utilization_pct, it.guests_memory_bytes) for it in view.gpus}
    parties, guests = {}, set()
    for tenant in view.tenancy.tenants:
        # A process's time passes to its parent when it is reaped, and in the end to the keeper. Reading
        # parents first can miss it for one look, and never counts it twice.
        keeper = process_stats.read(tenant.keeper_pid)
        found = process_stats.read_all(processes.descendants(tenant.keeper_pid))
        guests |= {it.pid for it in found}
        living = sum(it.cpu_seconds + it.reaped_cpu_seconds for it in found)
        parties[tenant.lease_id] = Party(
            kind="guest",
            user=tenant.user,
            processes=found,
            cpu_seconds=keeper.reaped_cpu_seconds + living if keeper else None,
            memory_bytes=sum(it.memory_bytes for it in found),
            gpus=tuple(shares.get(uuid, GpuShare(None, None)) for uuid in tenant.gpus),
        )
    for uid, account in users.items():
        pids = slices.pids(uid)
        parties[unit_of(uid)] = Party(
            kind="login",
            user=account.name,
            uid=uid,
            groups=account.groups,
            processes=process_stats.read_all(pids),
            cpu_seconds=totals[uid],
            memory_bytes=slices.memory_bytes(uid),
            gpus=view.gpus_of(pids - guests),
        )
    return HostScan(clock, parties)
