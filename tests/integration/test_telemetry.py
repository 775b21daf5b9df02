import functools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from tests.support.cluster import guest, until


@pytest.fixture(params=["http/protobuf", "grpc"])
def collector(request):
    """Decodes real OTLP. Yields the variables that point at it, and a list of (service, span)."""
    spans = []

    def take(export):
        for batch in export.resource_spans:
            service = next(
                it.value.string_value for it in batch.resource.attributes if it.key == "service.name"
            )
            spans.extend((service, span) for scope in batch.scope_spans for span in scope.spans)

    class OverHttp(BaseHTTPRequestHandler):
        def do_POST(self):
            take(
                otlp.ExportTraceServiceRequest.FromString(
                    self.rfile.read(int(self.headers["Content-Length"]))
                )
            )
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

    class OverGrpc(otlp_grpc.TraceServiceServicer):
        def Export(self, export, _):
            take(export)
            return otlp.ExportTraceServiceResponse()

    if request.param == "grpc":
        server = grpc.server(ThreadPoolExecutor(2))
        otlp_grpc.add_TraceServiceServicer_to_server(OverGrpc(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        stop = functools.partial(server.stop, 0)
    else:
        server = ThreadingHTTPServer(("127.0.0.1", 0), OverHttp)
        port = server.server_port
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stop = server.shutdown
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "OTEL_BSP_SCHEDULE_DELAY": "50"}
    yield env | {"OTEL_EXPORTER_OTLP_PROTOCOL": request.param}, spans
    stop()


def test_one_trace_follows_a_job_across_services_and_through_an_eviction(collector, up):
    env, spans = collector
    cluster = up(env=env)
    command = ["sh", "-c", 'echo $TRACEPARENT; exec "$@"', "sh", *guest("first_attempt_stays")]
    job_id = cluster.sublet("submit", "--", *command).stdout.strip()
    until(lambda: "pids" in cluster.output(job_id))
    with cluster.claim(cluster.client.job(job_id).attempts[0].gpus):
        job = cluster.client.wait(job_id)
    until(lambda: len(spans) >= 10)
    names = {span.span_id: span.name for _, span in spans}
    assert sorted(
        (service[7:], span.name, names.get(span.parent_span_id, "")) for service, span in spans
    ) == [
        ("client", "submit", ""),
        ("executor", "eviction", "lease"),
        *[("executor", "memory returned", "lease")] * 2,
        *[("executor", "start", "lease")] * 2,
        *[("scheduler", "lease", "submit")] * 2,
        *[("scheduler", "queued", "submit")] * 2,
    ]
    _, trace_id, guests_parent, _ = cluster.output(job_id).splitlines()[0].split("-")
    assert {span.trace_id.hex() for _, span in spans} == {trace_id} == {job.traceparent.split("-")[1]}
    assert names[bytes.fromhex(guests_parent)] == "lease"

    spans.clear()
    cluster.publish("job.submit", b'{"command": ["true"]}')
    root = until(lambda: [(service, span) for service, span in spans if span.name == "submit"])
    assert (root[0][0], root[0][1].parent_span_id) == ("sublet-scheduler", b"")


def test_every_service_has_metrics_and_structured_logs(up):
    cluster = up()
    job, _ = cluster.start_guest("first_attempt_stays")
    with cluster.claim(job.attempts[0].gpus):
        cluster.client.wait(job.id)
        expected = {
            "executor": {'sublet_handback_seconds_count{signal="claim"}': 1, "sublet_claims": 1},
            "scheduler": {
                'sublet_jobs_finished_total{state="succeeded"}': 1,
                'sublet_jobs_finished_total{state="expired"}': 0,
                'sublet_attempts_ended_total{status="lost"}': 0,
                'sublet_jobs{state="running"}': 0,
            },
            "sensor": {'sublet_gpus{simulated="true",state="claimed"}': 1},
        }
        for name, values in expected.items():
            until(lambda name=name, values=values: values.items() <= cluster.metrics(name).items(), name)
    cluster.stop()
    logs = {name: (cluster.state / f"logs/{name}.log").read_text().splitlines() for name in expected}
    records = [json.loads(line) for lines in logs.values() for line in lines]
    assert {record["service"] for record in records} == set(expected)
    ended = [(it["job_id"], it["status"]) for it in records if it["message"] == "lease ended"]
    assert ended == [(job.id, "preempted"), (job.id, "released")]
