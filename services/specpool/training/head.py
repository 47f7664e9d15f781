"""An EAGLE-3 head in plain torch. Its weights have the names that they have in a file."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import nn
from torch.nn import functional

from specpool.training.lesson import Lesson

EPSILON = 1e-6
ROPE_THETA = 10_000.0


@dataclass(frozen=True)
class HeadShape:
    hidden: int
    head_size: int
    mlp: int
    taps: tuple[int, ...]  # indices into transformers' hidden_states
    depth: int  # of the drafts that it trains on

    @property
    def heads(self) -> int:
        """Keys have as many as queries: the token's embedding reaches the output only through the values."""
        return self.hidden // self.head_size

    @property
    def parameters(self) -> int:
        return self.hidden * (self.hidden * (len(self.taps) + 7) + 3 * self.mlp)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class _Layer(nn.Module):
    def __init__(self, shape: HeadShape) -> None:
        super().__init__()
        hidden, self._heads = shape.hidden, (shape.heads, shape.head_size)
        self.input_layernorm = nn.RMSNorm(hidden, EPSILON)
        self.hidden_norm = nn.RMSNorm(hidden, EPSILON)
        self.post_attention_layernorm = nn.RMSNorm(hidden, EPSILON)
        inputs = {f"{name}_proj": _linear(2 * hidden, hidden) for name in "qkv"}
        self.self_attn = nn.ModuleDict(inputs | {"o_proj": _linear(hidden, hidden)})
        inputs = {f"{name}_proj": _linear(hidden, shape.mlp) for name in ("gate", "up")}
        self.mlp = nn.ModuleDict(inputs | {"down_proj": _linear(shape.mlp, hidden)})

    def project(self, name: str, inputs: torch.Tensor) -> torch.Tensor:
        """[heads, rows, head_size]."""
        projected: torch.Tensor = self.self_attn[name](inputs)
        return projected.view(-1, *self._heads).transpose(0, 1)

    def finish(self, residual: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        hidden: torch.Tensor = residual + self.self_attn["o_proj"](attended.transpose(0, 1).flatten(1))
        normed = self.post_attention_layernorm(hidden)
        branch: torch.Tensor = self.mlp["down_proj"](
            functional.silu(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed)
        )
        return hidden + branch


class TrainedHead(nn.Module):
    """Row t joins the target's features at position t with token t + 1, and predicts token t + 2.

    The embedding and the output rows stay the target's, so tokens that training never met still have their meaning.
    `feature_scale` multiplies the features before `fc`, whose columns then all learn at one pace.
    """

    def __init__(
        self,
        shape: HeadShape,
        embedding: torch.Tensor,
        output_rows: torch.Tensor,
        vocabulary: torch.Tensor,
        feature_scale: torch.Tensor,
    ) -> None:
        super().__init__()
        self.shape = shape
        self.embedding: torch.Tensor = nn.Buffer(embedding, persistent=False)
        self.output_rows: torch.Tensor = nn.Buffer(output_rows, persistent=False)
        self.vocabulary: torch.Tensor = nn.Buffer(vocabulary, persistent=False)
        self.feature_scale: torch.Tensor = nn.Buffer(feature_scale, persistent=False)
        self.fc = _linear(len(shape.taps) * shape.hidden, shape.hidden)
        self.layers = nn.ModuleList([_Layer(shape)])
        self.norm = nn.RMSNorm(shape.hidden, EPSILON)

    @property
    def layer(self) -> _Layer:
        return cast(_Layer, self.layers[0])

    def logits(self, lesson: Lesson) -> list[torch.Tensor]:
        """Drafts from every answer token at once. Past the first depth it has only its own output, as in serving."""
        assert lesson.features is not None
        layer, first, end = self.layer, lesson.prompt_length - 1, len(lesson.tokens) - 2
        hidden, begin = self.fc(lesson.features[:end] * self.feature_scale).float(), 0
        keys, values, origins, by_depth = [], [], [], []
        for depth in range(min(self.shape.depth, end - first)):
            rows = torch.arange(begin, end - depth, device=hidden.device)
            residual = layer.hidden_norm(hidden[: len(rows)])
            embedded = layer.input_layernorm(self.embedding[lesson.tokens[rows + depth + 1]].float())
            inputs = torch.cat([embedded, residual], -1)
            keys.append(_rotate(layer.project("k_proj", inputs), rows + depth))
            values.append(layer.project("v_proj", inputs))
            origins.append(rows)
            # The prompt's rows are needed only for their keys and values.
            rows, inputs, residual = (each[first - begin :] for each in (rows, inputs, residual))
            begin = first
            # A draft sees the rows up to its own that had the target's features, and then only itself.
            mask = torch.cat([origins[0] <= rows[:, None], *(each == rows[:, None] for each in origins[1:])], -1)
            queries = _rotate(layer.project("q_proj", inputs), rows + depth)
            attended = functional.scaled_dot_product_attention(
                queries[None], torch.cat(keys, 1)[None], torch.cat(values, 1)[None], mask
            )
            hidden = layer.finish(residual, attended[0])
            by_depth.append(functional.linear(self.norm(hidden), self.output_rows))
        return by_depth


def _rotate(heads: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    half = heads.shape[-1] // 2
    angles = positions[:, None] * ROPE_THETA ** -(torch.arange(half, device=heads.device) / half)
    cos, sin, low, high = angles.cos(), angles.sin(), heads[..., :half], heads[..., half:]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(heads.dtype)
