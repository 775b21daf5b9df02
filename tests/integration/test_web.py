"""The web page, in real Chromium and over plain HTTP."""

import csv
import io
import json
import urllib.request
from contextlib import closing

import pytest

from sublet.auth import web_tokens
from sublet.contracts.credentials import Credentials
from tests.support.browser import ENTER, ESCAPE, Browser
from tests.support.cluster import free_port, http, until
from tests.support.warden import reporting

pytestmark = pytest.mark.http

HOSTILE = "<script>document.title='hacked'</script><img src=x>"


@pytest.fixture
def browser(tmp_path):
    (tmp_path / "browser").mkdir()
    with closing(Browser(tmp_path / "browser")) as made:
        yield made


def events(url, token):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as stream:
        for line in stream:
            if line.startswith(b"event: "):
                yield line.split()[1].decode(), json.loads(next(stream).removeprefix(b"data: "))


def first(stream, *names):
    found = {}
    while not found.keys() >= set(names):
        found.setdefault(*next(stream))
    return [found[name] for name in names]


@pytest.mark.slow
def test_a_user_signs_in_sees_an_eviction_reads_a_log_and_cancels(up, browser):
    cluster = up(gpus=1, window="0", env={"SUBLET_GATEWAY_TRACE_URL": "http://127.0.0.1:1/trace/{trace_id}"})
    url, token = cluster.connect["gateway_url"], cluster.connect["token"]
    browser.open(url)
    browser.type("#token", "wrong" + ENTER)
    browser.until_text("#refusal", "not accepted")
    browser.open(cluster.sublet("web").stdout.strip())
    browser.until_text(".tile", "Harvestable")
    assert (browser.evaluate("location.href"), browser.texts("#simulated")) == (f"{url}/", ["simulated"])
    browser.evaluate("window.neverReloaded = true")

    script = r'echo "$0"; printf "one\r\n\r 5%%\r\033[32m100%%\033[0m\r\ntwo\n"; sleep 600'
    running = cluster.client.submit(["sh", "-c", script, HOSTILE], name=HOSTILE)
    browser.until_text("#jobs tr", HOSTILE, "running")
    browser.until_text(".tile", "Lent")
    until(lambda: "two" in cluster.output(running))
    with cluster.claim():
        waiting = cluster.client.submit(["true"], name="=1+1")
        browser.until_text(".tile", "Claimed")
        browser.until_text("#jobs tr", HOSTILE, "queued", "claimed")

        browser.type(f'#jobs [data-job="{running}"]', ENTER)
        browser.until_text("#log", f"{HOSTILE} one 100% two", "was preempted")
        browser.until_text("#attempts tr", "preempted", "handed back in")
        trace_id = cluster.client.job(running).traceparent.split("-")[1]
        assert browser.evaluate("document.querySelector('#trace').href").endswith(f":1/trace/{trace_id}")
        browser.type("#close", ESCAPE)

        browser.type("#search", "=1+")
        assert len(browser.texts("#jobs tbody tr")) == 1
        browser.click(f'#jobs [data-job="{waiting}"]')
        browser.click("#cancel")
        browser.click("#cancel")
        browser.until_text("#facts", "cancelled", "from the web page")
        browser.click("#close")
        assert [cluster.client.job(it).state for it in (running, waiting)] == ["queued", "cancelled"]

        browser.until_text("#handbacks tr", "claim", running)
        until(lambda: browser.texts(".lane .evicted") and browser.texts(".lane .owner"), "the timeline")
        browser.devtools("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(cluster.folder))
        browser.click("#download")
        saved = cluster.folder / "sublet-report.csv"
        assert HOSTILE in until(lambda: saved.exists() and saved.read_text(), "the download")
        browser.until_text("#health tr", "passed")
        browser.until_text("#violations", "No policy service is running")
    assert browser.evaluate("[window.neverReloaded, document.title]") == [True, "Sublet"]
    assert browser.evaluate("document.querySelectorAll('body script, main img, dialog img').length") == 0
    assert browser.errors() == []

    cluster.keep_down("scheduler")
    browser.until_text("#lost", "Connection lost")
    cluster.let_recover()
    browser.until_text("#connection", "Live")
    cluster.keep_down("gateway")
    browser.until_text("#lost", "the gateway does not answer")
    assert token not in cluster.logs()


def test_each_user_of_a_fleet_sees_only_what_the_commands_would_show(fleet):
    site, url = fleet(), f"http://127.0.0.1:{free_port()}"
    site.up(gpus=1)
    site.start("gateway", "gateway", "--config", "fleet/users/admin/sublet.toml", gateway_listen=url[7:])
    site.start("policy", "policy", "serve", "--config", "fleet/scheduler/sublet.toml")
    rule = {"name": "cpu", "above": {"cpu_cores": 1}, "window": "1s", "watcher": True}
    (site.folder / "policy.json").write_text(json.dumps({"policy": [rule]}))
    until(lambda: site.client().apply_policies(site.folder / "policy.json"), "the policy service")
    with reporting(site, "alice"):
        until(site.client().violations, "a violation")
    job, _ = site.run("alice", "echo secret", name="alices-own")
    alice, bob = (
        json.loads(site.sublet("web", "--json", user=it).stdout)["token"] for it in ("alice", "bob")
    )
    admin = (site.folder / "fleet/users/admin/token").read_text().strip()
    until(lambda: _answers(url), "the gateway")

    panels = "hello", "states", "jobs", "lanes", "hours", "violations"
    for token, user, sees in ((alice, "alice", True), (bob, "bob", False), (admin, "admin", True)):
        with closing(events(f"{url}/page/fleet", token)) as stream:
            hello, states, jobs, lanes, hours, violations = first(stream, *panels)
        assert (hello["caller"]["user"], len(states)) == (user, 1)
        assert [it["title"] for it in jobs["rows"]] == ["alices-own"] * sees
        assert [it[3] for it in lanes["lanes"][0]["guests"]] == [job.id] * sees
        assert [it["name"] for it in hours["users"]] == ["alice"] * sees
        assert [it["user"] for it in violations["rows"]] == ["alice"] * sees
        rows = csv.DictReader(io.StringIO(http(f"{url}/page/report.csv", token=token)[1]))
        assert [it["name"] for it in rows if it["kind"] == "user"] == ["alice"] * sees
    assert ("log", ["stdout", "secret\n"]) in list(events(f"{url}/page/job?id={job.id}", alice))
    assert http(f"{url}/page/job?id={job.id}", token=bob)[0] == 404
    assert http(f"{url}/page/cancel?id={job.id}", b"", bob)[0] == 404
    assert http(f"{url}/page/fleet?seconds=0", token=bob)[0] == 400
    assert http(f"{url}/v1/jobs", token=bob)[0] == 401

    wrong = web_tokens.token_of(Credentials(urls=(), user="user-alice", password="guess"))
    for token in (None, "sublet1.!", "sublet1.é", wrong):
        assert http(f"{url}/page/fleet", token=token)[0] == 401

    with (
        closing(events(f"{url}/page/fleet", bob)) as removed,
        closing(events(f"{url}/page/fleet", alice)) as kept,
    ):
        first(removed, "jobs")
        assert site.sublet("user", "remove", "bob").returncode == 0
        assert list(removed)[-1][0] == "problem"
        assert http(f"{url}/page/fleet", token=bob)[0] == 401
        first(kept, "jobs")
        site.stop("gateway")
        assert "problem" not in dict(kept)


def _answers(url):
    try:
        return http(f"{url}/healthz")[0] == 200
    except OSError:
        return False
