"""Packs weights into the panel layout of csrc/tile.h."""

import contextlib
import copy
import ctypes
import mmap
from collections.abc import Iterable, Sequence

import torch

from specpool.models.description import Linear
from specpool.runner.backends.cpu import abi
from specpool.runner.weights.files import WeightFiles
from specpool.runner.weights.lora import AdapterWeights, LowRank, low_rank, parts_of
from specpool.runner.weights.quantize import quantize, table_form
from specpool.runner.weights.weight import MOST_GROUP, UNLIKE, Weight

_HUGE_PAGE_BYTES = 2 << 20
_SLAB_BYTES = 256 << 20
_PIECE_VALUES = 2 << 20  # loading a matrix in pieces keeps peak memory near the weights' own size
# In the first two formats, neighbouring depths stay together.
_TRAVELS_AS = {torch.bfloat16: torch.int32, torch.int8: torch.int16, torch.float8_e4m3fn: torch.uint8}


class Arena:
    """Memory on huge pages: a pass reads every weight once, so on small pages it would miss the TLB throughout."""

    def __init__(self) -> None:
        self._slabs: list[torch.Tensor] = []
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        size = -(-count * dtype.itemsize // 64) * 64
        if size > len(self._rest):
            memory = mmap.mmap(-1, max(size, _SLAB_BYTES) + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError, AttributeError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._slabs.append(torch.frombuffer(memory, dtype=torch.uint8))
            self._rest = self._slabs[-1][-self._slabs[-1].data_ptr() % _HUGE_PAGE_BYTES :]
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken.view(dtype)[:count]


class WeightPacker:
    """Owns the memory behind every pointer that it returns."""

    def __init__(
        self, files: WeightFiles, adapters: Sequence[AdapterWeights], dtype: torch.dtype, form: str, panel: int
    ) -> None:
        self.files, self.adapters = files, adapters
        self._dtype = dtype
        self._form = form
        self._panel = panel
        self._arena = Arena()
        self._loras: list[tuple[Linear, torch.Tensor, ctypes.Array[abi.Lora]]] = []  # with the matrix's rows

    def for_files(self, files: WeightFiles) -> "WeightPacker":
        """For another checkpoint's weights, in the same memory. They have no adapters, and are rounded to 8 bits."""
        other = copy.copy(self)
        other.files, other.adapters, other._form = files, (), "int8"
        return other

    def keep(self, values: torch.Tensor, dtype: torch.dtype = torch.float32) -> int:
        """The address of a copy, padded with zeros to whole panels."""
        kept = self._arena.zeros(self._padded(len(values)), dtype)
        kept[: len(values)] = values
        return kept.data_ptr()

    def table(self, linear: Linear) -> abi.Matrix:
        """An embedding or a head."""
        return self.matrix(linear, form=table_form(self._form))

    def gated(self, gate: Linear, up: Linear) -> abi.Matrix:
        """One matrix whose every panel holds gate outputs, then the matching up outputs."""
        return self.matrix(
            gate + up, torch.arange(2 * gate.outputs).view(2, -1, self._panel // 2).transpose(0, 1).flatten()
        )

    def matrix(self, linear: Linear, rows: torch.Tensor | None = None, *, form: str | None = None) -> abi.Matrix:
        rows = torch.arange(linear.outputs) if rows is None else rows
        padded = self._with_padding(rows)
        pieces = (
            self.files.weight(linear, own) for own in torch.split(padded, self._padded(_PIECE_VALUES // linear.depth))
        )
        matrix = self._pack((quantize(self._rounded(each), form or self._form) for each in pieces), len(rows), linear)
        if (bias := self.files.bias(linear, rows)) is not None:
            matrix.bias = self.keep(bias.to(self._dtype))
        if any(changes := [low_rank(adapter, linear, padded) for adapter in self.adapters]):
            loras = (abi.Lora * len(changes))(*(self._lora(each, linear) for each in changes))
            self._loras.append((linear, padded, loras))
            matrix.loras = ctypes.addressof(loras)
            matrix.parts = self.keep(parts_of(linear, padded[:: self._panel // 2].contiguous()), torch.int32)
        return matrix

    def swap_adapter(self, index: int, adapter: AdapterWeights) -> None:
        for linear, rows, loras in self._loras:
            if change := low_rank(adapter, linear, rows):
                lora = loras[index]
                assert lora.rank == change.expand.shape[1], "the writes below would overrun"
                shrink, expand = self._values(self._shrink(change)), self._in_panels(change.expand.to(self._dtype))
                for address, values in ((lora.shrink.weights, shrink.contiguous()), (lora.expand, expand.contiguous())):
                    ctypes.memmove(address, values.data_ptr(), values.nbytes)

    def _shrink(self, change: LowRank) -> Weight:
        shrink = Weight(change.shrink.flatten(0, 1).to(self._dtype))
        return shrink.rows(self._with_padding(torch.arange(len(shrink.values))))

    def _lora(self, change: LowRank | None, linear: Linear) -> abi.Lora:
        if not change:
            return abi.Lora()
        parts, rank, _ = change.shrink.shape
        matrix = self._pack([self._shrink(change)], parts * rank, linear)
        return abi.Lora(matrix, self.keep(self._in_panels(change.expand).flatten(), self._dtype), rank)

    def _pack(self, pieces: Iterable[Weight], outputs: int, linear: Linear) -> abi.Matrix:
        """Each piece is whole panels."""
        matrix, rests, first = abi.Matrix(outputs=outputs, depth=linear.depth), list[torch.Tensor](), None
        for piece in pieces:
            arrays = [self._values(piece), *([] if piece.scales is None else [self._in_panels(piece.scale_words())])]
            if not first:
                first, panels = piece, self._padded(outputs) // self._panel
                rests = [self._arena.zeros(panels * each[0].numel(), each.dtype) for each in arrays]
                matrix.weights, matrix.scales, *_ = *(each.data_ptr() for each in rests), None
                matrix.format = abi.FORMS.get(piece.form, abi.DTYPES[self._dtype])
                matrix.group = piece.group or MOST_GROUP
                matrix.order = None if piece.order is None else self.keep(piece.order, torch.int32)
            elif not piece.is_like(first):
                raise self.files.misfit(linear, UNLIKE)
            for index, array in enumerate(arrays):
                rests[index][: array.numel()].view(array.shape).copy_(array)
                rests[index] = rests[index][array.numel() :]
        return matrix

    def _values(self, weight: Weight) -> torch.Tensor:
        values = weight.values.contiguous()
        if values.dtype == torch.uint8:  # csrc/nibble_tile.h has this layout
            quads = values.view(torch.int32)
            packed = quads[:, 0::2] | quads[:, 1::2] << 4
            return packed.view(-1, 2, self._panel // 2, packed.shape[1] // 4, 4).permute(0, 3, 1, 4, 2)
        return self._in_panels(values.view(_TRAVELS_AS.get(values.dtype, values.dtype)))

    def _in_panels(self, values: torch.Tensor) -> torch.Tensor:
        return values.reshape(-1, self._panel, values.shape[1]).transpose(1, 2)

    def _rounded(self, weight: Weight) -> Weight:
        return Weight(weight.values.to(self._dtype)) if weight.form == "none" else weight

    def _with_padding(self, rows: torch.Tensor) -> torch.Tensor:
        """Repeats the last row to fill up its panel. The kernels store no output of the repeats."""
        return torch.cat([rows, rows[-1:].repeat(-len(rows) % self._panel)])

    def _padded(self, count: int) -> int:
        return -(-count // self._panel) * self._panel
