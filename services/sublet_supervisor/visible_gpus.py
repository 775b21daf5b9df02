"""Makes `sublet up` lend only the GPUs that CUDA_VISIBLE_DEVICES names."""

import re
from itertools import takewhile

from msgspec.structs import replace

from sublet.config.schema import Config
from sublet.contracts.sensor_link import CUDA_INDEX
from sublet.errors import SubletError

_NAME = re.compile(r"[0-9]{1,5}|GPU-[0-9a-fA-F-]+")


def limited_to(config: Config, cuda_visible_devices: str | None) -> Config:
    """The settings, with `node.gpus` taken from the variable's value if it is set."""
    if cuda_visible_devices is None:
        return config
    # CUDA takes no GPU after the first name that it cannot use, such as -1.
    names = tuple(takewhile(_NAME.fullmatch, map(str.strip, cuda_visible_devices.split(","))))
    simulated = config.node.simulate
    if simulated and not (names and all(name.isdigit() and int(name) < simulated for name in names)):
        return config  # the variable is about the machine's real GPUs
    if config.node.gpus not in (None, names):
        raise SubletError("CUDA_VISIBLE_DEVICES and node.gpus name different GPUs to lend; unset one of them")
    gpus = tuple(f"{CUDA_INDEX}{int(name)}" if name.isdigit() else name for name in names)
    return replace(config, node=replace(config.node, gpus=gpus))
