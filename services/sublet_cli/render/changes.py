"""What a command cancelled, held, released or updated, as one line."""

from sublet.contracts.scheduler_api import Cancelled, Changed
from sublet.units import plural

_MOST_SHOWN = 20
_DONE = {"cancel": "cancelled", "hold": "held", "release": "released", "update": "updated"}


def line(changed: Cancelled | Changed, action: str) -> str:
    ids = changed.job_ids
    shown = ", ".join(ids[:_MOST_SHOWN]) + (", ..." if len(ids) > _MOST_SHOWN else "")
    parts = [f"{plural(len(ids), 'job')}: {shown}"] if ids else []
    if tasks := changed.waiting_tasks:
        arrays = ", ".join([*tasks][:_MOST_SHOWN]) + (", ..." if len(tasks) > _MOST_SHOWN else "")
        parts.append(
            f"{plural(sum(tasks.values()), 'waiting task')} of {'jobs' if len(tasks) > 1 else 'job'} {arrays}"
        )
    return f"{_DONE[action]} {'; and '.join(parts)}" if parts else f"nothing was left to {action}"
