"""The alerts, the dashboard and the table of metrics, against promtool and a running cluster."""

import asyncio
import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from sublet.auth.credentials import from_url
from sublet.bus.connection import Bus
from sublet.contracts import subjects
from sublet.contracts.base import encode
from tests.support.cluster import http, until
from tests.support.needs import need_program
from tests.support.samples import gpu, report, status

pytestmark = pytest.mark.http

ROOT = Path(__file__).parents[2]
ALERTS = yaml.safe_load((ROOT / "deploy/alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((ROOT / "deploy/grafana/dashboards/sublet.json").read_text())["panels"]
QUERIES = [target["expr"].replace("$__rate_interval", "1m") for it in PANELS for target in it["targets"]]
MANUAL = (ROOT / "docs/monitoring.md").read_text()
CASES = ROOT / "tests/alerts/cases.yml"


def promtool(*arguments):
    need_program("promtool", "prometheus")
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    return done.returncode and done.stdout + done.stderr


def test_each_alert_fires_when_it_should_and_only_then():
    assert not promtool("test", "rules", CASES)
    cases = [it for test in yaml.safe_load(CASES.read_text())["tests"] for it in test["alert_rule_test"]]
    names = [it["alert"] for it in ALERTS]
    tried = {(it["alertname"], "exp_alerts" in it) for it in cases}
    assert tried == {(name, fires) for name in names for fires in (True, False)}
    assert re.findall(r"^\| `(Sublet\w+)`", MANUAL, re.M) == names


def test_promtool_accepts_the_configuration_and_the_dashboards_queries(tmp_path):
    rules = [{"record": f"query{at}", "expr": it} for at, it in enumerate(QUERIES)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert not promtool("check", "rules", tmp_path / "rules.yml")
    assert not promtool("check", "config", "--syntax-only", ROOT / "deploy/prometheus.yml")


def scrape(cluster):
    """Each service's metrics, without those of every Python process."""
    return [
        (service.name, family)
        for service in cluster.client.status().services
        if service.metrics_url
        for family in text_string_to_metric_families(
            http(service.metrics_url, token=cluster.connect["token"])[1]
        )
        if not family.name.startswith(("python_", "process_")) and not family.name.endswith("_created")
    ]


def unanswered(query, samples):
    """Its selectors that match no series with all the labels that the query groups by."""
    grouped = set(re.findall(r"\w+", " ".join(re.findall(r"\bby \((.*?)\)", query))))
    for name, matchers in re.findall(r"\b((?:sublet|gpu)_\w+)(?:\{(.*?)\})?", query):
        wanted = dict(re.findall(r'(\w+)="(.*?)"', matchers))
        if not any(
            it.name == name and wanted.items() <= it.labels.items() and grouped <= it.labels.keys()
            for it in samples
        ):
            yield name, wanted, grouped


def speak_as_a_node(cluster, subject, message):
    async def speak():
        bus = await Bus.connect(from_url(cluster.url_of("hub")), "test")
        await bus.publish(subject, encode(message))
        await bus.close()

    asyncio.run(speak())


def test_a_running_cluster_exports_what_the_dashboard_the_alerts_and_the_manual_name(up):
    cluster = up(env={"SUBLET_POLICY_ENABLED": "true"})
    cluster.client.run(["true"])
    cluster.client.quarantine(gpus=[1])
    speak_as_a_node(cluster, subjects.fleet_key("half"), report([gpu(0)], 0))  # a sensor with no executor

    def missing():
        samples = [it for _, family in scrape(cluster) for it in family.samples]
        return [it for query in QUERIES + [it["expr"] for it in ALERTS] for it in unanswered(query, samples)]

    def silent():
        return [it for it in cluster.metrics("scheduler") if it.startswith("sublet_node_silent")]

    until(lambda: silent() == ['sublet_node_silent{node="half"}'], "only that node to be silent")
    until(lambda: cluster.metrics("sensor")['sublet_gpus{simulated="true",state="quarantined"}'])
    assert missing() == []

    documented = {
        (service, name): set(re.findall(r"\w+", labels))
        for service, names, labels in re.findall(r"^\| ([a-z]+) \| (`.*?) \|(.*?)\|", MANUAL, re.M)
        for name in re.findall(r"\w+", names)
    }
    exported = {(service, it.name + "_total" * (it.type == "counter")): it for service, it in scrape(cluster)}
    # The kube service needs an API server, so its source speaks for it.
    kube = "".join(it.read_text() for it in ROOT.glob("services/sublet_kube/*.py"))
    declared = re.findall(r'(Counter|Gauge|Histogram)\(\s*"(\w+)"', kube)
    assert documented.keys() == exported.keys() | {
        ("kube", name + "_total" * (kind == "Counter")) for kind, name in declared
    }
    for key, family in exported.items():
        assert all(it.labels.keys() - {"le"} == documented[key] for it in family.samples), key

    def heard():
        speak_as_a_node(cluster, subjects.fleet_key("half"), report([gpu(0)], 1))
        speak_as_a_node(cluster, subjects.lease_event("half"), status(1))
        return not silent()

    until(heard, "the node to be heard")
