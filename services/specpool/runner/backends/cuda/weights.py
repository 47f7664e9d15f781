"""One rank's share of a described model's weights, on its device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from specpool.models import description as described
from specpool.models.checkpoint import Checkpoint
from specpool.models.description import Description, Heads, Linear
from specpool.runner.backends.cuda.layout import TILE_ROWS, DeltaWeights, Matrix
from specpool.runner.backends.cuda.matrices import MatrixLoader, packed
from specpool.runner.ranks import Rank
from specpool.runner.weights.files import WeightFiles
from specpool.runner.weights.lora import AdapterWeights
from specpool.runner.weights.quantize import quantize, table_form
from specpool.runner.weights.taps import TapWeights
from specpool.runner.weights.weight import Weight

_MOST_HEAD_SIZE = 256


@dataclass(frozen=True)
class Attention:
    inputs: Matrix
    out: Matrix
    gate: Matrix | None
    head_norms: torch.Tensor | None  # [2, head size], for queries and keys
    sinks: torch.Tensor | None
    scale: float
    rope: described.Rope | None
    window: int
    is_causal: bool


@dataclass(frozen=True)
class GatedDelta:
    inputs: Matrix
    out: Matrix
    gate: Matrix
    rates: Matrix  # each value head's strength, then each one's decay
    vectors: DeltaWeights
    norm: torch.Tensor


@dataclass(frozen=True)
class Mlp:
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Experts:
    router: Matrix
    experts: Mlp  # of grouped matrices
    shared: Mlp | None
    chosen: int
    renormalizes: bool


@dataclass(frozen=True)
class Layer:
    mixer_norm: torch.Tensor
    mixer: Attention | GatedDelta
    mlp_norm: torch.Tensor
    mlp: Mlp | Experts
    mixer_branch_norm: torch.Tensor | None = None
    mlp_branch_norm: torch.Tensor | None = None


@dataclass(frozen=True)
class Taps:
    layers: tuple[int, ...]
    norms: torch.Tensor | None
    epsilon: float
    projection: Matrix | None


@dataclass(frozen=True)
class HeadWeights:
    """Those of models/description.py's Fusion and Block."""

    feature_norm: torch.Tensor
    embedding_norm: torch.Tensor | None = None
    projection: Matrix | None = None
    markov: tuple[torch.Tensor, Matrix] | None = None
    confidence: Matrix | None = None


@dataclass(frozen=True)
class Weights:
    heads: Heads
    delta_heads: described.DeltaHeads | None
    embedding: torch.Tensor
    layers: list[Layer]
    final_norm: torch.Tensor
    head: Matrix | None  # only rank 0 samples
    adapters: int
    tokens: torch.Tensor | None  # that the output head's rows stand for, if not their own
    taps: Taps | None
    as_head: HeadWeights | None


def obstacle(checkpoint: Checkpoint, ranks: int) -> str | None:
    if reason := checkpoint.obstacle():
        return reason
    description = checkpoint.describe()
    (queries, kv, size), delta = description.heads, description.delta_heads
    if max(size, delta.key_size if delta else 0) > _MOST_HEAD_SIZE or queries // kv > TILE_ROWS:
        return f"they take heads of up to {_MOST_HEAD_SIZE}, in groups of up to {TILE_ROWS}"
    if queries % ranks or (kv % ranks and ranks % kv):
        return f"its {queries} heads and {kv} KV heads do not split {ranks} ways"
    return f"its {delta.keys} recurrent heads do not split {ranks} ways" if delta and delta.keys % ranks else None


def share_of_width(width: int, rank: Rank) -> range:
    """Shares may differ a little, so that they keep whole groups of quantized weights: 2,880 is 90 groups of 32."""
    is_even = width % (32 * rank.count) == 0
    unit = 32 if not is_even and width % 32 == 0 and width >= 32 * rank.count else 1
    return range(*(index * (width // unit) // rank.count * unit for index in (rank.index, rank.index + 1)))


class Loader:
    """Heads and MLP widths are split among the ranks. With more ranks than KV heads, several keep the same one."""

    def __init__(
        self,
        description: Description,
        files: WeightFiles,
        rank: Rank,
        device: torch.device,
        dtype: torch.dtype,
        form: str,
        adapters: Sequence[AdapterWeights],
    ) -> None:
        self._description = description
        self._files = files
        self._rank = rank
        self._device = device
        self._dtype = dtype
        self._form = form
        self._adapters = len(adapters)
        self._matrices = MatrixLoader(files, adapters, device, dtype, form)
        self.swap_adapter = self._matrices.swap_adapter

    def load(self, taps: TapWeights | None = None) -> Weights:
        description, files, ranks = self._description, self._files, self._rank.count
        heads, delta, vocabulary = description.heads, description.delta_heads, description.vocabulary
        embedding = files.weight(files.embedding, torch.arange(description.vocab_size)).values.to(
            self._device, self._dtype
        )
        head, form = None, table_form(self._form)
        if self._rank.index == 0:
            head = (
                self._matrices.load(files.head, form=form) if files.head else packed(quantize(Weight(embedding), form))
            )
        layers, as_head = list(map(self._layer, description.layers)), self._as_head()
        files.close()
        return Weights(
            Heads(heads.queries // ranks, max(heads.kv // ranks, 1), heads.size),
            delta._replace(keys=delta.keys // ranks, values=delta.values // ranks) if delta else None,
            embedding,
            layers,
            self._floats(files.final_norm()),
            head,
            self._adapters,
            torch.tensor(vocabulary.tokens, device=self._device) if vocabulary else None,
            self._taps(taps) if taps else None,
            as_head,
        )

    def _taps(self, taps: TapWeights) -> Taps:
        """Every rank has the whole residual stream, and keeps the whole features."""
        load = MatrixLoader(taps.files, (), self._device, self._dtype, "none").load
        norms = None if taps.norms is None else self._floats(taps.norms)
        return Taps(taps.layers, norms, taps.epsilon, load(taps.projection) if taps.projection else None)

    def _as_head(self) -> HeadWeights | None:
        description, load, markov = self._description, self._matrices.load, None
        if fusion := description.fusion:
            projection = load(fusion.projection) if fusion.projection else None
            return HeadWeights(self._norm(fusion.feature_norm), self._norm(fusion.embedding_norm), projection)
        if not (block := description.block):
            return None
        if block.markov:
            markov = load(block.markov[0], form="none").weight, load(block.markov[1], form=table_form(self._form))
        confidence = load(block.confidence, form="none") if block.confidence else None
        return HeadWeights(self._norm(block.feature_norm), markov=markov, confidence=confidence)

    def _norm(self, name: str) -> torch.Tensor:
        return self._floats(self._files.norm(name, self._description.hidden_size))

    def _layer(self, layer: described.Layer) -> Layer:
        mixer, mlp = layer.mixer, layer.mlp
        names = layer.mixer_norm, layer.mlp_norm, *(layer.branch_norms or ())
        mixer_norm, mlp_norm, *rest = map(self._norm, names)
        return Layer(
            mixer_norm,
            self._attention(mixer) if isinstance(mixer, described.Attention) else self._gated_delta(mixer),
            mlp_norm,
            self._mlp(mlp) if isinstance(mlp, described.Mlp) else self._experts(mlp),
            *rest,
        )

    def _attention(self, attention: described.Attention) -> Attention:
        (queries, kv, size), load = self._description.heads, self._matrices.load
        norms = [self._files.norm(name, size) for name in attention.head_norms or ()]
        sinks = self._files.read(attention.sinks, (queries,))[self._rows((queries, 1))] if attention.sinks else None
        return Attention(
            load(
                attention.query + attention.key + attention.value, self._rows((queries, size), (kv, size), (kv, size))
            ),
            load(attention.out, columns=self._columns(attention.out)),
            load(attention.gate, self._rows((queries, size))) if attention.gate else None,
            self._floats(torch.stack(norms)) if norms else None,
            None if sinks is None else self._floats(sinks),
            attention.scale,
            attention.rope,
            attention.window,
            attention.is_causal,
        )

    def _gated_delta(self, delta: described.GatedDelta) -> GatedDelta:
        heads, load, read = self._description.delta_heads, self._matrices.load, self._files.read
        assert heads
        keys, values, single = (heads.keys, heads.key_size), (heads.values, heads.value_size), (heads.values, 1)
        channels, own = self._rows(keys, keys, values), self._rows(single)
        vectors = (
            read(delta.convolution, (heads.channels, 1, heads.taps))[channels, 0].T,
            read(delta.decay_log, (heads.values,))[own].float().exp(),
            read(delta.decay_bias, (heads.values,))[own],
        )
        return GatedDelta(
            load(delta.inputs, channels),
            load(delta.out, columns=self._columns(delta.out)),
            load(delta.gate, self._rows(values)),
            load(delta.strength + delta.decay, self._rows(single, single), form="none"),
            DeltaWeights(*map(self._floats, vectors)),
            self._floats(read(delta.norm, (heads.value_size,))),
        )

    def _mlp(self, mlp: described.Mlp) -> Mlp:
        (rows, columns), load = self._width(mlp), self._matrices.load
        return Mlp(load(mlp.gate + mlp.up, rows), load(mlp.down, columns=columns))

    def _experts(self, experts: described.Experts) -> Experts:
        (rows, columns), load = self._width(experts.experts[0]), self._matrices.load_grouped
        gate_up = load([each.gate + each.up for each in experts.experts], rows)
        return Experts(
            self._matrices.load(experts.router, form="none"),  # it is small, and its rounding changes the route
            Mlp(gate_up, load([each.down for each in experts.experts], columns=columns)),
            self._mlp(experts.shared) if experts.shared else None,
            experts.chosen,
            experts.renormalizes,
        )

    def _width(self, mlp: described.Mlp) -> tuple[torch.Tensor, range]:
        """This rank's rows of the gate and up projections, and its columns of the down one."""
        own = share_of_width(mlp.down.depth, self._rank)
        rows = torch.arange(own.start, own.stop)
        return torch.cat([rows, rows + mlp.down.depth]), own

    def _rows(self, *projections: tuple[int, int]) -> torch.Tensor:
        """This rank's, of stacked projections that each have some units of some size."""
        rows, start = [], 0
        for units, size in projections:
            first = start + self._rank.index * units // self._rank.count * size
            rows.append(torch.arange(first, first + max(units // self._rank.count, 1) * size))
            start += units * size
        return torch.cat(rows)

    def _columns(self, linear: Linear) -> range:
        width = linear.depth // self._rank.count
        return range(self._rank.index * width, (self._rank.index + 1) * width)

    def _floats(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self._device, torch.float32).contiguous()
