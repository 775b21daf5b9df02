"""The manifests' containers as local processes. Volumes become folders, and listeners move to loopback."""

import base64
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from sublet.config import schema
from sublet.host import paths, processes
from tests.support.cluster import SUBLET, clean_environment, free_port, http
from tests.support.host_view import as_in_a_container


class Container:
    def __init__(self, server, objects, workload, name, host, node=None, env=None, **settings):
        """`objects` are a rendered overlay, and `host` is the folder that stands for the machine."""
        pod = next(
            it["spec"]["template"]["spec"]
            for (_, named), it in objects.items()
            if named == workload and "template" in it["spec"]
        )
        self._spec = next(it for it in pod["containers"] if it["name"] == name)
        self._node_name = node.name if node else ""
        self._host = host
        self._mounts = {it["mountPath"]: self._mount(server, pod, it) for it in self._spec["volumeMounts"]}
        self._port = free_port()
        self.log = host / f"{workload}-{name}.log"
        self.process = None

        given = {}
        for source in self._spec.get("envFrom", ()):
            if not source.get("secretRef", {}).get("optional"):
                given |= objects["ConfigMap", source["configMapRef"]["name"]]["data"]
        for it in self._spec.get("env", ()):
            assert "value" in it or it["valueFrom"] == {"fieldRef": {"fieldPath": "spec.nodeName"}}
            given[it["name"]] = self._local(it.get("value", self._node_name))
        assert given.get("SUBLET_METRICS_HOST") is None or "SUBLET_AUTH_TOKEN_FILE" in given
        self.env = given | {
            name: value for name, value in clean_environment().items() if name.startswith("SUBLET_")
        }
        self.env |= {"PATH": f"{Path(SUBLET).parent}:{os.defpath}", "SUBLET_METRICS_HOST": "127.0.0.1"}
        self.env |= {"SUBLET_STATE": str(host / "none"), "SUBLET_PORTS_KUBE": str(self._port)}
        defaults = {
            "SUBLET_NODE_DIRECTORY": paths.FLEET_NODE_DIR,
            "SUBLET_HEALTH_DIRECTORY": paths.FLEET_PERSISTENT_DIR,
            "SUBLET_KUBE_CHECKPOINT": schema.Kube().checkpoint,
        }
        self.env |= {variable: self._local(path) for variable, path in defaults.items()}
        if "/var/run/secrets/kubernetes.io/serviceaccount" in self._mounts:
            self.env["KUBECONFIG"] = str(node.kubeconfig)
        self.env |= {f"SUBLET_{key.upper()}": str(value) for key, value in settings.items()} | (env or {})

    def _mount(self, server, pod, mount):
        volume = next((it for it in pod["volumes"] if it["name"] == mount["name"]), {})
        secret = volume.get("secret", {}).get("secretName")
        folder = self._host / (secret or mount["name"])
        folder.mkdir(parents=True, exist_ok=True)
        if secret and not any(folder.iterdir()):
            for key, value in server.call("GET", f"/api/v1/namespaces/sublet/secrets/{secret}")[
                "data"
            ].items():
                paths.write_atomically(folder / key, base64.b64decode(value), volume["secret"]["defaultMode"])
        return folder / mount.get("subPathExpr", "").replace("$(NODE_NAME)", self._node_name)

    def _local(self, text):
        """Map a path in the container to a local one. A path outside every volume maps to a missing file."""
        if not text.startswith("/"):
            return text.replace("$(NODE_NAME)", self._node_name)
        inside = next((it for it in self._mounts if Path(text).is_relative_to(it)), None)
        return str(self._mounts[inside] / Path(text).relative_to(inside) if inside else self._host / "none")

    def start(self):
        added = self._spec["securityContext"]["capabilities"].get("add", ())
        bounds = ",".join(["-all", *(f"+{it.lower()}" for it in added)])
        prefix = ["setpriv", "--no-new-privs", f"--bounding-set={bounds}"] if os.geteuid() == 0 else []
        if os.geteuid() == 0 and "SUBLET_HARVEST_ALLOW_EXEC" in self.env:
            prefix = [*as_in_a_container("/run/host-proc" in self._mounts), *prefix]
        with open(self.log, "ab") as log:
            self.process = subprocess.Popen(
                [*prefix, *map(self._local, self._spec["command"])],
                env=self.env,
                cwd="/",
                stdout=log,
                stderr=log,
                preexec_fn=processes.stop_with_parent,
            )
        return self

    def kill(self):
        for pid in [*processes.children(self.process.pid), self.process.pid]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()

    def stop(self):
        self.process.terminate()
        return self.process.wait(40)

    def metric(self, prefix):
        """The sum of the kube service's series that begin so."""
        lines = http(f"http://127.0.0.1:{self._port}/metrics")[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(prefix))
