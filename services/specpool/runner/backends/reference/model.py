"""Any decoder that transformers' attention interface supports, run packed over paged KV."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.pytorch_utils import Conv1D

from specpool.models import families
from specpool.models.checkpoint import Checkpoint
from specpool.runner.backends.reference import attention
from specpool.runner.backends.reference.probe import switch_to_paged_attention
from specpool.runner.input_batch import Segment
from specpool.runner.kv import KvStore
from specpool.runner.kv_layout import KvSpace
from specpool.runner.model import HostModel
from specpool.runner.sampling import Logits
from specpool.runner.weights.pretrained import load_pretrained
from specpool.runner.weights.quantize import quantize
from specpool.runner.weights.weight import MOST_GROUP, Weight


def obstacle(checkpoint: Checkpoint, quantization: str) -> str | None:
    """Why plain torch cannot run this model, as far as that can be told without its weights."""
    if type(checkpoint.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return "transformers has no text model for it"
    if not MODEL_FOR_CAUSAL_LM_MAPPING[type(checkpoint.config)].is_backend_compatible():
        return "transformers' attention interface does not cover it"
    if checkpoint.scheme:
        return f"its weights are quantized with {checkpoint.scheme.method}, which plain torch lacks"
    if families.is_recurrent(checkpoint.config):
        return "plain torch lacks recurrent layers"
    return None if quantization in ("auto", "none", "int8") else f"plain torch lacks --quantization {quantization}"


class PlainModel(HostModel):
    kernels = "torch"
    kv_space = KvSpace()  # it frees no block that has left a window

    def __init__(self, checkpoint: Checkpoint, *, dtype: str, quantization: str, device: str = "cpu") -> None:
        self.dtype, self.quantization, self.vocab_size = dtype, quantization, checkpoint.vocab_size
        self._checkpoint = checkpoint
        self._module = load_pretrained(checkpoint, dtype, attn_implementation="eager").requires_grad_(False)
        if quantization == "int8":
            _quantize_linears(self._module)
        self._device = torch.device(device)
        self._module.to(device)
        self._cache = attention.PagedCache(1)
        with torch.inference_mode(), self._device:
            switch_to_paged_attention(self._module, checkpoint, self.forward, dtype)
        self.block_bytes = self._cache.block_bytes

    def allocate_kv(self, blocks: int, host_blocks: int = 0, states: int = 0) -> KvStore:
        self.kv_space = KvSpace(blocks)
        self._cache = self._cache.resized(blocks)
        tensors = [tensor for pair in self._cache.layers.values() for tensor in pair]
        return KvStore([tensor.view(len(tensor), blocks, -1) for tensor in tensors], host_blocks)

    def forward(self, segments: Sequence[Segment]) -> Logits:
        tokens: list[int] = []
        positions: list[int] = []
        rows: list[int] = []
        for segment in segments:
            tokens += segment.tokens
            positions += range(segment.start, segment.start + len(segment.tokens))
            rows += range(len(tokens) - segment.logit_rows, len(tokens))
        with torch.inference_mode(), self._device:
            logits: torch.Tensor = self._module(
                input_ids=torch.tensor([tokens]),
                position_ids=torch.tensor([positions]),
                use_cache=False,
                return_dict=True,
                logits_to_keep=torch.tensor(rows, dtype=torch.long),
                paged_batch=attention.PagedBatch.of(self._cache, segments, self._checkpoint.layer_window),
            ).logits
        if self._device.type == "cuda":  # with no rows to copy, nothing else would wait for the KV
            torch.cuda.current_stream(self._device).synchronize()
        return logits[0].float().cpu().numpy()


class _Int8Linear(torch.nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        rounded = quantize(Weight(weight), "int8")
        assert rounded.scales is not None
        self._values, self._scales = torch.nn.Buffer(rounded.values), torch.nn.Buffer(rounded.scales)
        self._bias = bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = Weight(self._values, "int8", self._scales, MOST_GROUP).dense()
        product = torch.nn.functional.linear(x.float(), weight).to(x.dtype)
        return product if self._bias is None else product + self._bias


def _quantize_linears(module: Any) -> None:
    for parent in list(module.modules()):
        for name, child in list(parent.named_children()):
            if type(child) in (torch.nn.Linear, Conv1D):
                weight = child.weight if type(child) is torch.nn.Linear else child.weight.T
                setattr(parent, name, _Int8Linear(weight, child.bias))
