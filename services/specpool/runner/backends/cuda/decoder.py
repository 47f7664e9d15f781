"""The passes themselves, on one rank. They only queue work of fixed shapes, so a CUDA graph can capture them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from specpool.core.kv_cache import BLOCK_TOKENS
from specpool.models.checkpoint import Checkpoint
from specpool.models.description import UNPROPOSED, Description
from specpool.runner import rope
from specpool.runner.backends.cuda.layout import Batch, Group, Matrix, Rope, Routes, Sight, States, Tiling
from specpool.runner.backends.cuda.weights import Attention, Experts, GatedDelta, Mlp, Taps, Weights
from specpool.runner.kv_layout import KvLayout, KvPlace

# A product takes the wide tile if it has the tokens for one, and enough such tiles to fill a GPU.
_WIDE_TOKENS = 128
_WIDE_VALUES = 96 * 128 * 128


class Cache(NamedTuple):
    kv: torch.Tensor  # [blocks, a group's layers, 2, heads, tokens, size]. The last is a spare one, for padding
    states: torch.Tensor  # float32 [states, floats], with a spare one too
    features: torch.Tensor  # bfloat16 [blocks, tokens, size], for a head. The size may be 0


class Decoder:
    """`ops` is the kernels or their reference implementations. `group` joins the ranks, if there are several."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        description: Description,
        weights: Weights,
        ops: Any,
        group: Any,
        max_length: int,
        deterministic: bool,
    ) -> None:
        heads, embedding = weights.heads, weights.embedding
        self.weights = weights
        self.tiling = Tiling.of(heads, max_length, deterministic=deterministic)
        sizes = heads.kv * heads.size, embedding.element_size()
        self.layout = KvLayout.of(description, *sizes, weights.delta_heads, checkpoint.feature_size)
        self._description = description
        self._ops = ops
        self._group = group
        self._max_length = max_length
        self._deterministic = deterministic
        self._ropes = {}
        for kind in {
            each.mixer.rope for each in weights.layers if isinstance(each.mixer, Attention) and each.mixer.rope
        }:
            frequencies, scale = rope.frequencies(checkpoint.text_config, kind)
            angles = torch.outer(torch.arange(max_length, dtype=torch.float32), frequencies)
            self._ropes[kind] = Rope(*((table * scale).to(embedding.device) for table in (angles.cos(), angles.sin())))
        self._may_widen = not deterministic or self._tiles_agree()

    def hidden(self, batch: Batch, cache: Cache) -> torch.Tensor:
        """Writes the tokens' KV, and returns their last states."""
        return self._layers(batch, cache)[0]

    def logits(self, states: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        assert self.weights.head
        if self.weights.tokens is None:
            return self._times(states, self.weights.head, out=out)
        return self._for_all_tokens(self._times(states, self.weights.head), out)

    def chain(
        self,
        batch: Batch,
        cache: Cache,
        last: torch.Tensor,
        room: torch.Tensor,
        steps: int,
        sample: Callable[[torch.Tensor, int], torch.Tensor],
    ) -> None:
        """A whole draft: `batch`, then for each further step a pass on what `sample` drew from the logits before.

        Each request has its `last` token in the batch, and `room` for some draft tokens. After those it is padding.
        """
        kv = cache.kv
        requests, ahead = len(last), torch.arange(1, steps, dtype=torch.int32, device=kv.device)[:, None]
        tables, live = batch.tables.index_select(0, last), ahead < room
        positions = torch.where(live, batch.positions.index_select(0, last) + ahead, 0)
        forks = torch.where(live, -1, len(kv) - 1).int()
        adapters, spans = batch.adapters.index_select(0, last), live.int()
        # All contexts are split alike, so that the host need not plan these passes.
        each = max(min(self.tiling.shares // requests, self.tiling.most_parts), 1)
        entries = torch.arange(requests * each, dtype=torch.int32, device=kv.device)
        starts, tile_parts = entries // each, entries % each
        split, sizes = (torch.full_like(tables, each), entries[::each].contiguous()), spans.index_select(1, starts)

        states = self.hidden(batch, cache).index_select(0, last)
        for step in range(steps):
            tokens = sample(self.logits(states), step)
            if step + 1 < steps:
                self._carry(last if step == 0 else torch.arange(requests, device=kv.device))
                own = tokens, positions[step], tables, forks[step], *split, adapters, spans[step]
                states = self.hidden(Batch(*own, starts, sizes[step], tile_parts, batch.blocks), cache)

    def summed(self, x: torch.Tensor) -> torch.Tensor:
        """Adds up the ranks' values of `x`."""
        if self._group is None:
            return x
        if not self._deterministic or self._group.size() == 2:
            self._group.allreduce([x]).wait()
            return x
        # An all-reduce adds in an order that depends on the batch's size.
        parts = [torch.empty_like(x) for _ in range(self._group.size())]
        self._group.allgather([parts], [x]).wait()
        return sum(parts[1:], parts[0])

    def _layers(self, batch: Batch, cache: Cache, block: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
        """The last states, with and without the final norm."""
        add_norm, weights, epsilon = self._ops.add_norm, self.weights, self._description.epsilon
        adapters = self._ops.sort(batch.adapters[:, None], weights.adapters) if weights.adapters else None
        (x, residual), scale, streams = self._enter(batch), self._description.branch_scale, {}
        norms = [*(layer.mixer_norm for layer in weights.layers[1:]), weights.final_norm]
        for index, (layer, place, norm) in enumerate(zip(weights.layers, self.layout.places, norms, strict=True)):
            if weights.taps and index in weights.taps.layers:
                streams[index] = residual.clone()
            if isinstance(layer.mixer, Attention):
                x = self._attend(x, layer.mixer, place, batch, cache, adapters, block)
            else:
                x = self._recur(x, layer.mixer, place, batch, cache, adapters)
            x = self.summed(self._times(x, layer.mixer.out, adapters))
            x = add_norm(x, residual, layer.mlp_norm, epsilon, scale, layer.mixer_branch_norm)
            x = self.summed(
                self._mlp(x, layer.mlp, adapters) if isinstance(layer.mlp, Mlp) else self._experts(x, layer.mlp, batch)
            )
            x = add_norm(x, residual, norm, epsilon, scale, layer.mlp_branch_norm)
        if weights.taps:
            self._keep_features(weights.taps, streams | {len(norms): residual}, batch, cache)
        return x, residual

    def _for_all_tokens(self, outputs: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        if self.weights.tokens is None:
            return outputs
        out = outputs.new_empty(len(outputs), len(self.weights.embedding)) if out is None else out
        return out.fill_(UNPROPOSED).index_copy_(1, self.weights.tokens, outputs)

    def _enter(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """The first layer's normed input, and the residual stream."""
        x = self.weights.embedding.index_select(0, batch.tokens)
        residual, norm, description = torch.zeros_like(x), self.weights.layers[0].mixer_norm, self._description
        return self._ops.add_norm(x, residual, norm, description.epsilon, description.embedding_scale), residual

    def _carry(self, rows: torch.Tensor) -> None:
        """For a head, whose next pass goes on from these rows of its last."""

    def _normed(self, x: torch.Tensor, weight: torch.Tensor, epsilon: float | None = None) -> torch.Tensor:
        x = x.contiguous()
        return self._ops.add_norm(x, torch.zeros_like(x), weight, epsilon or self._description.epsilon)  # type: ignore[no-any-return]

    def _keep_features(self, taps: Taps, streams: dict[int, torch.Tensor], batch: Batch, cache: Cache) -> None:
        x = torch.cat([streams[layer] for layer in taps.layers], dim=1)
        if taps.norms is not None:
            pieces = zip(x.chunk(len(taps.norms), dim=1), taps.norms, strict=True)
            x = torch.cat([self._normed(piece, norm, taps.epsilon) for piece, norm in pieces], dim=1)
        x = self._times(x, taps.projection) if taps.projection else x
        entries = batch.tables + batch.positions // BLOCK_TOKENS * self.layout.groups.count
        blocks = torch.where(batch.forks >= 0, batch.forks, batch.blocks.index_select(0, entries))
        slots = blocks.long() * BLOCK_TOKENS + batch.positions % BLOCK_TOKENS
        cache.features.flatten(0, 1).index_copy_(0, slots, x.to(cache.features.dtype))

    def _store(
        self,
        x: torch.Tensor,
        own: Attention,
        place: KvPlace,
        batch: Batch,
        cache: Cache,
        adapters: Routes | None = None,
    ) -> torch.Tensor:
        """Writes the KV, and returns the queries, keys and values."""
        group, ropes = Group(place.group, self.layout.groups.count), self._ropes[own.rope] if own.rope else None
        qkv, kv = self._times(x, own.inputs, adapters), cache.kv[:, place.layer]
        self._ops.rope_and_store(
            qkv, kv, batch, self.weights.heads, ropes, own.head_norms, self._description.epsilon, group
        )
        return qkv

    def _attend(
        self,
        x: torch.Tensor,
        own: Attention,
        place: KvPlace,
        batch: Batch,
        cache: Cache,
        adapters: Routes | None,
        block: int,
    ) -> torch.Tensor:
        inputs = self._store(x, own, place, batch, cache, adapters), cache.kv[:, place.layer], batch, self.weights.heads
        group = Group(place.group, self.layout.groups.count)
        sight = Sight(self._description.first_position, 0 if own.is_causal else block)
        mixed: torch.Tensor = self._ops.attention(
            *inputs, own.window, self.tiling, self._max_length, own.scale, own.sinks, group, sight
        )
        return mixed * self._times(x, own.gate, adapters).sigmoid() if own.gate else mixed

    def _recur(
        self, x: torch.Tensor, own: GatedDelta, place: KvPlace, batch: Batch, cache: Cache, adapters: Routes | None
    ) -> torch.Tensor:
        groups, floats = self.layout.groups, self.layout.state_floats
        states = States(cache.states.narrow(1, place.layer * floats, floats), len(cache.kv) - 1, groups.state_size)
        inputs, rates, gate = (self._times(x, each, adapters) for each in (own.inputs, own.rates, own.gate))
        read = self._ops.gated_delta(
            inputs, rates, states, batch, self.weights.delta_heads, own.vectors, Group(place.group, groups.count)
        )
        return self._normed(read.view(-1, len(own.norm)), own.norm).view_as(gate) * torch.nn.functional.silu(gate)

    def _mlp(self, x: torch.Tensor, mlp: Mlp, adapters: Routes | None) -> torch.Tensor:
        gated = self._ops.activate(self._times(x, mlp.gate_up, adapters), self._description.activation)
        return self._times(gated, mlp.down, adapters)

    def _experts(self, x: torch.Tensor, own: Experts, batch: Batch) -> torch.Tensor:
        ops, count, logits = self._ops, len(own.experts.down.weight), self._times(x, own.router).float()
        top, choices = logits[:, :count].topk(own.chosen)
        weights = top.softmax(dim=1) if own.renormalizes else logits[:, :count].softmax(dim=1).gather(1, choices)
        routes = ops.sort(torch.where(batch.tables[:, None] > 0, choices, -1).int(), count)  # padding wakes none
        gated = ops.activate(ops.grouped_matmul(x, own.experts.gate_up, routes), self._description.activation)
        mixed: torch.Tensor = ops.combine(ops.grouped_matmul(gated, own.experts.down, routes), weights)
        return mixed + self._mlp(x, own.shared, None) * logits[:, count:].sigmoid().to(x.dtype) if own.shared else mixed

    def _times(
        self, x: torch.Tensor, matrix: Matrix, adapters: Routes | None = None, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        if self._deterministic or matrix.scale is not None:
            wide = self._may_widen and len(x) >= _WIDE_TOKENS and len(x) * len(matrix.weight) >= _WIDE_VALUES
            product: torch.Tensor = self._ops.matmul(x, matrix, wide, out)
        elif matrix.bias is None:
            product = torch.mm(x, matrix.weight.T, out=out)
        else:
            product = torch.addmm(matrix.bias, x, matrix.weight.T, out=out)
        if adapters and (lora := matrix.lora):
            shrunk = self._ops.grouped_matmul(x, lora.shrink, adapters).chunk(len(lora.expands), dim=1)
            pieces = torch.split(product, [each.weight.shape[1] for each in lora.expands], dim=1)
            for inputs, expand, piece in zip(shrunk, lora.expands, pieces, strict=True):
                self._ops.grouped_matmul(inputs, expand, adapters, piece)
        return product

    def _tiles_agree(self) -> bool:
        """Both tiles ask for one order of summation, but the compiler need not keep to it, so this device is tried."""
        blocks = [each for layer in self.weights.layers for each in (layer.mixer, layer.mlp)]
        blocks += [each.shared for each in blocks if isinstance(each, Experts) and each.shared]
        matrices = [self.weights.head, *(each for block in blocks for each in vars(block).values())]
        kinds = {(each.weight.shape, each.form): each for each in matrices if isinstance(each, Matrix)}
        for matrix in kinds.values():
            depth = matrix.weight.shape[1] * (2 if matrix.form in ("int4", "mxfp4") else 1)
            x = torch.randn(_WIDE_TOKENS, depth, generator=torch.Generator().manual_seed(0)).to(self.weights.embedding)
            if not torch.equal(self._ops.matmul(x, matrix, False), self._ops.matmul(x, matrix, True)):
                return False
        return True
