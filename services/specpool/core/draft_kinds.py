"""Sorts a target's draft workers into kinds, by their weights and by whether they are in its own process."""

import math
from collections import defaultdict
from collections.abc import Collection

from specpool.core.kv_cache import BLOCK_TOKENS
from specpool.core.placement import Load
from specpool.perf.goodput import DraftKind, Drafts
from specpool.spec_decode.acceptance import pool_acceptance


def is_local(load: Load) -> bool:
    return bool(load.partner and load.device)


def is_of(load: Load, kind: DraftKind) -> bool:
    return is_local(load) == kind.is_local and kind.model_id in ("", load.model_id)


def of_kind(loads: Collection[Load], kind: DraftKind) -> list[Load]:
    """Or, if none of those is staying, whichever can stand in: remote ones before local ones."""
    own, remote = [each for each in loads if is_of(each, kind)], [each for each in loads if not is_local(each)]
    local = [each for each in loads if is_local(each)]
    staying = (group for group in (own, remote, local) if any(not each.draining for each in group))
    return next(staying, own or list(loads))


def as_kinds(loads: Collection[Load], tested_local: Collection[str], device: str) -> list[Drafts]:
    """One for each kind that can be used. `tested_local` has the KV ids whose score a local draft has changed last.

    Only that kind has a fresh score, so it speaks for all with the same weights and KV format.
    """
    kinds = defaultdict[DraftKind, list[Load]](list)
    for load in loads:
        kinds[DraftKind(is_local(load), load.model_id)].append(load)
    usable = {kind: own for kind, own in kinds.items() if any(not each.draining for each in own)} or kinds
    drafts = []
    for (_, model_id), own in sorted(usable.items()):
        busiest = max(own, key=lambda load: load.requests)
        tested = usable.get(DraftKind(busiest.kv_id in tested_local, model_id), own)
        drafts.append(_as_drafts(busiest, own, tested if tested[0].kv_id == busiest.kv_id else own, device))
    return drafts


def _as_drafts(busiest: Load, loads: list[Load], tested: list[Load], device: str) -> Drafts:
    """The busiest stands for all."""
    spare = busiest.room.kv_blocks * BLOCK_TOKENS / max(busiest.context, BLOCK_TOKENS)
    return Drafts(
        busiest.cost,
        workers=max(sum(not load.draining for load in loads), 1),
        batch_size=busiest.batch_size,
        shares_device=any(device == load.device != "" for load in loads),
        acceptance=pool_acceptance(load.score for load in tested),
        holds=max(busiest.requests + spare, 1) if is_local(busiest) else math.inf,
        is_local=is_local(busiest),
        model_id=busiest.model_id,
        method=busiest.method,
        block_tokens=busiest.block_tokens,
        most_k=busiest.most_k,
    )
