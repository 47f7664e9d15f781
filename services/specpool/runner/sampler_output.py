"""The tokens that a pass's logits come to, whether the host samples them or the device has."""

from collections.abc import Sequence
from typing import Protocol

from specpool.runner.input_batch import Segment
from specpool.runner.sampling import Choice, Logits, token_logprobs
from specpool.v1.common_pb2 import TokenLogprobs


class SamplerOutput(Protocol):
    """`index` counts the logit rows of all the pass's segments. A row that is spoilt raises BadLogitsError."""

    def token(self, index: int) -> int:
        """The token that a target draws."""

    def choice(self, index: int) -> Choice:
        """The token that a draft model proposes, with its confidence and its second choice."""

    def logprobs(self, index: int, token: int, top: int) -> TokenLogprobs:
        """`token` is the one drawn, or the one that follows among the row's own tokens."""


class HostSamplerOutput:
    """Samples only what it is asked for, so logits behind a rejected draft token cost nothing.

    It is valid until the next pass, and for each request until its row or its draft grows.
    """

    def __init__(self, logits: Logits, segments: Sequence[Segment]) -> None:
        self.logits = logits
        self.places = [(segment, own) for segment in segments for own in range(segment.logit_rows)]

    def token(self, index: int) -> int:
        segment, own = self.places[index]
        return segment.row.sampler.sample(self.logits[index], segment.history(own))

    def choice(self, index: int) -> Choice:
        segment, own = self.places[index]
        return segment.row.sampler.propose(self.logits[index], segment.history(own))

    def logprobs(self, index: int, token: int, top: int) -> TokenLogprobs:
        return token_logprobs(self.logits[index], token, top)
