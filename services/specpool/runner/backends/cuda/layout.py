"""How a pass is laid out in the fixed buffers that kernels and graphs read."""

from typing import NamedTuple

import torch

from specpool.limits import MAX_CONTEXT_BIASES
from specpool.models.description import Heads

TILE_ROWS = 64  # an attention tile's queries, times the query heads that share a KV head
LEAST_PART = 128  # of a split context, in tokens
_MOST_PARTS = 32
_PROGRAMS = 1024  # of attention, which fill a GPU several times over

# A row of logits has encoded sampling metadata. These words are the same in all of a request's rows.
TEMPERATURE, TOP_P, MIN_P_DISTANCE, REPETITION, PRESENCE, FREQUENCY = range(6)  # float32
TOP_K, SEED_LOW, SEED_HIGH = range(6, 9)
SLOT = 9  # where its token is kept for the next pass
STATE, POSITION, KNOWN = range(10, 13)  # its token in the batch, its history's length, and how many RECENT tokens count
# Its tables among the priors, and its mask, each from 1 with 0 for none. A table has a word for each token: a float32
# bias, or twice the token's count in the answer, plus one if the prompt has it.
BIASES, COUNTS, MASK = range(13, 16)
FOLLOWING, ROOM = 16, 17  # the next token of a prompt that is scored, and how many tokens a chain may draft
RECENT, MOST_KNOWN = 18, 38  # its history beyond the table of counts, and after that the tokens that a chain draws
CHAIN_STEPS = 8  # a longer draft takes two chains
# Then the biases that hold for this row alone: how many there are, their tokens, and their float32 values.
BIAS_COUNT = RECENT + MOST_KNOWN + CHAIN_STEPS
BIAS_IDS, BIAS_VALUES = BIAS_COUNT + 1, BIAS_COUNT + 1 + MAX_CONTEXT_BIASES
METADATA_WORDS = BIAS_VALUES + MAX_CONTEXT_BIASES

# A row's sampler output. A TOKEN of -1 means logits that are not finite.
TOKEN, RUNNER_UP, CONFIDENCE, RUNNER_UP_SHARE = range(4)  # the last two are float32
OUTPUT_WORDS = 4


class Batch(NamedTuple):
    """int32 tensors. The first TOKEN_FIELDS have an entry for each token of the bucket."""

    tokens: torch.Tensor
    positions: torch.Tensor
    tables: torch.Tensor  # where its row's table starts in `blocks`
    forks: torch.Tensor  # the block for its own KV, if not the table's: a leaf's, or the spare one for padding. Else -1
    parts: torch.Tensor  # how many its context is split into
    partials: torch.Tensor  # if into several, where their results start
    adapters: torch.Tensor  # its row's, or -1
    spans: torch.Tensor  # for a segment's first token, how many it has. Else 0
    # A tile is a run of one sequence's tokens, and has an entry for each part of its context. Padding's are empty.
    tile_starts: torch.Tensor
    tile_sizes: torch.Tensor
    tile_parts: torch.Tensor
    blocks: torch.Tensor  # every row's table. They last from pass to pass

    @classmethod
    def of(cls, words: torch.Tensor, tokens: int, blocks: torch.Tensor) -> "Batch":
        """`words` is [FIELDS, tiles]."""
        return cls._make([*words[:TOKEN_FIELDS, :tokens], *words[TOKEN_FIELDS:], blocks])


TOKEN_FIELDS, FIELDS = 8, len(Batch._fields) - 1


class Matrix(NamedTuple):
    """weights/weight.py has the forms. In a grouped one, each tensor has a first dimension more."""

    weight: torch.Tensor  # [outputs, depth]. 8-bit floats are bytes, and 4-bit values are two to a byte
    scale: torch.Tensor | None = None  # [groups, outputs], as Weight.scale_words has them
    bias: torch.Tensor | None = None
    order: torch.Tensor | None = None
    form: str = "none"
    group: int = 0
    lora: "Lora | None" = None


class Lora(NamedTuple):
    """Its matrices are grouped by adapter."""

    shrink: Matrix  # as many outputs for each of the stacked projections
    expands: tuple[Matrix, ...]  # one for each of those


class Routes(NamedTuple):
    """Which matrices of a grouped product each token takes. All int32."""

    choices: torch.Tensor  # [tokens, chosen], with -1 for none
    lists: torch.Tensor  # [matrices, tokens]: the places among the choices at which each is named
    counts: torch.Tensor  # of each list


class Group(NamedTuple):
    """A layer's entries in a block table."""

    group: int
    groups: int


ONLY_GROUP = Group(0, 1)


class Sight(NamedTuple):
    """What a head's attention sees beyond the usual."""

    first: int = 0  # no earlier position has KV
    block: int = 0  # if set, the batch is blocks of this many tokens, each of which sees all of its own


USUAL_SIGHT = Sight()


class States(NamedTuple):
    values: torch.Tensor  # float32 [states, a layer's floats]. The last is a spare one
    first: int  # the number that a table has for state 0
    size: int  # and the step to the next


class DeltaWeights(NamedTuple):
    convolution: torch.Tensor  # [taps, channels]
    decay_rate: torch.Tensor
    decay_bias: torch.Tensor


class Rope(NamedTuple):
    cos: torch.Tensor  # [positions, pairs]
    sin: torch.Tensor


class Tiling(NamedTuple):
    """How attention is divided. A tile's context is split by its share of all the keys that the pass reads."""

    tile_tokens: int
    most_parts: int
    shares: int  # so the split tiles of a pass have at most this many parts between them

    @classmethod
    def of(cls, heads: Heads, max_length: int, *, deterministic: bool) -> "Tiling":
        most_parts = 1 if deterministic else min(max(max_length // LEAST_PART, 1), _MOST_PARTS)
        return cls(TILE_ROWS // (heads.queries // heads.kv), most_parts, _PROGRAMS // heads.kv)

    def tiles(self, tokens: int) -> int:
        """The most entries that a bucket needs. Triton would compile anew for fields not aligned to 16 bytes."""
        return -(-min(tokens * self.most_parts, tokens + self.shares) // 4) * 4

    def partials(self, tokens: int) -> int:
        return min(tokens * self.most_parts, self.shares * self.tile_tokens)
