"""The shipped deployments leave a node the time, and the services, that its last uploads need."""

import re
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]


def test_every_lending_node_has_15_minutes_to_stop():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    pod = yaml.safe_load((ROOT / "deploy/kubernetes/lending/daemonset.yaml").read_text())["spec"]["template"][
        "spec"
    ]
    assert [services[it]["stop_grace_period"] for it in ("sim-1", "sim-2", "gpu")] == ["15m"] * 3
    assert pod["terminationGracePeriodSeconds"] == 15 * 60
    assert "\nTimeoutStopSec=15min\n" in (ROOT / "deploy/systemd/sublet-node.service").read_text()


def test_a_node_stops_before_the_broker_and_the_storage_service():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    after = re.search(r"^After=(.*)", (ROOT / "deploy/systemd/sublet-node.service").read_text(), re.M)[1]
    assert all(
        {"broker", "scheduler"} <= services[it]["depends_on"].keys() for it in ("sim-1", "sim-2", "gpu")
    )
    assert {"sublet-broker.service", "sublet-scheduler.service"} <= set(after.split())
