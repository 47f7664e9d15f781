"""Sampling parameters: from Python values to the wire, and the checks on them."""

import math
import secrets
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, TypedDict

from specpool.errors import ContextLengthError, InvalidRequestError
from specpool.limits import (
    DECODINGS,
    FOREAL,
    MAX_BIASED_SEQUENCES,
    MAX_CONTEXT_BIASES,
    MAX_LOGPROBS,
    MAX_SEQUENCE_TOKENS,
    MAX_SPECULATION,
    MAX_STOP_CHARACTERS,
    MAX_STOP_STRINGS,
    MAX_STOP_TOKENS,
)
from specpool.v1.common_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    SamplingParams,
    SequenceBias,
    ThinkingBudget,
)

MAX_PROMPT_CHARACTERS = 1 << 23  # in all of one request's prompts
MAX_ALLOWED_TOKENS = 1 << 18
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 128
MAX_DOCUMENTS = 1024
MAX_SPELLING_BYTES = 1024  # of a marker, or of a token, in a ThinkingBudget

FinishName = Literal["stop", "length", "tool_calls"]
FINISH_REASONS: dict[int, FinishName] = {
    FINISH_REASON_STOP: "stop",
    FINISH_REASON_LENGTH: "length",
    FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class SamplingOptions(TypedDict, total=False):
    """Keyword arguments for generating. Leaving one out, or passing None, takes its default."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    allowed_token_ids: Sequence[int] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    logprobs: bool | int | None
    speculation: int | Literal["auto", "off"] | None
    decoding: Literal["exact", "foreal"] | None
    lead_tokens: int | None


_ANY = sys.float_info.max
_MOST_BIAS = 1e30  # sums of these, after any penalty, stay finite in float32
_TOKEN_IDS = ("logit_bias", "stop_token_ids", "suppress_tokens", "begin_suppress_tokens", "allowed_token_ids")
_MOST_IDS = {"stop_token_ids": MAX_STOP_TOKENS, "allowed_token_ids": MAX_ALLOWED_TOKENS}
_RANGES: dict[str, tuple[float, float, str]] = {
    "max_tokens": (1, _ANY, "at least 1"),
    "min_tokens": (0, _ANY, "0 or more"),
    "max_length": (1, _ANY, "at least 1"),
    "temperature": (0, _ANY, "a finite number, 0 or more"),
    "top_k": (-1, _ANY, "-1 or more"),
    "top_p": (sys.float_info.min, 1, "above 0 and at most 1"),
    "min_p": (0, 1, "from 0 to 1"),
    "presence_penalty": (-2, 2, "from -2 to 2"),
    "frequency_penalty": (-2, 2, "from -2 to 2"),
    "repetition_penalty": (0.01, 100, "from 0.01 to 100"),
    "logprobs": (0, MAX_LOGPROBS, f"from 0 to {MAX_LOGPROBS}"),
    "lead_tokens": (1, _ANY, "at least 1"),
    "speculation": (0, MAX_SPECULATION, f"auto, off, or from 0 to {MAX_SPECULATION}"),
}


def to_params(options: Mapping[str, object]) -> SamplingParams:
    """Takes SamplingOptions. Refuses what the wire cannot carry; `resolve` checks the values."""
    params = SamplingParams()
    for name, value in options.items():
        if name not in SamplingOptions.__annotations__:
            raise InvalidRequestError(f"unknown sampling parameter {name!r}")
        if value is None:
            continue
        if name == "speculation" and value in ("auto", "off"):
            value = None if value == "auto" else 0
        elif name == "stop" and isinstance(value, str):
            value = [value]
        elif name == "logprobs" and isinstance(value, bool):
            value = 0 if value else None
        try:
            params.MergeFrom(SamplingParams(**{name: value}))  # type: ignore[arg-type]
        except (TypeError, ValueError, OverflowError, AttributeError) as error:
            raise InvalidRequestError(f"{name} cannot be {value!r:.80}: {error!s:.200}", name) from None
        if name == "allowed_token_ids" and not params.allowed_token_ids:  # on the wire, that would allow them all
            raise InvalidRequestError("allowed_token_ids cannot be empty", name)
    return params


def check_token_ids(name: str, token_ids: Iterable[int], vocab_size: int) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < vocab_size:
            raise InvalidRequestError(f"{name} has token id {token_id}; the model's ids are 0 to {vocab_size - 1}")


def resolve(
    params: SamplingParams, *, prompt_length: int, max_model_len: int, vocab_size: int, eos_ids: Collection[int]
) -> SamplingParams:
    """Checks a request against a model, and returns its parameters as workers take them (see RequestSpec)."""
    _check_for_workers(params, vocab_size)
    room = room_after(prompt_length, max_model_len)
    if params.max_tokens > room:
        raise ContextLengthError(
            f"the prompt ({prompt_length} tokens) plus max_tokens ({params.max_tokens}) "
            f"is more than the model's context of {max_model_len}"
        )
    if params.max_length > prompt_length:
        room = min(room, params.max_length - prompt_length)
    resolved = SamplingParams(max_tokens=room, seed=secrets.randbits(53))  # 53 bits survive any JSON parser
    resolved.MergeFrom(params)
    resolved.ClearField("stop")
    for banned in (resolved.suppress_tokens, resolved.begin_suppress_tokens):
        if len(banned) > vocab_size:  # a request could repeat one id millions of times
            banned[:] = sorted(set(banned))
    if not params.ignore_eos:
        resolved.stop_token_ids.extend(token for token in eos_ids if token not in params.stop_token_ids)
    return resolved


def room_after(prompt_length: int, max_model_len: int) -> int:
    """The tokens that an answer may have. Refuses a prompt that is empty, or that leaves none."""
    if prompt_length == 0:
        raise InvalidRequestError("the prompt is empty")
    if prompt_length >= max_model_len:
        raise ContextLengthError(
            f"the prompt is too long: {prompt_length} tokens leave no room in the model's context of {max_model_len}"
        )
    return max_model_len - prompt_length


def check(params: SamplingParams, vocab_size: int) -> None:
    """Checks a request's own parameters, or a model's defaults. Together they may have more stop strings."""
    _check_for_workers(params, vocab_size)
    check_stops(params.stop)


def check_stops(stops: Sequence[str]) -> None:
    if len(stops) > MAX_STOP_STRINGS:
        raise InvalidRequestError(f"stop takes at most {MAX_STOP_STRINGS} strings, not {len(stops)}", "stop")
    if not all(0 < len(stop) <= MAX_STOP_CHARACTERS for stop in stops):
        raise InvalidRequestError(f"each stop string must have 1 to {MAX_STOP_CHARACTERS} characters", "stop")


def _check_for_workers(params: SamplingParams, vocab_size: int) -> None:
    """Looks only at the fields that are set, since reading an empty list costs as much as checking a short one."""
    for field, value in params.ListFields():
        name = field.name
        if name in _RANGES:
            low, high, wanted = _RANGES[name]
            if not low <= value <= high:
                raise InvalidRequestError(f"{name} must be {wanted}, not {value}", name)
        elif name == "decoding":
            _check_decoding(params)
        elif name == "sequence_bias":
            check_sequences(name, value, vocab_size)
        elif name == "thinking_budget":
            _check_thinking_budget(value, vocab_size)
        elif name in _MOST_IDS and len(value) > _MOST_IDS[name]:
            raise InvalidRequestError(f"{name} takes at most {_MOST_IDS[name]} ids", name)
        elif name in _TOKEN_IDS:
            check_token_ids(name, value, vocab_size)
            for bias in value.values() if name == "logit_bias" else ():
                if not -100 <= bias <= 100:
                    raise InvalidRequestError(f"logit_bias values must be from -100 to 100, not {bias}", name)
            if name == "allowed_token_ids":
                _check_allowed(params)


def _check_allowed(params: SamplingParams) -> None:
    banned = [each.token_ids[0] for each in params.sequence_bias if each.bias == -math.inf and len(each.token_ids) == 1]
    if {*params.suppress_tokens, *banned}.issuperset(params.allowed_token_ids):
        raise InvalidRequestError("bad_words, or the model, bans all of allowed_token_ids", "allowed_token_ids")


def _check_thinking_budget(budget: ThinkingBudget, vocab_size: int) -> None:
    name, texts = "thinking_budget", (budget.opening, budget.closing, *budget.spellings.values())
    if budget.tokens < 0 or not 0 < len(budget.closing_ids) <= MAX_SEQUENCE_TOKENS:
        raise InvalidRequestError(f"{name} needs 0 or more tokens, and 1 to {MAX_SEQUENCE_TOKENS} closing_ids", name)
    if not all(0 < len(text) <= MAX_SPELLING_BYTES for text in texts):
        raise InvalidRequestError(f"each text in {name} must have 1 to {MAX_SPELLING_BYTES} bytes", name)
    check_token_ids(name, (*budget.closing_ids, *budget.spellings), vocab_size)


def _check_decoding(params: SamplingParams) -> None:
    if params.decoding not in DECODINGS:
        raise InvalidRequestError(f"decoding must be {' or '.join(DECODINGS)}, not {params.decoding!r:.80}", "decoding")
    if params.decoding == FOREAL and params.HasField("logprobs"):
        raise InvalidRequestError(
            "foreal decoding has no logprobs, since the target does not score every token", "logprobs"
        )
    if params.decoding == FOREAL and params.allowed_token_ids:
        raise InvalidRequestError("foreal decoding does not go with allowed_token_ids", "decoding")
    if params.decoding == FOREAL and params.HasField("speculation") and not params.speculation:
        raise InvalidRequestError("foreal decoding needs the draft model, so speculation cannot be off", "speculation")


def check_sequences(name: str, sequences: Sequence[SequenceBias], vocab_size: int) -> None:
    if len(sequences) > MAX_BIASED_SEQUENCES:
        raise InvalidRequestError(f"{name} takes at most {MAX_BIASED_SEQUENCES} sequences", name)
    biased: dict[tuple[int, ...], set[int]] = {}
    for sequence in sequences:
        if not 0 < len(sequence.token_ids) <= MAX_SEQUENCE_TOKENS:
            raise InvalidRequestError(f"each sequence in {name} must have 1 to {MAX_SEQUENCE_TOKENS} tokens", name)
        check_token_ids(name, sequence.token_ids, vocab_size)
        if sequence.bias == -math.inf:
            continue
        if sequence.within_answer:
            raise InvalidRequestError(f"in {name}, only a ban can be within_answer", name)
        if not abs(sequence.bias) <= _MOST_BIAS:
            wanted = f"from -{_MOST_BIAS} to {_MOST_BIAS}, or minus infinity"
            raise InvalidRequestError(f"{name} values must be {wanted}, not {sequence.bias}", name)
        *context, token = sequence.token_ids
        biased.setdefault(tuple(context), set()).add(token)
    for ending in biased:  # wherever a context matches, so do the shorter ones that it ends with
        if len(set().union(*(biased.get(ending[start:], ()) for start in range(len(ending))))) > MAX_CONTEXT_BIASES:
            raise InvalidRequestError(f"{name} can bias at most {MAX_CONTEXT_BIASES} tokens after one context", name)
