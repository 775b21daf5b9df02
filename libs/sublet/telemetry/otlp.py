"""Export of spans through the OpenTelemetry SDK, which reads the OTEL_* variables itself."""

import atexit
import os
import threading
from collections.abc import Mapping

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace import StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from sublet import __version__
from sublet.errors import SubletError

_EXIT_FLUSH_SECONDS = 1.0


class _ChosenIds(IdGenerator, threading.local):
    """Gives the SDK the ids of the span being recorded."""

    traceparent = ""

    def generate_trace_id(self) -> int:
        return int(self.traceparent.split("-")[1], 16)

    def generate_span_id(self) -> int:
        return int(self.traceparent.split("-")[2], 16)


def _span_exporter() -> SpanExporter:
    general = os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or general
    if protocol != "grpc":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        return http.OTLPSpanExporter()
    try:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc
    except ImportError:
        raise SubletError(
            "OTLP over gRPC needs a package: pip install opentelemetry-exporter-otlp-proto-grpc, "
            "or set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf"
        ) from None
    return grpc.OTLPSpanExporter()


class Exporter:
    def __init__(self, service: str) -> None:
        self._ids = _ChosenIds()
        name = os.environ.get("OTEL_SERVICE_NAME") or "sublet"
        resource = Resource.create({"service.name": f"{name}-{service}", "service.version": __version__})
        self._provider = TracerProvider(resource=resource, id_generator=self._ids, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_span_exporter()))
        self._tracer = self._provider.get_tracer("sublet", __version__)
        self._flush = threading.Event()
        self._flusher = threading.Thread(target=self._flush_when_asked, daemon=True)
        self._flusher.start()
        atexit.register(self._flush_briefly)

    def record(
        self,
        name: str,
        span: str,
        parent: str | None,
        start: float,
        end: float,
        attributes: Mapping[str, str | int | float | bool | None],
        error: str | None,
    ) -> None:
        self._ids.traceparent = span
        context = TraceContextTextMapPropagator().extract({"traceparent": parent}) if parent else Context()
        known = {f"sublet.{key}": value for key, value in attributes.items() if value is not None}
        recorded = self._tracer.start_span(name, context, attributes=known, start_time=int(start * 1e9))
        if error:
            recorded.set_status(StatusCode.ERROR, error)
        recorded.end(int(end * 1e9))

    def _flush_when_asked(self) -> None:
        self._flush.wait()
        self._provider.shutdown()

    def _flush_briefly(self) -> None:
        """Flush at exit, with a short wait, since the SDK retries a dead collector for many seconds."""
        self._flush.set()
        self._flusher.join(_EXIT_FLUSH_SECONDS)
