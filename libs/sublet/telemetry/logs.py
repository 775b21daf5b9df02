"""Structured logs on standard error: `log.info("lease ended", extra={"lease_id": ...})`."""

import atexit
import json
import logging
import logging.handlers
import time
from datetime import UTC, datetime
from queue import SimpleQueue

_BACKLOG_RECORDS = 10_000
_GATHER_SECONDS = 0.05
_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class _Formatter(logging.Formatter):
    def __init__(self, service: str, as_json: bool) -> None:
        super().__init__()
        self._service = service
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        head = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": record.getMessage(),
        }
        fields = {key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS}
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(head | fields, default=str)
        pairs = (f"{key}={json.dumps(value, default=str)}" for key, value in fields.items())
        return " ".join([*head.values(), *pairs])


class _DroppingHandler(logging.handlers.QueueHandler):
    """Queues records for the writer's thread, and drops them rather than wait for a stalled disk."""

    queue: SimpleQueue[logging.LogRecord]

    def emit(self, record: logging.LogRecord) -> None:
        if self.queue.qsize() < _BACKLOG_RECORDS:
            self.queue.put(record)


class _Writer(logging.handlers.QueueListener):
    """Formats and writes records. Waking costs more than a line does, so it sleeps once it has caught up."""

    queue: SimpleQueue[logging.LogRecord]

    def handle(self, record: logging.LogRecord) -> None:
        super().handle(record)
        if self.queue.empty():
            time.sleep(_GATHER_SECONDS)


def start(service: str, level: str, log_format: str) -> None:
    writer = logging.StreamHandler()
    writer.setFormatter(_Formatter(service, log_format == "json"))
    backlog: SimpleQueue[logging.LogRecord] = SimpleQueue()
    listener = _Writer(backlog, writer)
    listener.start()
    atexit.register(listener.stop)
    logging.basicConfig(level=level.upper(), handlers=[_DroppingHandler(backlog)], force=True)
    logging.captureWarnings(True)
