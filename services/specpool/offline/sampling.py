"""vLLM's sampling parameters, as the SDK's options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Give one of these fields."""

    json: Mapping[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None


@dataclass(kw_only=True)
class SamplingParams:
    """With vLLM's defaults. None takes the model's own, and for `max_tokens` the rest of the context."""

    n: int = 1
    max_tokens: int | None = 16
    temperature: float | None = 1.0
    top_k: int | None = 0
    top_p: float | None = 1.0
    min_p: float | None = 0.0
    seed: int | None = None
    presence_penalty: float | None = 0.0
    frequency_penalty: float | None = 0.0
    repetition_penalty: float | None = 1.0
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    min_tokens: int | None = None
    bad_words: Sequence[str] | None = None
    allowed_token_ids: Sequence[int] | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    thinking_token_budget: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    speculation: int | Literal["auto", "off"] | None = None

    @classmethod
    def of_the_model(cls) -> "SamplingParams":
        own = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
        unset: dict[str, Any] = dict.fromkeys(own)
        return cls(**unset)

    def options(self, room: int) -> dict[str, Any]:
        """As in vLLM, an answer that would outgrow its `room` in the context is cut, and not refused."""
        options = {each.name: getattr(self, each.name) for each in fields(self)}
        if shape := options.pop("structured_outputs"):
            options |= {"json_schema" if name == "json" else name: value for name, value in vars(shape).items()}
        if isinstance(self.max_tokens, int):
            options["max_tokens"] = min(self.max_tokens, room)
        return {name: value for name, value in options.items() if value is not None}
