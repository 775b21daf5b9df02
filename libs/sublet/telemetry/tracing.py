"""OpenTelemetry tracing, with one trace for each job.

A span is recorded after the fact, from times and ids that the caller already has, so a span can
begin in one process and be recorded by its replacement. A position in a trace is a W3C
`traceparent` string. The OpenTelemetry SDK is loaded only when OTEL_* variables ask for export.
"""

import hashlib
import os
import re
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sublet.telemetry.otlp import Exporter

HEADER = "traceparent"
Attributes = Mapping[str, str | int | float | bool | None]

_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


def new_trace() -> str:
    return f"00-{os.urandom(16).hex()}-{os.urandom(8).hex()}-01"


def from_headers(headers: Mapping[str, str]) -> str | None:
    value = next((value for name, value in headers.items() if name.lower() == HEADER), "")
    return value if _TRACEPARENT.fullmatch(value) else None


def child(parent: str, key: str) -> str:
    """The position of a span under `parent`. The same key always gives the same span."""
    version, trace_id, span_id, flags = parent.split("-")
    return f"{version}-{trace_id}-{hashlib.sha256(f'{span_id}{key}'.encode()).hexdigest()[:16]}-{flags}"


@cache
def _exporter(service: str) -> "Exporter | None":
    choice = os.environ.get("OTEL_TRACES_EXPORTER", "").lower()
    endpoint = any(os.environ.get(f"OTEL_EXPORTER_OTLP_{kind}ENDPOINT") for kind in ("", "TRACES_"))
    wanted = "otlp" in choice if choice else endpoint
    if not wanted or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    from sublet.telemetry.otlp import Exporter

    return Exporter(service)


class Tracer:
    def __init__(self, service: str) -> None:
        self._exporter = _exporter(service)
        self.enabled = self._exporter is not None

    def record(
        self,
        name: str,
        span: str,
        parent: str | None,
        start: float,
        end: float,
        attributes: Attributes,
        error: str | None = None,
    ) -> None:
        """Queue a finished span for export. Times are Unix seconds."""
        if self._exporter:
            self._exporter.record(name, span, parent, start, max(start, end), attributes, error)
