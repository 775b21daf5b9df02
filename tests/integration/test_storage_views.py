"""What the page, the HTTP API, the metrics, `sublet status` and `sublet doctor` say of jobs' files and the store."""

import json
import os
import signal
from contextlib import closing

import jsonschema
import pytest

from sublet import __version__
from tests.support.browser import Browser
from tests.support.cluster import http, until

MARKUP = "<img src=x>"


@pytest.fixture
def cluster(shared):
    return shared(gpus=1, window="0", env={"SUBLET_CHECKPOINTS_MAX_SIZE": "1MiB"})


@pytest.mark.http
def test_the_page_and_the_gauge_follow_a_job_whose_files_stop_being_saved(cluster, tmp_path):
    script = """
    mkdir -p "$0"
    for size in 3072 2000000 5120; do
        until rm go 2>/dev/null; do sleep 0.2; done
        head -c $size /dev/zero > "$0/draft"; mv "$0/draft" "$0/model"
    done
    until rm go 2>/dev/null; do sleep 0.2; done
    """
    job_id = cluster.client.submit(
        ["sh", "-c", script, MARKUP], cwd=str(cluster.folder), keep=[MARKUP], name="train"
    )
    go = (cluster.folder / "go").touch

    def unsaved():
        return cluster.metrics("scheduler")['sublet_jobs_unsaved{state="running"}']

    (tmp_path / "browser").mkdir()
    with closing(Browser(tmp_path / "browser")) as browser:
        browser.open(cluster.sublet("web").stdout.strip())
        browser.click(f'#jobs [data-job="{job_id}"]')
        browser.until_text("#facts", f"Keeps {MARKUP}", "Snapshot none yet")
        go()
        browser.until_text("#facts", "Snapshot 1 file, 3 KiB, saved", " ago")
        assert (browser.texts("#facts .bad"), unsaved()) == ([], 0)
        go()
        browser.until_text("#facts .bad", "checkpoints.max_size")
        browser.until_text("#jobs tr", "running", "files not saved")
        until(lambda: unsaved() == 1)
        go()
        browser.until_text("#facts", "1 file, 5 KiB")
        until(lambda: not (browser.texts("#facts .bad, #jobs .bad") or unsaved()), "the warning to go")
        go()
        browser.until_text("#facts", "succeeded", "Files stay until")
        assert browser.evaluate("document.querySelectorAll('main img, dialog img').length") == 0
        assert browser.errors() == []


@pytest.mark.http
def test_the_gateway_takes_keep_and_retries_as_its_description_says(cluster):
    url, token = cluster.connect["gateway_url"], cluster.connect["token"]
    description = http(f"{url}/openapi.json", token=token)[1]
    assert "\\\\Z" not in json.dumps(description), "JSON Schema's patterns have no \\Z"

    def check(value, part):
        jsonschema.validate(
            value, part["content"]["application/json"]["schema"] | {"components": description["components"]}
        )

    def finished(path, body):
        described = description["paths"][path]["post"]
        check(body, described["requestBody"])
        status, job = http(url + path, body, token)
        assert status == 200, job
        cluster.client.wait(job["id"], 40)
        job = http(f"{url}/v1/jobs/status?id={job['id']}", token=token)[1]
        check(job, described["responses"]["200"])
        return job

    command = ["sh", "-c", "mkdir -p out; echo run >> out/runs"]
    first = finished("/v1/jobs", {"command": command, "cwd": str(cluster.folder), "keep": ["out"]})
    again = finished("/v1/jobs/retry", {"retry": first["id"], "ttl_seconds": 90, "memory_bytes": 2**28})
    fresh = finished("/v1/jobs/retry", {"retry": again["id"], "fresh": True})
    assert [it["files"]["snapshots"][0]["size_bytes"] for it in (first, again, fresh)] == [4, 8, 4]
    assert (again["keep"], again["ttl_seconds"], again["memory_bytes"]) == (["out"], 90, 2**28)
    status, reply = http(f"{url}/v1/jobs", {"command": command, "cwd": "/", "keep": ["../out"]}, token)
    assert (status, "keep" in reply["error"]) == (400, True)
    status, reply = http(f"{url}/v1/jobs/retry", {"retry": "99"}, token)
    assert (status, "you have no job '99'" in reply["error"]) == (422, True)


@pytest.mark.slow
def test_status_lists_the_storage_service_and_doctor_tries_the_store(fleet, scratch):
    site, store = fleet(), scratch / "store"
    store.mkdir()
    site.up(scheduler={"storage_url": store, "checkpoints_storage": "8MiB", "storage_share": "2MiB"}, gpus=1)

    def service():
        return next(it for it in site.client().status().services if it.name == "storage")

    def doctor(*flags, user=None):
        checks = json.loads(site.sublet("doctor", "--json", *flags, user=user).stdout)
        return next(it for it in checks if it["name"] == "store")

    serving = until(lambda: (it := service()).running and it)
    assert (serving.pid, serving.version) == (site.pid("s1", "storage"), __version__)
    site.run("alice", "head -c 2000000 /dev/urandom > $SUBLET_CHECKPOINT_DIR/model")
    checks = [doctor("--config", "fleet/scheduler/sublet.toml"), doctor(user="alice"), doctor(user="bob")]
    assert [(it["status"], it["detail"]) for it in checks] == [
        ("ok", f"1.9 MiB of 8 MiB used in {store}"),
        ("warn", f"1.9 MiB of 2 MiB used in your share of {store}"),
        ("ok", f"0 B of 2 MiB used in your share of {store}"),
    ]

    store.rename(scratch / "unmounted")
    check = doctor(user="admin")
    assert (check["status"], check["fix"][:8]) == ("fail", "mount it")
    assert f"cannot use {store}" in check["detail"]

    site.roles["s1"].send_signal(signal.SIGSTOP)  # so that it starts no other
    os.kill(serving.pid, signal.SIGKILL)
    until(lambda: not service().running)
    assert doctor(user="admin")["detail"] == "no storage service answers"
