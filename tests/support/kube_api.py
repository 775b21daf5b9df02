"""A real kube-apiserver and etcd on loopback. There is no kubelet, so tests write what one would."""

import json
import os
import ssl
import subprocess
import urllib.error
import urllib.request
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path

import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from sublet.host import processes
from sublet_kube import node_status
from tests.support.cluster import free_port, until
from tests.support.needs import need

ROOT = Path(__file__).parents[2]
MANIFESTS = ROOT / "deploy/kubernetes"
PROGRAMS = ROOT / ".venv/kube/bin"
PODS = "/api/v1/namespaces/default/pods"


class ApiServer:
    def __init__(self, folder):
        need(
            (PROGRAMS / "kube-apiserver").exists(),
            "needs Kubernetes: micromamba create -p .venv/kube -c conda-forge kubernetes-server kubernetes-client etcd",
        )
        self.folder = folder
        self._port, etcd_port = free_port(), free_port()
        self._etcd, self._peer = (f"http://127.0.0.1:{port}" for port in (etcd_port, etcd_port + 2000))
        self._ca = folder / "apiserver.crt"
        self._token = os.urandom(16).hex()
        self._processes = {}
        (folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        (folder / "accounts.key").write_bytes(
            ec.generate_private_key(ec.SECP256R1()).private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.TraditionalOpenSSL,
                serialization.NoEncryption(),
            )
        )
        self._admin = self._kubeconfig("admin", self._token)

    def _spawn(self, program, *flags):
        with open(self.folder / f"{program}.out", "ab") as log:
            self._processes[program] = subprocess.Popen(
                [PROGRAMS / program, *flags],
                env={},
                cwd=self.folder,
                stdout=log,
                stderr=log,
                preexec_fn=processes.stop_with_parent,
            )

    def start(self):
        if "etcd" not in self._processes:
            self._spawn(
                "etcd",
                *(f"--{it}-client-urls={self._etcd}" for it in ("listen", "advertise")),
                *(f"--{it}-peer-urls={self._peer}" for it in ("listen", "initial-advertise")),
                f"--initial-cluster=default={self._peer}",
                "--unsafe-no-fsync",
            )
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={self._etcd}",
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={self._port}"),
            *("--cert-dir=.", "--token-auth-file=tokens.csv", "--authorization-mode=RBAC"),
            *("--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"),
            *("--service-account-issuer=https://127.0.0.1", "--service-cluster-ip-range=10.0.0.0/24"),
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            # Every watch ends within 2 s, and `compact` makes the next one too old.
            *("--min-request-timeout=1", "--watch-cache=false"),
        )
        until(self._ready, "kube-apiserver")

    def _ready(self):
        assert self._processes["kube-apiserver"].poll() is None, (
            self.folder / "kube-apiserver.out"
        ).read_text()
        with suppress(OSError):
            return self.send("GET", "/readyz")[0] == 200

    def kill(self):
        self._processes["kube-apiserver"].kill()
        self._processes["kube-apiserver"].wait()

    def close(self):
        for process in self._processes.values():
            process.kill()
            process.wait()

    def _kubeconfig(self, name, token):
        cluster = {"server": f"https://127.0.0.1:{self._port}", "certificate-authority": str(self._ca)}
        content = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (path := self.folder / f"{name}.kubeconfig").write_text(json.dumps(content))
        return path

    def kubectl(self, *arguments):
        """Run kubectl as the admin, and return its output. A warning counts as a failure."""
        command = [PROGRAMS / "kubectl", "--kubeconfig", self._admin, *arguments]
        done = subprocess.run(
            command, env={"HOME": str(self.folder)}, capture_output=True, text=True, timeout=60
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    def rendered(self, overlay):
        found = yaml.safe_load_all(self.kubectl("kustomize", MANIFESTS / overlay))
        return {(it["kind"], it["metadata"]["name"]): it for it in found}

    @cached_property
    def _opener(self):
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self._ca))
        return urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)

    def send(self, method, path, body=None, token=None, one_line=False):
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        request = urllib.request.Request(
            f"https://127.0.0.1:{self._port}{path}",
            body and json.dumps(body).encode(),
            {"Authorization": f"Bearer {token or self._token}", "Content-Type": f"application/{kind}"},
            method=method,
        )
        try:
            reply = self._opener.open(request, timeout=30)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, (reply.readline() if one_line else reply.read()).decode()

    def call(self, method, path, body=None):
        status, text = self.send(method, path, body)
        assert status < 300, text
        return json.loads(text)

    def compact(self):
        """Forget history, as a busy cluster does within minutes."""
        for _ in range(2):
            made = self.call(
                "POST", "/api/v1/namespaces/default/configmaps", {"metadata": {"generateName": "x"}}
            )
        command = [
            PROGRAMS / "etcdctl",
            f"--endpoints={self._etcd}",
            "compact",
            made["metadata"]["resourceVersion"],
        ]
        subprocess.run(command, env={}, check=True, capture_output=True, timeout=60)

    def bind_pod(self, name, node, limits):
        container = {"name": "main", "image": "none", "resources": {"limits": limits}}
        return self.call(
            "POST", PODS, {"metadata": {"name": name}, "spec": {"nodeName": node, "containers": [container]}}
        )

    def set_phase(self, pod, phase):
        self.call("PATCH", f"{PODS}/{pod}/status", {"status": {"phase": phase}})

    def login(self, node):
        """The token that the kubelet would give the DaemonSet's pod on this Node, and a kubeconfig with it."""
        template = self.call("GET", "/apis/apps/v1/namespaces/sublet/daemonsets/sublet-node")["spec"][
            "template"
        ]
        spec = template["spec"] | {"nodeName": node}
        pod = self.call(
            "POST", "/api/v1/namespaces/sublet/pods", {"metadata": {"generateName": "p"}, "spec": spec}
        )
        bound = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"]}}
        path = f"/api/v1/namespaces/sublet/serviceaccounts/{spec['serviceAccountName']}/token"
        token = self.call("POST", path, {"spec": bound})["status"]["token"]
        return token, self._kubeconfig(node, token)


class KubeNode:
    """A Node object."""

    def __init__(self, server, name, taints=()):
        self.name = name
        self.path = f"/api/v1/nodes/{name}"
        self._server = server
        self._moment = datetime.now(UTC)
        server.call("POST", "/api/v1/nodes", {"metadata": {"name": name}, "spec": {"taints": taints}})
        self.token, self.kubeconfig = server.login(name)

    def get(self):
        return self._server.call("GET", self.path)

    def report(self, **ready):
        """Set the Ready condition, as a kubelet does. Returns the Node's version."""
        patch = {"status": {"conditions": [{"type": "Ready", **ready}]}}
        return self._server.call("PATCH", f"{self.path}/status", patch)["metadata"]["resourceVersion"]

    def turn_ready(self):
        self.report(status="False")
        self._moment += timedelta(seconds=1)
        return self.report(status="True", lastTransitionTime=self._moment.strftime("%Y-%m-%dT%H:%M:%SZ"))

    def since(self, version):
        """Every state that the Node has had since that version."""
        return [json.loads(line)["object"] for line in self._watch(version).splitlines()]

    def _watch(self, version, one_line=False):
        query = f"watch=1&timeoutSeconds=1&fieldSelector=metadata.name={self.name}&resourceVersion={version}"
        return self._server.send("GET", f"/api/v1/nodes?{query}", one_line=one_line)[1]

    def until(self, status, reason, tainted, saying=""):
        """Wait until the Node's latest change to Ready is validated and it shows this condition. Returns the Node."""

        def matches():
            node = self.get()
            shown = seen[0] = condition_of(node)
            edge = node["metadata"].get("annotations", {}).get(node_status.VALIDATED, "")
            if (
                edge.endswith(f"/{int(self._moment.timestamp())}")
                and (shown.get("status"), shown.get("reason"), is_tainted(node)) == (status, reason, tainted)
                and saying in shown["message"]
            ):
                return node
            self._watch(node["metadata"]["resourceVersion"], one_line=True)  # far cheaper than asking again
            return None

        seen = [None]
        return until(matches, [status, reason, tainted, saying, seen])


def condition_of(node, kind="GPUStraggler"):
    return next((it for it in node["status"].get("conditions", ()) if it["type"] == kind), {})


def is_tainted(node):
    return {"key": "sunk.coreweave.com/zombie-quarantine", "effect": "NoSchedule"} in node["spec"].get(
        "taints", ()
    )
