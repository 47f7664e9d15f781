"""Norms, attention and products. What any of them gives for padding is meaningless."""

import torch

from specpool.core.kv_cache import BLOCK_TOKENS
from specpool.models.description import Activation, Heads
from specpool.runner.backends.cuda.layout import (
    ONLY_GROUP,
    USUAL_SIGHT,
    Batch,
    Group,
    Matrix,
    Rope,
    Routes,
    Sight,
    Tiling,
)
from specpool.runner.backends.cuda.matrices import unpacked


def add_norm(
    x: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    epsilon: float,
    scale: float = 1.0,
    branch_norm: torch.Tensor | None = None,
) -> torch.Tensor:
    """Adds `x`, normed and scaled as asked, to `residual` in place, and returns the RMS norm of that."""
    branch = x.float() if branch_norm is None else _norm(x.float(), branch_norm, epsilon)
    return _norm(residual.copy_(residual + branch * scale).float(), weight, epsilon).to(x.dtype)


def rope_and_store(
    qkv: torch.Tensor,
    kv: torch.Tensor,
    batch: Batch,
    heads: Heads,
    rope: Rope | None,
    norms: torch.Tensor | None,
    epsilon: float,
    group: Group = ONLY_GROUP,
) -> None:
    """Norms and rotates the queries in place, and writes keys and values to `kv`: [blocks, 2, heads, tokens, size]."""
    parts = torch.split(qkv.view(len(qkv), -1, heads.size), [heads.queries, heads.kv, heads.kv], dim=1)

    def rotated(index: int) -> torch.Tensor:
        x = parts[index].float() if norms is None else _norm(parts[index].float(), norms[index], epsilon)
        if not rope:
            return x.to(qkv.dtype)
        cos, sin = (table[batch.positions][:, None] for table in rope)
        low, high, rest = x.tensor_split([cos.shape[2], 2 * cos.shape[2]], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(qkv.dtype)

    blocks = torch.where(batch.forks >= 0, batch.forks, blocks_at(batch, group, batch.positions[:, None])[:, 0])
    kv[blocks, :, :, batch.positions % BLOCK_TOKENS] = torch.stack([rotated(1), parts[2]], dim=1)
    parts[0].copy_(rotated(0))


def attention(
    qkv: torch.Tensor,
    kv: torch.Tensor,
    batch: Batch,
    heads: Heads,
    window: int,
    tiling: Tiling,
    max_length: int,
    scale: float | None = None,
    sinks: torch.Tensor | None = None,
    group: Group = ONLY_GROUP,
    sight: Sight = USUAL_SIGHT,
) -> torch.Tensor:
    """Returns [tokens, heads * size]. A `window` of 0 is the whole context."""
    keys, own = torch.arange(max_length, device=kv.device), batch.positions[:, None]
    ahead = sight.block - 1 - torch.arange(len(own), device=kv.device)[:, None] % sight.block if sight.block else 0
    visible = (keys >= own.clamp_max(sight.first)) & (keys <= own + ahead) & (own - keys < (window or max_length))
    blocks = blocks_at(batch, group, torch.where(visible, keys, own))
    forked = (batch.forks[:, None] >= 0) & (keys == own)
    gathered = kv[torch.where(forked, batch.forks[:, None], blocks), :, :, keys % BLOCK_TOKENS]
    key, value = torch.where(visible[:, :, None, None, None], gathered, 0).float().unbind(2)
    query = qkv[:, : heads.queries * heads.size].reshape(len(qkv), heads.kv, -1, heads.size).float()
    scores = torch.einsum("thgd,tkhd->thgk", query, key) * (scale or heads.size**-0.5)
    scores = scores.masked_fill(~visible[:, None, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, heads.kv, -1, 1).expand(len(qkv), -1, -1, 1)], dim=-1)
    return torch.einsum("thgk,tkhd->thgd", scores.softmax(dim=-1)[..., :max_length], value).flatten(1).to(qkv.dtype)


def activate(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    (gate, up), (slope, cubic, limit, offset) = gate_up.float().chunk(2, dim=1), activation
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (gate * torch.sigmoid(gate * (slope + cubic * gate * gate)) * (up + offset)).to(gate_up.dtype)


def matmul(x: torch.Tensor, matrix: Matrix, wide: bool, out: torch.Tensor | None = None) -> torch.Tensor:
    product = x.float() @ unpacked(matrix).dense().to(x.dtype).float().T
    product = product if matrix.bias is None else product + matrix.bias
    return product.to(x.dtype) if out is None else out.copy_(product)


def sort(choices: torch.Tensor, count: int) -> Routes:
    """The reference product needs no lists."""
    return Routes(choices, choices, choices)


def grouped_matmul(x: torch.Tensor, matrix: Matrix, routes: Routes, add_to: torch.Tensor | None = None) -> torch.Tensor:
    """A row for each choice, by the matrix chosen. `x` has a row for each token, or for each choice."""
    choices = routes.choices.view(-1, 1)
    x = x[:, None].expand(-1, len(choices) // len(x), -1).flatten(0, 1)
    product = x.new_zeros(len(x), matrix.weight.shape[1])
    for index in range(len(matrix.weight)):
        own = Matrix._make(each[index] if isinstance(each, torch.Tensor) else each for each in matrix)
        product = torch.where(choices == index, matmul(x, own, False), product)
    return product if add_to is None else add_to.add_(product)


def combine(results: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Each token's choices' results, by their float32 weights."""
    return (results.view(*weights.shape, -1) * weights[..., None]).sum(dim=1).to(results.dtype)


def blocks_at(batch: Batch, group: Group, positions: torch.Tensor) -> torch.Tensor:
    """The blocks that hold some positions of each token's row."""
    return batch.blocks[batch.tables[:, None] + positions // BLOCK_TOKENS * group.groups + group.group]


def _norm(x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + epsilon) * weight
