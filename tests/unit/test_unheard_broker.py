"""A broker of three that the others do not hear. The answers have the shape of those of nats-server 2.10.27."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest

from sublet.contracts import subjects
from sublet.contracts.credentials import BrokerSettings, Credentials, Roster
from sublet_supervisor.broker import server

FOLLOWS_A = {"leader": "a"}


def leads(**followers):
    return {"leader": "a", "replicas": [{"name": name, "current": it} for name, it in followers.items()]}


def bus_with(clusters):
    async def survey(subject, *_):
        facts = {"version": "2.10.27", "now": "2026-01-01T00:00:00Z"}
        answers = [
            {
                "data": facts
                | {"server_name": name, "jetstream": {"config": {"store_dir": "/"}, "meta": cluster}}
            }
            for name, cluster in clusters.items()
        ]
        return [json.dumps(it).encode() for it in answers] if subject == subjects.BROKER_INFO else []

    return SimpleNamespace(replicas=3, survey=survey)


@pytest.mark.parametrize(
    ("clusters", "restarts"),
    [
        ({"a": leads(b=True, c=True), "b": FOLLOWS_A, "c": FOLLOWS_A}, False),
        ({"a": leads(b=True, c=False), "b": FOLLOWS_A, "c": FOLLOWS_A}, False),
        ({"a": leads(c=True), "b": FOLLOWS_A, "c": FOLLOWS_A}, True),
        ({"a": leads(b=False, c=True), "b": FOLLOWS_A, "c": FOLLOWS_A}, True),
        ({"a": {}, "b": {}}, True),
        ({"b": {}}, False),
    ],
)
async def test_a_broker_is_restarted_if_it_reaches_others_and_stays_unheard(tmp_path, clusters, restarts):
    settings = BrokerSettings(
        name="b", listen="127.0.0.1", port=1, hub=Credentials(urls=()), routes=("a", "c")
    )
    broker = server.Broker(tmp_path, settings, Roster(()), tmp_path, tmp_path, None)
    causes = []
    for second in (0, 19, 21):
        with mock.patch.object(server, "time", SimpleNamespace(monotonic=lambda now=second: now)):
            causes.append(bool(await broker._why_restart(bus_with(clusters))))
    assert causes == [False, False, restarts]
