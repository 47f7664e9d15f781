"""One step of the optimizer."""

from collections.abc import Iterable, Sequence

import torch

from specpool.errors import SpecpoolError
from specpool.training.lesson import Lesson
from specpool.training.loss import forward_kl
from specpool.training.student import Student

_DEPTH_DECAY = 0.8  # a draft token counts only if those before it stand
_MOST_GRADIENT_NORM = 1.0


class DivergedError(SpecpoolError):
    def __init__(self) -> None:
        super().__init__("the gradients are not finite; try a lower learning rate")


def make_optimizer(parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, betas=(0.9, 0.95), weight_decay=0.0, fused=True)


def weights_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def train_step(student: Student, optimizer: torch.optim.Optimizer, batch: Sequence[Lesson], rate: float) -> float:
    """Returns the loss for each answer token. The weights are as they were if it raises DivergedError.

    Lessons go through one at a time, so nothing is spent on padding, and memory does not grow with the batch.
    """
    tokens, total, device = sum(len(lesson.answer) for lesson in batch), 0.0, student.vocabulary.device
    optimizer.zero_grad()
    for lesson in batch:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            by_depth = student.logits(lesson)
        if by_depth:
            weights = _DEPTH_DECAY ** torch.arange(len(by_depth), device=device)
            losses = torch.stack([forward_kl(logits, student.vocabulary, lesson) for logits in by_depth])
            loss = (weights * losses).sum() / weights.sum() / tokens
            torch.autograd.backward(loss)
            total += loss.item()
    if not torch.nn.utils.clip_grad_norm_(weights_of(optimizer), _MOST_GRADIENT_NORM).isfinite():
        raise DivergedError
    for group in optimizer.param_groups:
        group["lr"] = rate
    optimizer.step()
    return total
