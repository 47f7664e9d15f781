"""What a worker can tell the pool about a request; lua/report.lua applies each kind."""

from dataclasses import dataclass
from typing import Literal

from specpool.pool.prefix import Prefix, pack_tokens
from specpool.v1.common_pb2 import Proposal
from specpool.v1.pool_pb2 import Commit


@dataclass(frozen=True)
class Update:
    fields: dict[str, object]
    ends_hold: bool  # the worker has no more use for the request
    goes_on: bool = False  # the worker runs the next round without claiming it


def commit(
    request_id: str, before: Prefix, after: Prefix, event: Commit, *, k: int, draft_wait_s: float, goes_on: bool
) -> Update:
    """Stamps `event` with the prefix that it continues. `k` is how many tokens to draft next."""
    event.request_id, event.incarnation, event.length, event.hash = request_id, *before
    finished = bool(event.finish_reason or event.error)
    fields = _about("commit", request_id, before) | {
        "tokens": pack_tokens(event.token_ids),
        "new_hash": after.hash,
        "event": event.SerializeToString(),
        "finished": finished,
        "k": k,
        "goes_on": goes_on,
        "draft_wait_ms": int(draft_wait_s * 1000),
    }
    return Update(fields, ends_hold=finished, goes_on=goes_on)


def propose(request_id: str, prefix: Prefix, proposal: Proposal) -> Update:
    packed = proposal.SerializeToString() if proposal.token_ids else b""
    return Update(_about("propose", request_id, prefix) | {"proposal": packed}, ends_hold=False)


def hand_back(kind: Literal["release", "decline"], request_id: str, prefix: Prefix) -> Update:
    """release: to any worker. decline: no draft worker need try."""
    return Update(_about(kind, request_id, prefix), ends_hold=True)


def take_over(request_id: str, prefix: Prefix) -> Update:
    """The KV of a request that another worker holds has landed here."""
    return Update(_about("take_over", request_id, prefix), ends_hold=False)


def _about(kind: str, request_id: str, prefix: Prefix) -> dict[str, object]:
    return {
        "kind": kind,
        "id": request_id,
        "incarnation": prefix.incarnation,
        "length": prefix.length,
        "hash": prefix.hash,
    }
