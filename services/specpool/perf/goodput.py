"""The performance model: a target's committed tokens a second, at any k, with remote drafts, a local one or none.

The controller fills a `Scene` from what its target holds, and the planner from a load and a split. The method is
TurboSpec's (arXiv 2406.14066), extended to two pools. docs/planning.md says what it leaves out.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from specpool.limits import MAX_SPECULATION
from specpool.perf.batch_limits import BatchLimits
from specpool.perf.cost import CostModel, Work
from specpool.perf.host_cost import HostCost
from specpool.perf.rounds import tokens_per_round

_GATEWAYS = 2  # that a step's tokens go to
_STEPS = 3  # towards the size at which a draft worker's batches and its time for them agree
_RESIDUAL = 0.5  # of its batch, that a busy draft worker has left when an order comes
# Waits that are fitted to simulated pools of 1 to 7 devices, at other acceptances than the benchmarks'.
_STRAY = 0.08  # of a target's step, for the requests that a busy draft worker has parted from their group
_UNEVEN = 0.25  # of a target's pass, for a second group that is not quite in step with the first


class DraftKind(NamedTuple):
    is_local: bool  # in the target's own process, and not one of the pool's
    model_id: str  # empty for any


@dataclass(frozen=True)
class Drafts:
    """Draft workers of one kind, as one target sees them."""

    cost: CostModel
    workers: int
    batch_size: int
    shares_device: bool  # with this target
    acceptance: float  # over all their requests
    holds: float = math.inf  # of this target's requests
    is_local: bool = False  # in this target's process
    model_id: str = ""
    method: str = ""  # for people to read
    block_tokens: int = 0  # if one pass over so many makes a whole draft
    most_k: int = MAX_SPECULATION

    @cached_property
    def kind(self) -> DraftKind:
        return DraftKind(self.is_local, self.model_id)


class Trip(NamedTuple):
    """A group's time from the end of one pass on its target to the start of the next."""

    drafting_s: float  # in a draft worker's batch
    delay_s: float  # on both hosts, in messages, and behind other targets' requests
    least_round_s: float  # at which the draft workers keep up


@dataclass(frozen=True)
class Scene:
    """One target and its running requests. The other targets of its draft workers are taken to do as it does.

    A *round time* is how long it takes until every request has had one round. The requests travel in *groups*, each of
    which is one batch here.
    """

    cost: CostModel
    limits: BatchLimits
    host: HostCost
    requests: float
    context: float  # their mean length
    prompt_tokens: float = 0.0  # that are computed for each request
    answer_tokens: float = 128.0
    drafts: Drafts | None = None
    drafted: float = 0  # how many of the requests would get drafts
    acceptance: float = 0.0  # the mean over those
    pool_share: float = 1.0  # this target's share of the requests that its draft workers serve
    # How much longer than predicted a trip's two parts have been seen to take.
    stretch: float = 1.0
    lateness: float = 1.0

    @property
    def own_workers(self) -> float:
        """This target's share of the draft workers. Below one, it shares a worker with other targets."""
        assert self.drafts
        return self.drafts.workers * self.pool_share

    def goodput(self, k: int) -> float:
        """While it decodes. This is the exchange rate between its time and tokens, since more tokens bring more
        prompts."""
        return self.tokens(k) / self.round_time_s(self.groups(k), k, k)

    def sustained(self, k: int) -> float:
        """With the time for the prompts of the requests that follow."""
        groups, tokens = self.groups(k), self.tokens(k)
        # A request's first round has no draft, and its last overshoots its end by half, on average.
        rounds = 1 + (self.answer_tokens - 1) * self.requests / tokens + (1 - self.requests / tokens) / 2
        round_time_s = self.round_time_s(groups, k, k) + groups * self._prompts_s(groups, k)
        return self.requests * self.answer_tokens / rounds / round_time_s

    def best_k(self) -> int:
        """From 1 up; the caller compares it with plain decoding. A cost curve has steps, so look past a dip."""
        best, most = 1, self.goodput(1)
        for k in range(2, (self.drafts.most_k if self.drafts else MAX_SPECULATION) + 1):
            if (goodput := self.goodput(k)) > most:
                best, most = k, goodput
            elif k > best + 2:
                break
        return best

    def tokens(self, k: int) -> float:
        return self.requests + self.drafted * (tokens_per_round(self.acceptance, k) - 1)

    def groups(self, k: int) -> float:
        """The requests run together, or in two groups that keep both devices busy. The batch delay gets the quicker."""
        least = self._least_groups(k)
        if not (k and self.drafts) or self.drafts.shares_device or self.requests < 2 or least >= 2:
            return least
        return min(least, 2, key=lambda groups: self.round_time_s(groups, k, k))

    def round_time_s(self, groups: float, passes: int, k: int) -> float:
        """With so many draft passes, and `k` verified draft tokens."""
        pass_s, host_s = self.pass_s(groups, k), self._host_s(groups, k)
        if not (passes and self.drafts):  # each step is planned during the last
            return groups * max(pass_s, host_s)
        drafting_s, delay_s, least_s = self.trip(groups, passes, k)
        cycle_s = pass_s + self.stretch * drafting_s + self.lateness * delay_s
        if self.drafts.shares_device:
            return max(cycle_s, groups * max(pass_s + drafting_s * self.stretch, delay_s * self.lateness))
        if groups > self._least_groups(k):
            cycle_s += _UNEVEN * pass_s
        return max(cycle_s, groups * max(pass_s, host_s + self.host.message_s), least_s)

    def trip(self, groups: float, passes: int, k: int) -> Trip:
        assert self.drafts
        drafts, host, group = self.drafts, self.host, max(self.drafted / groups, 1)
        pass_s, host_s = self.pass_s(groups, k), self._host_s(groups, k)
        if drafts.shares_device:
            messages_s = 0 if drafts.is_local else 2 * host.message_s
            turns = max(group / drafts.batch_size, 1)
            return Trip(turns * self._drafting_s(group / turns, passes), host_s + host.work_s(group) + messages_s, 0)

        # A target keeps to one draft worker, unless there are enough for it to have several to itself.
        fan_out = min(max(self.own_workers, 1), group)
        held, piece = max(self.drafted / self.own_workers, 1), min(group / fan_out, drafts.batch_size)
        others, here_s = max(held / piece - 1, 0), pass_s + host_s
        batch, messages_s = piece, (1.5 + fan_out / 2) * host.message_s
        prompts = self.prompt_tokens / self.answer_tokens * tokens_per_round(self.acceptance, passes)
        prompt_s = prompts * drafts.cost.prefill_s(0, 1)  # for each request and round
        foreign = max(1 - self.own_workers, 0)  # of its prompts. This target's own count in `sustained`
        for _ in range(_STEPS):
            drafting_s = self._drafting_s(batch, passes) + batch * prompt_s * foreign
            turn_s = drafting_s + host.work_s(batch)
            round_s = max(here_s + messages_s + turn_s, groups * pass_s)
            busy = min(others * turn_s / round_s, 1)
            waiting_s = busy * (_RESIDUAL * turn_s + _STRAY * here_s * (1 - 1 / group))
            # Its next batch takes in whatever has come during this one.
            batch = min(max(held * turn_s / (round_s + waiting_s), piece), held, drafts.batch_size)
        full = min(held, drafts.batch_size)
        least_s = held * ((self._drafting_s(full, passes) + host.work_s(full)) / full + prompt_s)
        least_s -= self.drafted * prompts * self.cost.prefill_s(0, 1)  # which holds up the target, and gives them time
        return Trip(drafting_s, host_s + host.work_s(batch) + messages_s + waiting_s, least_s)

    def fixed_share(self) -> float:
        """Of a draft pass: what is saved only if the whole batch goes without it."""
        assert self.drafts
        held = self.drafted if self.drafts.shares_device else self.drafted / self.own_workers
        return min(self._drafting_s(1, 1) / self._drafting_s(max(held, 1), 1), 1)

    def absence_s(self, passes: int) -> float:
        """How long a trip takes if all the requests go as one group."""
        drafting_s, delay_s, _ = self.trip(1, passes, passes)
        return self.stretch * drafting_s + self.lateness * delay_s

    def pass_s(self, groups: float, k: int, prompt_tokens: float = 0) -> float:
        requests = self.requests / groups
        rows = requests + self.drafted * k / groups
        work = rows + prompt_tokens, rows, requests * self.context, rows * self.context + prompt_tokens**2 / 2
        return self.cost.pass_s(Work(*work))  # type: ignore[arg-type]

    def _least_groups(self, k: int) -> float:
        tokens = self.requests + self.drafted * k
        least = max(self.requests / self.limits.batch_size, tokens / self.limits.max_tokens, 1)
        return 2 if k and 1 < least < 2 else least  # those that are away cannot fill the second batch

    def _host_s(self, groups: float, k: int) -> float:
        host, requests = self.host, self.requests / groups
        return host.work_s(requests, self.drafted * k / groups) + min(requests, _GATEWAYS) * host.message_s / 2

    def _drafting_s(self, requests: float, passes: int) -> float:
        assert self.drafts
        read, width = requests * self.context, self.drafts.block_tokens or 1
        pass_s = self.drafts.cost.pass_s(Work(width * requests, width * requests, read, width * read))  # type: ignore[arg-type]
        forwards = min(passes, 1) if self.drafts.block_tokens else passes
        return forwards * pass_s + passes * requests * self.host.draft_token_s

    def _prompts_s(self, groups: float, k: int) -> float:
        """What prompts add to the mean batch. One comes whole, and is cheap where it fills a flat part of the curve."""
        if not (tokens := self.prompt_tokens / self.answer_tokens * self.tokens(k) / groups):
            return 0
        at_once = min(max(tokens, self.prompt_tokens), self.limits.max_tokens)
        prompts_s = tokens / at_once * (self.pass_s(groups, k, at_once) - self.pass_s(groups, k))
        if k and self.drafts:  # a draft worker reads this target's prompts too, and several do so side by side
            share = 1 if self.drafts.shares_device else min(self.own_workers, 1 / self.own_workers)
            prompts_s += share * tokens * self.drafted / self.requests * self.drafts.cost.prefill_s(0, 1)
        return prompts_s
