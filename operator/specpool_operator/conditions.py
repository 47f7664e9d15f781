"""The conditions in a resource's status."""

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from specpool_operator.kube import Json, timestamp


class Condition(NamedTuple):
    holds: bool | None  # None is unknown
    reason: str
    message: str


def conditions_of(resource: Json, conditions: Mapping[str, Condition], now: datetime) -> list[Json]:
    before = {row["type"]: row for row in resource.get("status", {}).get("conditions", [])}
    rows = []
    for kind, (holds, reason, message) in conditions.items():
        value, old = "Unknown" if holds is None else str(holds), before.get(kind, {})
        since = old["lastTransitionTime"] if old.get("status") == value else timestamp(now)
        row = {"type": kind, "status": value, "reason": reason, "message": message, "lastTransitionTime": since}
        rows.append(row | {"observedGeneration": resource["metadata"]["generation"]})
    return rows


def reason_of(status: Json, kind: str) -> str:
    return next((str(row["reason"]) for row in status.get("conditions", []) if row["type"] == kind), "")
