"""Runs a request's answers in the pool, and turns their commits into responses as fast as the client takes them."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from dataclasses import dataclass

from specpool.gateway.admission import Admission, Admitted
from specpool.gateway.answer import Answer, spelt
from specpool.gateway.context import RequestContext
from specpool.gateway.dispatch import Dispatcher, Inbox, Subscription
from specpool.gateway.metrics import GatewayMetrics
from specpool.gateway.offload import Offload
from specpool.gateway.pace import SLICE_S, Pace
from specpool.v1.common_pb2 import FINISH_REASON_LENGTH, Logprob, SamplingParams, TokenLogprobs
from specpool.v1.gateway_pb2 import GenerateResponse
from specpool.v1.pool_pb2 import Commit, RequestSpec

# A response, after its *opening*: the echo and the Start that an answer's first one may have. These can be large, so
# they stay serialized. Protobuf reads two messages that are joined as one.
Round = tuple[bytes, GenerateResponse]
# Each item has the rounds that are waiting, so that they can go out in one write. A round counts as read once it is
# taken from there.
Rounds = AsyncIterator[Iterator[Round]]

_SPELT_ON_THE_LOOP = 256  # logprobs


@dataclass(slots=True)
class Going:
    admitted: Admitted
    answer: Answer
    scores: bytes = b""  # a serialized response with only its prompt's logprobs
    first_s: float = 0.0
    last_s: float = 0.0
    first_tokens: int = 0


class Streamer:
    def __init__(self, dispatcher: Dispatcher, offload: Offload, metrics: GatewayMetrics) -> None:
        self._dispatcher = dispatcher
        self._offload = offload
        self._metrics = metrics

    async def rounds(self, context: RequestContext, answers: Sequence[Going]) -> AsyncGenerator[Iterator[Round]]:
        """Closing the generator cancels the answers."""
        if any(own.admitted.echo.offsets for own in answers):
            await self._score(context, answers)
        inbox, going, pace = Inbox(), dict[Subscription, Going](), Pace()
        try:
            shared, tokens = None, list[int]()
            for own in answers:
                each, subscription = own.admitted, Subscription(inbox, context.note)
                going[subscription] = own
                if each.tokens is not shared:  # a prompt's answers share its integers, which take most of the memory
                    shared, tokens = each.tokens, each.tokens.tolist()
                if each.generates:
                    self._dispatcher.start(subscription, each.spec, tokens.copy(), each.model_id)
                else:
                    inbox.put(subscription, Commit(finish_reason=FINISH_REASON_LENGTH))
                await pace.give_way()
            while going:
                await inbox.wait()
                yield self._waiting(context, inbox, going)
                context.unread_since_s = None
        finally:
            for subscription in going:
                self._dispatcher.end(subscription)

    def _waiting(self, context: RequestContext, inbox: Inbox, going: dict[Subscription, Going]) -> Iterator[Round]:
        now_s = time.monotonic()
        until_s = now_s + SLICE_S
        while inbox.has_commit() and now_s < until_s:
            subscription, commit = self._dispatcher.take(inbox)
            if not (own := going.get(subscription)):  # it has met a stop string
                continue
            opening, response = b"", own.answer.add(commit)
            if own.last_s:
                self._metrics.round_gaps.observe(now_s - own.last_s)
            else:
                opening = self._begin(context, own, subscription, response, now_s)
            own.last_s = context.unread_since_s = now_s
            context.completion_tokens += len(response.token_ids)
            if own.answer.has_ended:
                self._end(context, own)
                self._dispatcher.end(subscription)
                del going[subscription]
            yield opening, response
            now_s = time.monotonic()

    def _begin(
        self, context: RequestContext, own: Going, subscription: Subscription, response: GenerateResponse, now_s: float
    ) -> bytes:
        """Returns the response's opening."""
        each, summary = own.admitted, own.answer.summary
        own.first_s, own.first_tokens = now_s, summary.completion_tokens
        if len(each.tokens) > each.spec.prompt_length:  # the client has had the beginning from another gateway
            return b""
        if context.first_token_s is None:
            context.first_token_s = now_s - context.started_s
            self._metrics.first_token(context, context.first_token_s)
        if each.counts_prompt:
            context.prompt_tokens += summary.prompt_tokens
            context.cached_tokens += summary.cached_tokens
        if each.start:
            response.start.model_id = subscription.generation.model_id if subscription.generation else each.model_id
            response.start.adapter_digest = each.spec.adapter_digest  # the core has filled it in
        return each.echo.packed + own.scores + each.start

    def _end(self, context: RequestContext, own: Going) -> None:
        summary = context.summaries[own.admitted.index] = own.answer.summary
        later = summary.completion_tokens - own.first_tokens
        token_s = (own.last_s - own.first_s) / later if later else None
        self._metrics.answer_ended(context, summary.finish_reason, token_s)

    async def _score(self, context: RequestContext, answers: Sequence[Going]) -> None:
        """Each prompt is a request of its own, so that the answers can still use the prefix cache."""
        inbox, sharing, pace = Inbox(), dict[int, list[Going]](), Pace()
        for own in answers:
            if own.admitted.echo.offsets:
                sharing.setdefault(own.admitted.prompt_index, []).append(own)
        subscriptions = {Subscription(inbox, context.note): group for group in sharing.values()}
        try:
            for subscription, (first, *_) in subscriptions.items():
                self._dispatcher.start(subscription, _scoring(first.admitted), first.admitted.tokens.tolist())
                await pace.give_way()
            for _ in subscriptions:
                await inbox.wait()
                subscription, commit = self._dispatcher.take(inbox)
                each = subscriptions[subscription][0].admitted
                is_short = len(each.tokens) * (each.echo.alternatives + 1) <= _SPELT_ON_THE_LOOP
                scores = await self._offload.run(
                    "loop" if is_short else "reply", _scores, commit, each.tokens[0], each.echo.offsets
                )
                for own in subscriptions[subscription]:
                    own.scores = scores
        finally:
            for subscription in subscriptions:
                self._dispatcher.end(subscription)


async def open_answers(admission: Admission, admitted: Sequence[Admitted]) -> list[Going]:
    grammar = next((each.shape for each in admitted if each.shape), "")
    shape = await asyncio.to_thread(admission.compile, grammar) if grammar else None
    answers, pace = [], Pace()
    for each in admitted:
        answers.append(Going(each, answer := admission.answer(each, shape)))
        if each.resumed:
            for _ in answer.replay(each.tokens[each.spec.prompt_length :], each.resumed):
                await pace.give_way()
        await pace.give_way()
    return answers


def _scoring(each: Admitted) -> RequestSpec:
    spec = RequestSpec()
    spec.CopyFrom(each.spec)
    spec.sampling.CopyFrom(SamplingParams(max_tokens=1, temperature=0, speculation=0, logprobs=each.echo.alternatives))
    spec.scores_prompt, spec.grammar = True, ""
    return spec


def _scores(admission: Admission, commit: Commit, first_token: int, offsets: Sequence[int]) -> bytes:
    first = TokenLogprobs(chosen=Logprob(token_id=first_token, logprob=math.nan))
    entries = spelt(admission.tokenizer, [first, *commit.prompt_logprobs], offsets)
    return GenerateResponse(prompt_logprobs=entries).SerializeToString()
