"""Logs as text or as JSON lines. A record's `extra` fields become its own. Never log a prompt, an answer or a key."""

import json
import logging
from collections.abc import Mapping
from datetime import UTC, datetime

from specpool.v1.pool_pb2 import RequestSpec

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_LIBRARY_LEVEL = logging.WARNING


def start_logging(command: str, form: str, level: str) -> None:
    """`level` is for specpool's own loggers. Libraries stay at warnings: below that, they quote requests."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(command) if form == "json" else _Text(f"%(asctime)s {command}: %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler], level=_LIBRARY_LEVEL)
    for package in ("specpool", "specpool_operator"):
        logging.getLogger(package).setLevel(level.upper())


def ids(own_id: str, callers_id: str) -> dict[str, str]:
    """Callers may repeat an id, so the gateway's own always goes with it."""
    return {"request_id": callers_id or own_id, "response_id": own_id}


def tags(own_id: str, callers_id: str, trace: Mapping[str, str]) -> dict[str, object]:
    """`trace` is a W3C context that a propagator has written."""
    parts = trace.get("traceparent", "").split("-")
    return {**ids(own_id, callers_id), **({"trace_id": parts[1], "span_id": parts[2]} if len(parts) > 2 else {})}


def tags_of(spec: RequestSpec) -> dict[str, object]:
    return tags(spec.request_id, spec.callers_id, spec.trace)


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: value for name, value in vars(record).items() if name not in _STANDARD and value not in (None, "")}


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return " ".join([super().formatMessage(record), *(f"{key}={value}" for key, value in _fields(record).items())])


class _Json(logging.Formatter):
    def __init__(self, command: str) -> None:
        super().__init__()
        self._command = command

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._command,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)
