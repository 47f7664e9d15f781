"""8-bit weights: symmetric, with one scale for each output."""

import torch


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes [outputs, depth]; returns int8 values of that shape, and float32 scales as [outputs]."""
    weight = weight.float()
    scale = (weight.abs().amax(dim=1) / 127).clamp_min(torch.finfo(torch.float32).tiny)
    return (weight / scale[:, None]).round_().to(torch.int8), scale
