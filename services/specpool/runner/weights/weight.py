"""A matrix in one of the few forms that the kernels read, whatever it was published as."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

MOST_GROUP = 512  # kSliceDepth in the CPU's tile.h
LEAST_GROUP = {"int8": 16, "fp8": 16, "int4": 32, "mxfp4": 32}  # each must divide the depth too
UNLIKE = "the projections that are multiplied with it are not quantized alike"


class MisfitError(ValueError):
    """The kernels cannot take a weight as it is."""


@dataclass(frozen=True)
class Weight:
    """`values` is [outputs, depth]. By `form`, a weight is:

    none    a float
    int8    an int8 times its group's scale
    fp8     a float8_e4m3fn times its group's scale
    int4    a uint8 below 16, less its group's zero, times its group's scale
    mxfp4   an e2m1 float in a uint8, times its group's scale, which is a power of two
    """

    values: torch.Tensor
    form: str = "none"
    scales: torch.Tensor | None = None  # float32 [outputs, groups]
    group: int = 0  # so many neighbours in depth share a scale. The last group may be short
    zeros: torch.Tensor | None = None  # uint8 [outputs, groups], up to 16
    order: torch.Tensor | None = None  # int32 [depth]: the input that each column multiplies, if not its own

    def is_like(self, other: "Weight") -> bool:
        """Whether their rows can be in one matrix."""
        orders = [None if each.order is None else each.order.tolist() for each in (self, other)]
        return (self.form, self.group, orders[0]) == (other.form, other.group, orders[1])

    def rows(self, index: torch.Tensor) -> "Weight":
        if torch.equal(index, torch.arange(len(self.values))):
            return self
        scales, zeros = (None if each is None else each[index] for each in (self.scales, self.zeros))
        return replace(self, values=_bytes_of(self.values)[index].view(self.values.dtype), scales=scales, zeros=zeros)

    def columns(self, first: int, end: int) -> "Weight":
        """Those columns, in groups that the kernels take: a power of two, up to MOST_GROUP."""
        depth = self.values.shape[1]
        if self.scales is None:
            return replace(self, values=self.values[:, first:end])
        if self.order is not None and end - first < depth:
            raise MisfitError("its columns are stored in activation order, so they cannot be split among ranks")
        # A group of the result lies within one of the original's.
        group = math.gcd(MOST_GROUP, self.group, first) if self.group < depth else MOST_GROUP
        if group < (least := LEAST_GROUP[self.form]) or (end - first) % least:
            raise MisfitError(f"its groups of {self.group} and its depth of {end - first} are not multiples of {least}")
        index = torch.arange(first, end, group) // self.group
        zeros = None if self.zeros is None else self.zeros[:, index]
        return replace(self, values=self.values[:, first:end], scales=self.scales[:, index], zeros=zeros, group=group)

    def dense(self) -> torch.Tensor:
        """The weights in float32, with the columns in the order of their inputs."""
        values = _fp4(self.values) if self.form == "mxfp4" else self.values.float()
        if self.scales is None:
            return values
        index = torch.arange(values.shape[1], device=values.device) // self.group
        values = (values if self.zeros is None else values - self.zeros[:, index]) * self.scales[:, index]
        return values if self.order is None else values[:, self.order.argsort()]

    def scale_words(self) -> torch.Tensor:
        """As the kernels read them: mxfp4's exponents as bytes, and int4's zeros in their scales' lowest bytes."""
        assert self.scales is not None
        bits = self.scales.contiguous().view(torch.int32)
        if self.form == "mxfp4":
            return (bits >> 23).to(torch.uint8)
        return self.scales if self.zeros is None else (bits + 0x80) & ~0xFF | self.zeros


def stacked(weights: Sequence[Weight]) -> Weight:
    """One matrix, in which each weight's outputs follow those of the one before."""
    first, *rest = weights
    if not rest:
        return first
    if not all(map(first.is_like, rest)):
        raise MisfitError(UNLIKE)
    values = torch.cat([_bytes_of(each.values) for each in weights])
    scales = None if first.scales is None else torch.cat([each.scales for each in weights if each.scales is not None])
    zeros = None if first.zeros is None else torch.cat([each.zeros for each in weights if each.zeros is not None])
    return replace(
        first, values=values.view(first.values.dtype) if first.form == "fp8" else values, scales=scales, zeros=zeros
    )


def _fp4(codes: torch.Tensor) -> torch.Tensor:
    """A sign, two bits of exponent and one of fraction: 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
    size = (codes & 7).float()
    return torch.where(size <= 4, size / 2, torch.where(size < 7, size - 2, 6)) * torch.where(codes < 8, 1, -1)


def _bytes_of(values: torch.Tensor) -> torch.Tensor:
    """torch has few operations on float8."""
    return values.view(torch.uint8) if values.dtype == torch.float8_e4m3fn else values
