"""A decoder as both back ends run it: what each layer does, and which of a checkpoint's weights it does that with."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specpool.limits import MAX_SPECULATION


class Part(NamedTuple):
    """Some outputs of one stored linear layer."""

    module: str
    stored_outputs: int
    rows: Sequence[int]
    is_biased: bool = False
    expert: tuple[int, int] | None = None  # if one tensor holds all experts: this one, and how many there are
    is_transposed: bool = False  # stored as [depth, outputs]
    otherwise: "Part | None" = None  # for a checkpoint that lacks the module


@dataclass(frozen=True)
class Linear:
    parts: tuple[Part, ...]  # each one's outputs follow the last's
    depth: int

    @property
    def outputs(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    def __add__(self, other: "Linear") -> "Linear":
        return Linear(self.parts + other.parts, self.depth)


class Activation(NamedTuple):
    """gate * sigmoid(gate * (slope + cubic * gate^2)) * (up + offset), with gate <= limit and |up| <= limit."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    offset: float = 0.0


_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
ACTIVATIONS = {"silu": Activation(), "gelu_pytorch_tanh": Activation(_GELU_SLOPE, 0.044715 * _GELU_SLOPE)}


class Rope(NamedTuple):
    layer_type: str | None  # which of the config's rope parameters, if it has several sets
    size: int  # a head's leading dimensions that rotate


class Heads(NamedTuple):
    queries: int
    kv: int
    size: int


@dataclass(frozen=True)
class Attention:
    query: Linear
    key: Linear
    value: Linear
    out: Linear
    scale: float
    rope: Rope | None
    window: int  # 0 for the whole context
    head_norms: tuple[str, str] | None = None  # of queries and keys
    sinks: str | None = None  # a logit for each head, which takes weight and has no value
    gate: Linear | None = None  # its sigmoid scales what is attended to
    is_causal: bool = True  # or else the tokens of a head's block all see each other


class DeltaHeads(NamedTuple):
    keys: int
    values: int
    key_size: int
    value_size: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        return 2 * self.keys * self.key_size + self.values * self.value_size


@dataclass(frozen=True)
class GatedDelta:
    """A short causal convolution, and then the gated delta rule: each head keeps a matrix from keys to values."""

    inputs: Linear  # queries, keys and values
    gate: Linear
    strength: Linear  # these two have an output for each value head
    decay: Linear
    out: Linear
    convolution: str
    decay_log: str
    decay_bias: str
    norm: str


@dataclass(frozen=True)
class Mlp:
    gate: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Experts:
    """A token takes those with the highest logits, weighted by their softmax."""

    router: Linear  # with a shared expert, one more output, whose sigmoid is that one's weight
    experts: tuple[Mlp, ...]
    chosen: int
    renormalizes: bool  # the softmax is over the chosen alone
    shared: Mlp | None = None


@dataclass(frozen=True)
class Layer:
    """Norms are RMS norms, by their weights' names."""

    mixer_norm: str
    mixer: Attention | GatedDelta
    mlp_norm: str
    mlp: Mlp | Experts
    branch_norms: tuple[str, str] | None = None  # of what the mixer and the MLP add


FEATURE_BYTES = 2  # for each value, which is always bfloat16


class Taps(NamedTuple):
    """How a target makes a head's *feature* for each token, from its residual stream at the inputs of some layers."""

    layers: tuple[int, ...]  # the number of layers stands for the last one's output
    norms: tuple[str, ...] = ()  # one over all the taps, or one for each
    projection: Linear | None = None  # a head without one takes the target's last states, with the target's own norm


class Fusion(NamedTuple):
    """How a head that drafts token by token joins a token's embedding with the feature before it. Each is normed."""

    embedding_norm: str
    feature_norm: str
    # Without this, the two are the first attention's input, and the feature starts the residual stream.
    projection: Linear | None = None
    norms_residual: bool = False
    carries_normed: bool = True  # whether the state that stands in for a draft token's feature has the final norm


class Block(NamedTuple):
    """How a head drafts in one pass: over the last token, the *anchor*, and then masks. Features enter only as KV."""

    size: int
    mask_token: int
    feature_norm: str
    first_row: int  # whose logits are for the token after the anchor
    markov: tuple[Linear, Linear] | None = None  # a table by the token before, and from its row to a bias of the logits
    confidence: Linear | None = None  # a logit, from a row's state and perhaps then its row of that table

    @property
    def most_tokens(self) -> int:
        return min(self.size - self.first_row, MAX_SPECULATION)


class Vocabulary(NamedTuple):
    """For a draft whose stored rows are not the pool's tokens one for one."""

    stored_inputs: int
    inputs: Sequence[int]  # the embedding's row for each token
    stored_outputs: int
    outputs: Sequence[int]  # the output head's rows that are computed
    tokens: Sequence[int]  # that those stand for


UNPROPOSED = -1e4  # the logit of any other token. It is finite, for a grammar that allows nothing else


@dataclass(frozen=True)
class Description:
    vocab_size: int
    hidden_size: int
    heads: Heads
    layers: tuple[Layer, ...]
    epsilon: float
    activation: Activation
    renames: tuple[tuple[str, str], ...] = ()  # patterns in a checkpoint's names, and what stands for them here
    delta_heads: DeltaHeads | None = None
    norm_offset: float = 0.0  # added to each norm's weights, except GatedDelta's
    embedding_scale: float = 1.0
    branch_scale: float = 1.0
    logit_scale: float = 1.0
    vocabulary: Vocabulary | None = None
    taps: Taps | None = None  # a head has these, and one of the next two
    fusion: Fusion | None = None
    block: Block | None = None

    @property
    def first_position(self) -> int:
        """The first that has KV. A head takes each feature one position late, so its KV depends on no later token."""
        return int(bool(self.fusion or self.block))

    def adaptable(self) -> Iterator[Linear]:
        """The matrices that a LoRA adapter may change: all but routers, experts, the embedding and the head."""
        for layer in self.layers:
            for block in (layer.mixer, layer.mlp):
                if not isinstance(block, Experts):
                    yield from (each for each in vars(block).values() if isinstance(each, Linear))

    def mlps(self) -> Iterator[Mlp]:
        """Each layer's MLP, or else its first expert and any shared one."""
        for mlp in (layer.mlp for layer in self.layers):
            yield from filter(None, (mlp.experts[0], mlp.shared)) if isinstance(mlp, Experts) else (mlp,)


def linear(module: str, outputs: int, depth: int, *, is_biased: bool = False) -> Linear:
    return Linear((Part(module, outputs, range(outputs), is_biased),), depth)
