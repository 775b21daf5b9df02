"""Every runtime, by name. A job gets the first that its node enables and that accepts it."""

from sublet_executor.keeper.runtimes.bubblewrap import BubblewrapRuntime
from sublet_executor.keeper.runtimes.process import ProcessRuntime, Runtime

RUNTIMES: dict[str, type[Runtime]] = {it.name: it for it in (BubblewrapRuntime, ProcessRuntime)}
