"""The environment and folder that a guest starts in."""

import os
from collections.abc import Sequence

from sublet import paths, simulated
from sublet.config import Config, keys, variable
from sublet.contracts.gpus import Gpu
from sublet.contracts.leases import Grant
from sublet_executor import devices, leftovers

_CREDENTIALS = (
    "NATS_",
    "SUBLET_AUTH_TOKEN",
    "OTEL_EXPORTER_OTLP_HEADERS",
    "OTEL_EXPORTER_OTLP_TRACES_HEADERS",
)
_MINIMAL = ("HOME", "USER", "LOGNAME", "LANG", "TZ", "SUBLET_STATE")
_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"


class Environment:
    def __init__(self, config: Config) -> None:
        self._pin = config.harvest.pin
        self._node_dir = config.node.directory
        if config.node.inherit_environment:
            settings = {variable(key) for key in keys()}
            base = {
                k: v for k, v in os.environ.items() if not k.startswith(_CREDENTIALS) and k not in settings
            }
        else:
            base = {name: os.environ[name] for name in _MINIMAL if name in os.environ}
        # Python holds back what it prints into a pipe, and output is meant to be live.
        self._base = {"PATH": _DEFAULT_PATH, "PYTHONUNBUFFERED": "1", **base}
        if config.node.simulate:
            self._base[simulated.FOLDER_VARIABLE] = os.path.join(self._node_dir, paths.SIMULATED_DIR)
        # The index of a simulated GPU would name a real one, which is not Sublet's to lend.
        self._indices_safe = not (config.node.simulate and os.path.exists("/dev/nvidiactl"))
        home = base.get("HOME", "/")
        self._default_cwd = os.getcwd() if config.node.inherit_environment else home

    def cwd(self, grant: Grant) -> str:
        return grant.launch.cwd or self._default_cwd

    def variables(
        self, grant: Grant, gpus: Sequence[Gpu], gpu_count: int, traceparent: str
    ) -> dict[str, str]:
        launch = grant.launch
        names = grant.gpus
        if (
            (launch.pin or self._pin) == "index"
            and self._indices_safe
            and devices.all_identified(gpus, gpu_count)
        ):
            order = [gpu.uuid for gpu in devices.in_pci_order(gpus)]
            names = tuple(str(order.index(uuid)) for uuid in names)
        return {
            **self._base,
            "PWD": self.cwd(grant),
            **launch.env,
            "CUDA_VISIBLE_DEVICES": ",".join(names),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "SUBLET_JOB_ID": launch.job_id,
            "SUBLET_ATTEMPT": str(launch.attempt),
            "TRACEPARENT": traceparent,
            leftovers.MARKER: self._node_dir,
        }
