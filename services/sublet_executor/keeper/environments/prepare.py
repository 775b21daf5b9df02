"""The steps between a guest's entering its sandbox and the search for its program."""

from __future__ import annotations

import os
from contextlib import suppress

from sublet_executor.keeper.environments.cache_layout import FILES
from sublet_executor.keeper.environments.images import Image
from sublet_executor.keeper.environments.setups import Setup

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sublet_executor.keeper.environments.registry_proxy import RegistryProxy
    from sublet_executor.keeper.protocol import Environment


def link_cache(wanted: Environment) -> None:
    """Make ~/.cache lead to the user's cache, if the home is the lease's. A job can do without it."""
    if wanted["cache"] and wanted["lease_home"]:
        with suppress(OSError):
            with suppress(FileExistsError):
                os.mkdir(f"{wanted['cache']}/{FILES}", 0o700)
            os.symlink(f"{wanted['cache']}/{FILES}", f"{wanted['lease_home']}/.cache")


def prepare(wanted: Environment, env: dict[str, str], command: list[str], proxy: RegistryProxy) -> bool:
    """Give this process the job's image and the result of its set-up, and change `env` to match.

    Returns whether either takes the place of the user's Python environment.
    """
    try:
        image = Image(wanted, env, proxy) if wanted["image"] else None
        environment = Setup(wanted, env, command, image).apply(proxy) if wanted["setup"] else None
    finally:
        proxy.close()
    if image:
        image.enter()
    return bool(image or environment)
