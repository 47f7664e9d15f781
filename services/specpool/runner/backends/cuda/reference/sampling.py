"""Drawing tokens from logits."""

import torch

from specpool.runner import noise
from specpool.runner.backends.cuda import layout


def sample(
    logits: torch.Tensor,
    metadata: torch.Tensor,
    priors: torch.Tensor,
    masks: torch.Tensor,
    output: torch.Tensor,
    step: int,
    drafting: bool,
) -> None:
    """Fills `output`, for the position `step` beyond each row's, and appends the token to the row's recent ones."""
    reals, ids = metadata.view(torch.float32), torch.arange(logits.shape[1], device=logits.device)
    temperature = reals[:, layout.TEMPERATURE, None]
    scores = _edited(logits.float(), metadata, priors, step)
    if step == 0:  # as with a row's own biases, the host cannot know the masks of later positions
        mask = metadata[:, layout.MASK]
        allowed = (masks[(mask - 1).clamp(min=0)][:, ids // 8] >> (ids % 8)) & 1
        scores = scores.masked_fill((mask[:, None] > 0) & (allowed == 0), -torch.inf)
    peak = scores.amax(dim=1, keepdim=True)
    distance = (peak - scores) / torch.where(temperature > 0, temperature, 1)

    ranked = distance.sort(dim=1).values
    top_k, top_p = metadata[:, layout.TOP_K, None].long(), reals[:, layout.TOP_P, None]
    limit = ranked.gather(1, (top_k - 1) % len(ids))
    mass = torch.where(ranked <= limit, torch.exp(-ranked.double()), 0).cumsum(dim=1)
    last = (mass < top_p * mass[:, -1:]).sum(dim=1, keepdim=True)
    limit = torch.minimum(torch.where(top_p < 1, ranked.gather(1, last), limit), reals[:, layout.MIN_P_DISTANCE, None])

    seeds = (metadata[:, layout.SEED_HIGH].long() << 32) | (metadata[:, layout.SEED_LOW].long() & 0xFFFFFFFF)
    gumbel = _gumbel(seeds, metadata[:, layout.POSITION].long() + step, ids)
    noisy = torch.where(temperature > 0, torch.where(distance <= limit, gumbel - distance, -torch.inf), -distance)
    top, token = noisy.max(dim=1, keepdim=True)
    if drafting:
        weights = torch.exp((noisy - top) * torch.where(temperature > 0, temperature, 1)).float()
        second, runner_up = weights.masked_fill_(ids == token, 0).max(dim=1)
        rest = weights.sum(dim=1)
        output[:, layout.RUNNER_UP] = torch.where(rest > 0, runner_up, -1)
        output.view(torch.float32)[:, layout.CONFIDENCE] = 1 / (1 + rest)
        output.view(torch.float32)[:, layout.RUNNER_UP_SHARE] = torch.where(rest > 0, second / rest, 0)
    token = torch.where(peak.isfinite(), token, -1).int()
    output[:, layout.TOKEN] = token[:, 0]
    metadata.scatter_(1, metadata[:, layout.KNOWN, None].long() + (layout.RECENT + step), token)


def _edited(scores: torch.Tensor, metadata: torch.Tensor, priors: torch.Tensor, step: int) -> torch.Tensor:
    """Table 0 has only zeros."""
    reals, recent = metadata.view(torch.float32), metadata[:, layout.RECENT : layout.BIAS_COUNT]
    biases, counts = priors[metadata[:, layout.BIASES]].view(torch.float32), priors[metadata[:, layout.COUNTS]]
    known = torch.arange(recent.shape[1], device=metadata.device) < metadata[:, layout.KNOWN, None] + step
    known &= (recent >= 0) & (recent < scores.shape[1]) & (metadata[:, layout.COUNTS, None] > 0)
    counts = counts.scatter_add(1, torch.where(known, recent, 0).long(), 2 * known.int())
    edited, repetition = scores + biases, reals[:, layout.REPETITION, None]
    if step == 0:  # the host chose the row's own biases for this position, and cannot know those of later ones
        ids, values = metadata[:, layout.BIAS_IDS : layout.BIAS_VALUES], reals[:, layout.BIAS_VALUES :]
        used = torch.arange(ids.shape[1], device=metadata.device) < metadata[:, layout.BIAS_COUNT, None]
        edited = edited.scatter_add(1, torch.where(used, ids, 0).long(), torch.where(used, values, 0))
    edited = torch.where(counts > 0, torch.where(edited > 0, edited / repetition, edited * repetition), edited)
    return edited - (reals[:, layout.FREQUENCY, None] * (counts // 2) + reals[:, layout.PRESENCE, None] * (counts > 1))


def _gumbel(seeds: torch.Tensor, positions: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    keys = _mix(seeds + positions * _signed(noise.GAMMA))
    bits = _mix(keys[:, None] + ids * _signed(noise.GAMMA))
    return -torch.log(-torch.log((_shifted(bits, 12).double() + 0.5) * 2.0**-52))


def _mix(bits: torch.Tensor) -> torch.Tensor:
    for shift, multiplier in noise.ROUNDS:
        bits = (bits ^ _shifted(bits, shift)) * _signed(multiplier)
    return bits ^ _shifted(bits, 31)


def _shifted(bits: torch.Tensor, shift: int) -> torch.Tensor:
    """Shifts right as if the bits were unsigned."""
    return (bits >> shift) & ((1 << 64 - shift) - 1)


def _signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value
