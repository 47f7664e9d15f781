"""What M drafts and N targets would give a load: the performance model's `Scene` for one target, times N."""

import math
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

from specpool.perf.batch_limits import BatchLimits
from specpool.perf.cost import CostModel
from specpool.perf.goodput import Drafts, Scene
from specpool.perf.host_cost import HostCost
from specpool.perf.rounds import START_GAIN, tokens_per_round

TAIL = 1.28  # standard deviations, that leave one in ten beyond

_SLACK_TOKENS = 24  # of KV for each request: the rest of its last block, and a spare one
# Between one request's end and the next one's first pass: the step that was planned before the end showed, the wait
# for the next step, and the messages of a ticket, a claim and a grant.
_ENTRY_PASSES, _ENTRY_MESSAGES = 1.5, 5
_LITTLE_STEPS = 12


class Split(NamedTuple):
    drafts: int  # with devices of their own
    targets: int

    def __str__(self) -> str:
        return f"{self.drafts} + {self.targets}"


class Layout(StrEnum):
    """Where the targets get their drafts."""

    PLAIN = "plain"
    CO_LOCATED = "co-located"
    POOLED = "pooled"


@dataclass(frozen=True)
class Device:
    cost: CostModel
    limits: BatchLimits
    kv_tokens: int

    def holds(self, context: float) -> float:
        return max(min(self.limits.max_requests, self.kv_tokens / (context + _SLACK_TOKENS)), 1)


@dataclass(frozen=True)
class Hardware:
    target: Device  # with the KV that any local draft leaves it
    draft: Device | None = None  # None until one has been seen
    acceptance: float = 0.0
    fixed_k: int | None = None
    local_draft: Device | None = None  # in every target
    host: HostCost = field(default_factory=HostCost)
    # How much longer than predicted a token was seen to take, without drafts and with them.
    plain_correction: float = 1.0
    draft_correction: float = 1.0


@dataclass(frozen=True)
class Demand:
    requests: float  # in the pool, queued ones too
    tokens_per_s: float  # that they ask for
    context: float
    prompt_tokens: float  # computed for each request, so without cache hits
    answer_tokens: float


@dataclass(frozen=True)
class Prediction:
    k: int = 0
    goodput: float = 0.0
    token_s: float = 0.0
    slow_token_s: float = 0.0  # for a request that is unlucky with its drafts
    first_token_s: float = 0.0
    queued: float = 0.0  # requests for which no target has room
    layout: Layout = Layout.PLAIN


def predict(hardware: Hardware, demand: Demand, split: Split) -> Prediction:
    """With `demand.requests` always in the pool, and the drafts and the k that the targets would choose."""
    requests, target = max(demand.requests, 1), hardware.target
    targets = min(split.targets, requests)  # the rest have nothing to do
    own = min(requests / targets, target.holds(demand.context))
    shape = demand.context, demand.prompt_tokens, max(demand.answer_tokens, 1)
    plain = Scene(target.cost, target.limits, hardware.host, own, *shape, pool_share=_pool_share(split.drafts, targets))
    scenes = [
        replace(plain, drafts=drafts, drafted=min(own, drafts.holds), acceptance=hardware.acceptance)
        for drafts in _kinds(hardware, demand, split)
    ]

    def at(scene: Scene, k: int) -> Prediction:
        correction = hardware.draft_correction if k else hardware.plain_correction
        return _prediction(scene, k, correction, targets, requests - own * targets)

    if not scenes or hardware.fixed_k == 0:
        return at(plain, 0)
    if hardware.fixed_k:
        return at(scenes[0], hardware.fixed_k)
    least, choices = START_GAIN * plain.goodput(0), ((scene, scene.best_k()) for scene in scenes)
    paying = [at(scene, k) for scene, k in choices if scene.goodput(k) >= least]
    return max([at(plain, 0), *paying], key=lambda prediction: prediction.goodput)


def at_its_rate(hardware: Hardware, demand: Demand, split: Split) -> Demand:
    """An open loop keeps as many requests in the pool as Little's law says, up to those that it has room for."""
    demand, most = replace(demand, requests=1), hardware.target.holds(demand.context) * split.targets
    for _ in range(_LITTLE_STEPS):
        requests = demand.tokens_per_s * predict(hardware, demand, split).token_s
        demand = replace(demand, requests=min(max(requests, 1), most))
    return demand


def _pool_share(drafts: int, targets: float) -> float:
    """Where the targets do not divide evenly among the draft workers, more of them are on the busier ones."""
    if not 0 < drafts < targets:
        return 1 / targets
    each = targets / drafts
    return 1 / (targets + drafts * (each % 1) * (-each % 1) / each)


def _kinds(hardware: Hardware, demand: Demand, split: Split) -> list[Drafts]:
    """Remote drafts come first, as they do for a fixed k."""
    kinds, acceptance = [], hardware.acceptance
    if split.drafts and (draft := hardware.draft):
        kinds.append(Drafts(draft.cost, split.drafts, draft.limits.batch_size, False, acceptance))
    if draft := hardware.local_draft:
        holds = draft.holds(demand.context)
        kinds.append(Drafts(draft.cost, 1, draft.limits.batch_size, True, acceptance, holds, is_local=True))
    return kinds


def _prediction(scene: Scene, k: int, correction: float, targets: float, queued: float) -> Prediction:
    goodput, queued = targets * scene.sustained(k) / correction, round(queued, 9)
    token_s, batch_s = targets * scene.requests / goodput, scene.pass_s(scene.groups(k), k)
    passes = max(math.ceil(scene.prompt_tokens / scene.limits.max_tokens), 1)
    prefill_s = max(scene.cost.prefill_s(0, round(scene.prompt_tokens)), passes * batch_s)
    queue_s = queued * scene.answer_tokens / goodput
    first_token_s = queue_s + batch_s + prefill_s
    empty_s = max(_ENTRY_PASSES * batch_s + _ENTRY_MESSAGES * scene.host.message_s - queue_s, 0)
    goodput /= 1 + empty_s / (scene.answer_tokens * token_s)
    layout = Layout.PLAIN if not scene.drafts else Layout.CO_LOCATED if scene.drafts.is_local else Layout.POOLED
    return Prediction(k, goodput, token_s, token_s * (1 + TAIL * _luck(scene, k)), first_token_s, queued, layout)


def _luck(scene: Scene, k: int) -> float:
    """The standard deviation of a request's tokens a round, over their mean."""
    mean = tokens_per_round(scene.acceptance, k)
    square = sum((2 * depth + 1) * scene.acceptance**depth for depth in range(k + 1))
    return math.sqrt(max(square - mean**2, 0) * mean / scene.answer_tokens) / mean
