"""The shipped manifests against a real API server, with their containers run as processes on simulated GPUs."""

import json
import os
import re
import subprocess
from contextlib import aclosing
from pathlib import Path

import pytest

import sublet
from sublet import simulated
from sublet.client.local_sensor import ask
from sublet.contracts.health_api import ClearQuarantine, GetHealth, SetQuarantine
from sublet.host import processes
from sublet_kube import node_status
from sublet_kube.kube_client import KubeClient, Stale
from tests.support.cluster import SUBLET, alive, free_port, until
from tests.support.kube_api import MANIFESTS, PODS, ApiServer, KubeNode, condition_of, is_tainted
from tests.support.kube_pods import Container

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.xdist_group("kube")]

OURS = {"key": node_status.TAINT_KEY, "effect": "NoSchedule"}
THEIRS = [
    {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"},
    {"key": "maintenance", "effect": "NoExecute", "timeAdded": "2026-01-02T03:04:05Z"},
]
QUICK = {"node_simulate": 2, "node_containment": "subreaper", "health_poll": 0.1, "harvest_idle_window": 0.2}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    made = ApiServer(tmp_path_factory.mktemp("kube"))
    try:
        made.start()
        made.call(
            "POST",
            "/apis/node.k8s.io/v1/runtimeclasses",
            {"metadata": {"name": "nvidia"}, "handler": "nvidia"},
        )
        made.kubectl("apply", "-k", MANIFESTS)
        made.kubectl(
            "-n", "sublet", "create", "secret", "generic", "sublet-token", "--from-literal=token=secret"
        )
        yield made
    finally:
        made.close()


@pytest.fixture
def run(server, scratch):
    """Starts one container of an overlay. Its log is shown if the test fails."""
    started, overlays = [], {}

    def start(workload, name, node=None, overlay=".", **settings):
        objects = overlays[overlay] = overlays.get(overlay) or server.rendered(overlay)
        host = scratch / (node.name if node else workload)
        started.append(Container(server, objects, workload, name, host, node, **settings).start())
        return started[-1]

    yield start
    codes = [it.stop() for it in reversed(started)]
    logs = "".join(f"--- {it.log}\n{it.log.read_text()}" for it in started)
    print(logs)
    server.call("DELETE", "/api/v1/nodes")
    assert not any(codes)
    assert "Traceback" not in logs


@pytest.fixture
def daemon(run):
    """Starts the DaemonSet's pod on a Node. Returns its two containers, and the node's folder."""

    def start(node, **settings):
        worker = run("sublet-node", "node", node, **QUICK | settings)
        kube = run("sublet-node", "kube", node, **QUICK | settings)
        folder = kube.env["SUBLET_NODE_DIRECTORY"]
        until(lambda: ask(folder, GetHealth()).checked, "the sensor")
        os.environ[simulated.FOLDER_VARIABLE] = f"{folder}/simulated"
        return worker, kube, folder

    return start


def test_the_account_can_mark_its_own_node_and_do_nothing_else(server, run):
    own, other = KubeNode(server, "own", THEIRS), KubeNode(server, "other")
    condition = {"status": {"conditions": [{"type": "GPUStraggler", "status": "True"}]}}

    def answer(method, path, body=None):
        return server.send(method, path, body, own.token)[0]

    until(lambda: answer("PATCH", f"{other.path}/status", condition) == 403, "the policy to be in force")
    assert answer("PATCH", f"{own.path}/status", condition) == 200
    assert answer("PATCH", own.path, {"spec": {"taints": [*THEIRS, OURS]}}) == 200
    refused = [
        ("PATCH", other.path, {"spec": {"taints": [OURS]}}),
        ("PATCH", own.path, {"spec": {"taints": [OURS]}}),
        ("PATCH", own.path, {"spec": {"taints": [*THEIRS, OURS | {"effect": "NoExecute"}]}}),
        ("PATCH", own.path, {"spec": {"unschedulable": True}}),
        ("PATCH", own.path, {"metadata": {"labels": {"a": "b"}}}),
        ("DELETE", own.path),
        ("DELETE", PODS),
        ("GET", "/api/v1/namespaces/sublet/secrets/sublet-token"),
    ]
    assert [it for it in refused if answer(*it) != 403] == []


async def test_a_taint_that_another_wrote_meanwhile_is_never_overwritten(server, run):
    node = KubeNode(server, "contested")
    os.environ["KUBECONFIG"] = str(node.kubeconfig)
    async with aclosing(KubeClient(node.name)) as api:
        seen = await api.node()
        server.call("PATCH", node.path, {"spec": {"taints": THEIRS}})
        with pytest.raises(Stale):
            await api.set_taints(seen, node_status.taints(seen, True), None)
        seen = await api.node()
        await api.set_taints(seen, node_status.taints(seen, True), None)
    assert node.get()["spec"]["taints"] == [*THEIRS, OURS]


def test_each_ready_edge_runs_one_validation_and_the_taint_follows_the_verdict(server, daemon):
    node = KubeNode(server, "edges", THEIRS)
    _, kube, folder = daemon(node, health_recheck=0.5, health_clear_after=1)

    began = node.turn_ready()
    node.until("False", "passed", tainted=False, saying="passed its last pulse")
    held = [it for it in node.since(began) if is_tainted(it)]
    assert condition_of(held[0])["reason"] == "validating"
    assert kube.metric('sublet_kube_validations_total{outcome="passed"}') == 1

    # A heartbeat is no edge, and neither is a watch that has expired.
    node.report(lastHeartbeatTime="2026-01-02T03:04:05Z")
    until(lambda: server.compact() or "answered 410" in kube.log.read_text(), "a watch to expire")
    simulated.impair([1], "slow")
    node.turn_ready()
    failed = node.until("True", "latency_threshold_exceeded", tainted=True, saying="GPU 1 [latency]")
    assert "mean_ms=" in condition_of(failed)["message"]
    assert failed["spec"]["taints"] == [*THEIRS, OURS]
    assert kube.metric("sublet_kube_validations_total") == 2

    simulated.impair([1], "none")
    cleared = node.until("False", "passed", tainted=False)
    assert (cleared["spec"]["taints"], condition_of(cleared, "Ready")["status"]) == (THEIRS, "True")

    # What changes while the service is down is caught up with, and a restart is no edge.
    ask(folder, SetQuarantine((0,), "bad fan"))
    node.until("True", "manual", tainted=True, saying="bad fan")
    kube.kill()
    ask(folder, ClearQuarantine())
    kube.start()
    node.until("False", "passed", tainted=False)
    assert kube.metric("sublet_kube_validations_total") == 0


def test_busy_gpus_are_judged_on_the_passive_checks(server, daemon):
    node = KubeNode(server, "busy")
    _, kube, folder = daemon(node)
    assert Path(kube.env["SUBLET_KUBE_CHECKPOINT"]).parent.name == "devices"
    held = simulated.occupy([0, 1])
    try:
        until(lambda: {it.state for it in ask(folder, GetHealth()).gpus} == {"busy"}, "busy GPUs")
        node.turn_ready()
        node.until("False", "passed", tainted=False)
        assert kube.metric('sublet_kube_validations_total{outcome="could_not_run"}') == 1
        simulated.impair([0], "ecc")
        node.until("True", "pre_flight_failure", tainted=True)
    finally:
        for descriptor in held:
            os.close(descriptor)


def test_a_taint_outlasts_a_restart_in_which_the_driver_hangs(server, run, driver):
    node, gpus = KubeNode(server, "hung"), driver(1)
    gpus.set(0, remap_failed=1)
    settings = QUICK | {"node_simulate": "", "harvest_enabled": "true", "health_pulse": "false"}
    worker = run("sublet-node", "node", node, env=gpus.env, **settings)
    kube = run("sublet-node", "kube", node, **settings)
    node.turn_ready()
    node.until("True", "pre_flight_failure", tainted=True)
    assert worker.stop() == 0
    gpus.set(0, every_call="hang")
    worker.start()
    node.turn_ready()
    node.until("True", "pre_flight_failure", tainted=True)
    (gpu,) = ask(kube.env["SUBLET_NODE_DIRECTORY"], GetHealth()).gpus
    assert (gpu.uuid, gpu.state) == ("unknown-0", "quarantined")


def test_observing_shows_a_fault_and_never_taints(server, daemon):
    node = KubeNode(server, "observed")
    daemon(node, health_mode="observe", health_pulse_threshold_ms=0.001)
    began = node.turn_ready()
    node.until("True", "latency_threshold_exceeded", tainted=False, saying="Observing only")
    assert {is_tainted(it) for it in node.since(began)} == {False}


def test_a_limit_that_every_node_fails_taints_none_but_a_hardware_fault_still_does(server, daemon):
    first, second = KubeNode(server, "first"), KubeNode(server, "second")
    daemon(first, health_pulse_threshold_ms=0.001)
    first.turn_ready()
    first.until("True", "latency_threshold_exceeded", tainted=True)

    daemon(second, health_pulse_threshold_ms=0.001)
    second.turn_ready()
    for node in (first, second):
        node.until("True", "latency_threshold_exceeded", tainted=False, saying="No taint for latency")
    simulated.impair([0], "ecc")
    second.until("True", "pre_flight_failure", tainted=True)


def test_a_hold_ends_when_no_sensor_ever_answers(server, run):
    node = KubeNode(server, "deaf", [OURS])
    node.turn_ready()
    run("sublet-node", "kube", node, kube_hold_limit=1, **QUICK)
    node.until("Unknown", "sensor_silent", tainted=False)


def test_without_credentials_the_command_says_what_to_do(tmp_path):
    env = os.environ | {"KUBECONFIG": str(tmp_path / "missing"), "SUBLET_PORTS_KUBE": "0"}
    done = subprocess.run([SUBLET, "kube"], env=env, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "run in a pod with a service account, or set KUBECONFIG" in done.stderr


@pytest.fixture
def lending(server, run, scratch, nats_server):
    """The control plane, set up as docs/kubernetes.md says. Gives a client of its user."""
    fleet, port = scratch / "fleet", free_port()
    init = [SUBLET, "init", f"--fleet={fleet}", f"--broker=127.0.0.1:{port}", "--node=lender", "--user=alice"]
    subprocess.run(init, check=True, capture_output=True, timeout=60)
    secrets = {
        "broker": fleet / f"brokers/127.0.0.1-{port}",
        "scheduler": fleet / "scheduler",
        "gateway": fleet / "users/alice",
        "nodes": f"lender={fleet}/nodes/lender/credentials.json",
    }
    for name, source in secrets.items():
        server.kubectl(
            "-n", "sublet", "create", "secret", "generic", f"sublet-{name}", f"--from-file={source}"
        )
    server.kubectl("apply", "-k", MANIFESTS / "lending")
    for role in ("broker", "scheduler", "gateway"):
        run(f"sublet-{role}", "sublet", overlay="lending", nats_server=nats_server)
    with sublet.Client(credentials=fleet / "users/alice/credentials.json") as client:
        yield client


def test_the_lending_container_may_sandbox_and_has_what_nccl_needs(server):
    objects = server.rendered("lending")
    pod = objects["DaemonSet", "sublet-node"]["spec"]["template"]["spec"]
    node, kube = sorted(pod["containers"], key=lambda it: it["name"] != "node")
    volumes = {it["name"]: it for it in pod["volumes"]}
    mounted = {it["mountPath"]: volumes[it["name"]] for it in node["volumeMounts"]}
    assert "SUBLET_TRUST_GUESTS" not in {it["name"] for it in node["env"]}
    for profile in ("seccompProfile", "appArmorProfile"):
        assert (node["securityContext"][profile]["type"], profile in kube["securityContext"]) == (
            "Unconfined",
            False,
        )
    assert mounted["/run/host-proc"]["hostPath"]["path"] == "/proc"
    assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    assert "SYS_RESOURCE" in node["securityContext"]["capabilities"]["add"]
    (scope,) = objects["ResourceQuota", "sublet-node"]["spec"]["scopeSelector"]["matchExpressions"]
    assert scope["values"] == [pod["priorityClassName"]]


def test_a_gpu_pod_evicts_the_guest_and_keeps_its_claim_through_outages(server, daemon, lending):
    def until_states(*wanted):
        until(lambda: tuple(it.state for it in lending.gpus()) == wanted, wanted)

    node = KubeNode(server, "lender")
    worker, kube, folder = daemon(node, overlay="lending", guest_user="nobody" * (os.geteuid() == 0))
    node.turn_ready()
    server.bind_pod("web", node.name, {"cpu": "1", "nvidia.com/gpu": "0"})
    server.bind_pod("elsewhere", "another", {"nvidia.com/gpu": "1"})
    until_states("harvestable", "harvestable")

    def sleeper():
        below = processes.descendants(worker.process.pid)
        return next((it for it in below if processes.read(f"/proc/{it}/cmdline") == b"sleep\x00600\0"), None)

    # Guests under the one account see neither each other nor the node's folder. They start where the image does.
    workdir = re.findall(r"^WORKDIR (.*)", (MANIFESTS.parent / "Dockerfile").read_text(), re.M)[-1]
    neighbour = lending.submit(["sleep", "600"], cwd=workdir, env={"KEY": "hunter2"})
    until(sleeper, "the neighbour")
    script = f"grep -qs 'hunter[2]' /proc/*/environ && exit 1; test ! -e {folder}/owner.sock"
    assert lending.run(["sh", "-c", script], cwd=workdir).state == "succeeded"
    lending.cancel(neighbour), lending.wait(neighbour)

    job_id = lending.submit(["sleep", "600"], cwd="/", gpus=2)
    pid = until(sleeper, "the guest")

    pod = server.bind_pod("trainer", node.name, {"nvidia.com/gpu": "1"})
    until(lambda: not alive(pid), "the guest to be evicted")
    attempt = until(lambda: (it := lending.job(job_id).attempts[0]).ended_at and it)
    assert (attempt.status, attempt.reason) == ("preempted", "owner_resumed")
    until_states("claimed", "claimed")

    # Once the kubelet has chosen the pod's GPU, the other is lent again.
    entry = {
        "PodUID": pod["metadata"]["uid"],
        "ResourceName": "nvidia.com/gpu",
        "DeviceIDs": {"0": [lending.gpus()[1].uuid]},
    }
    Path(kube.env["SUBLET_KUBE_CHECKPOINT"]).write_text(json.dumps({"Data": {"PodDeviceEntries": [entry]}}))
    server.set_phase("trainer", "Running")
    until_states("harvestable", "claimed")

    node.until("False", "passed", tainted=False)
    ask(folder, SetQuarantine((0,)))
    node.until("True", "manual", tainted=True)
    server.kill()
    try:
        kube.kill()
        ask(folder, ClearQuarantine())
        assert worker.stop() == 0
        kube.log.write_text("")
        worker.start()
        kube.start()
        until(lambda: "cannot watch Pods" in kube.log.read_text(), "the service to miss the API server")
        until_states("harvestable", "claimed")
        assert lending.run(["true"], cwd="/").state == "succeeded"
        # Another owner's pause is not the pod's.
        Path(folder).with_name("node").symlink_to(folder)
        with sublet.lend(state=Path(folder).parent):
            assert lending.run(["true"], cwd="/").state == "succeeded"
            assert ask(folder, GetHealth()).gpus[1].state == "claimed"
    finally:
        server.start()
    node.until("False", "passed", tainted=False)
    assert len(lending.job(job_id).attempts) == 1

    server.set_phase("trainer", "Succeeded")
    until_states("leased", "leased")
    lending.cancel(job_id)
