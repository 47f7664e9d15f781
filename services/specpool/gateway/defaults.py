"""A model's own sampling defaults, from its generation_config.json."""

from dataclasses import dataclass, field

from specpool.errors import InvalidRequestError, StartupError
from specpool.models.checkpoint import Checkpoint
from specpool.params import check, to_params
from specpool.v1.common_pb2 import SamplingParams

_NAMES = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


@dataclass(frozen=True)
class Defaults:
    params: SamplingParams = field(default_factory=SamplingParams)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Defaults":
        config = checkpoint.generation_config
        options = {name: config.get(name) for name in _NAMES} | {"max_tokens": config.get("max_new_tokens")}
        try:
            params = to_params(options | ({"temperature": 0} if config.get("do_sample") is False else {}))
            check(params, checkpoint.vocab_size)
        except InvalidRequestError as error:
            advice = "--generation-defaults=off ignores that file"
            raise StartupError(f"in the generation_config.json of {checkpoint.name}, {error}; {advice}") from None
        return cls(params)

    def under(self, given: SamplingParams, room: int) -> SamplingParams:
        params = SamplingParams()
        params.CopyFrom(self.params)
        if params.max_tokens > room:
            params.ClearField("max_tokens")
        params.MergeFrom(given)
        return params
