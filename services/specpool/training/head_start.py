"""A head's shape, vocabulary and first weights, chosen to learn from little data."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from specpool.errors import StartupError
from specpool.models.checkpoint import Checkpoint
from specpool.training.head import HeadShape, TrainedHead
from specpool.training.lesson import Lesson

_LEAST_VOCABULARY, _MOST_VOCABULARY = 8192, 32_000
_MOST_SPREAD = 2.0  # the standard deviation of a new head's logits
_FINAL_NORMS = ("norm", "ln_f", "final_layer_norm", "final_layernorm")


def head_shape(target: Checkpoint, depth: int) -> HeadShape:
    layers, hidden = target.text_config.num_hidden_layers, target.text_config.hidden_size
    sizes = [size for size in (128, 64, 32, 16) if hidden % size == 0 and (size == 16 or hidden >= 4 * size)]
    if layers < 3 or not sizes:
        raise StartupError(
            f"a head needs a target with 3 layers or more and a hidden size that 16 divides, and {target.name} has "
            f"{layers} layers of size {hidden}; distil a --draft instead"
        )
    # Below seven layers, the usual taps would meet or cross.
    taps = (2, layers // 2, layers - 3) if layers >= 7 else (0, layers // 2, layers - 1)
    return HeadShape(hidden, sizes[0], -(-3 * hidden // 128) * 128, taps, depth)


def draft_vocabulary(answers: Iterable[Sequence[int]], vocab_size: int, size: int | None) -> torch.Tensor:
    """The most frequent tokens, in rising order. Ties go to low ids, which a tokenizer gives to common pieces."""
    counts = torch.tensor([token for answer in answers for token in answer]).bincount(minlength=vocab_size)
    if size is None:  # with room for as many again, which a longer sample would have had
        size = min(max(-(-2 * int(counts.count_nonzero()) // 1024) * 1024, _LEAST_VOCABULARY), _MOST_VOCABULARY)
    return counts.argsort(descending=True, stable=True)[:size].sort().values


@torch.no_grad()
def new_head(
    shape: HeadShape, target: Any, vocabulary: torch.Tensor, sample: Sequence[Lesson], seed: int
) -> TrainedHead:
    """`target` is the transformers model, on the device that the head is for."""
    embedding, output = target.get_input_embeddings().weight, target.get_output_embeddings().weight
    # The first position is left out, since attention sinks give it values thousands of times the usual.
    features = torch.cat([each.features[1:] for each in sample if each.features is not None]).float()
    scale = features.square().mean(0).clamp(min=1e-8).rsqrt()
    head = TrainedHead(shape, embedding.detach(), output[vocabulary.to(output.device)].float(), vocabulary, scale)

    generator = torch.Generator().manual_seed(seed)
    for weight in head.parameters():
        if weight.dim() == 2:
            weight.normal_(std=weight.shape[1] ** -0.5, generator=generator)
    weights = dict(head.layer.named_parameters())
    # With keys equal to queries, a row attends mostly to itself, and so knows its own token from the first step.
    weights["self_attn.k_proj.weight"].copy_(weights["self_attn.q_proj.weight"])
    weights["self_attn.v_proj.weight"].copy_(torch.eye(shape.hidden, 2 * shape.hidden))
    weights["mlp.down_proj.weight"].mul_(0.5)
    head.to(output.device)
    # With the target's own gains a new head would be sure of its random drafts, and would first have to unlearn that.
    gains = _final_gains(target, output).float()
    spread = (head.output_rows.var(0) * gains.square()).sum().sqrt()
    head.norm.weight.copy_(gains * (_MOST_SPREAD / spread).clamp(max=1))
    return head


def _final_gains(target: Any, output: torch.Tensor) -> torch.Tensor:
    """Found by running the norm, since some families store a gain less one, and some add a bias."""
    signs = torch.ones_like(output[0])
    signs[::2] = -1
    decoder = target.get_decoder()
    norm = next((getattr(decoder, name) for name in _FINAL_NORMS if hasattr(decoder, name)), torch.nn.Identity())
    gains: torch.Tensor = (norm(signs) - norm(-signs)) * signs / 2
    return gains
