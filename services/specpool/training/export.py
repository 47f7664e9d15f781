"""Writes what was trained in the layouts that other programs read."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import GenerationConfig

from specpool.models.checkpoint import Checkpoint
from specpool.training.head import EPSILON, ROPE_THETA, TrainedHead

_SPECULATORS_VERSION = "0.9.0"  # whose layout this is
_COPIED = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("chat_template.*", "generation_config.json"),
)


def write_model(model: Any, source: Checkpoint, dtype: str, folder: Path) -> None:
    """Leaves the model in that dtype."""
    # transformers refuses to save some generation settings that it loads, so the source's own file is copied.
    model.generation_config = GenerationConfig()
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    for path in (path for pattern in _COPIED for path in source.folder.glob(pattern) if path.is_file()):
        shutil.copyfile(path, folder / path.name)


def write_head(head: TrainedHead, target: Checkpoint, dtype: str, folder: Path) -> None:
    weights = head.state_dict() | {
        "fc.weight": head.fc.weight.detach() * head.feature_scale,
        "embed_tokens.weight": head.embedding,
        "lm_head.weight": head.output_rows,
    }
    tensors = {name: weight.to("cpu", getattr(torch, dtype)).contiguous() for name, weight in weights.items()}
    ids = head.vocabulary.cpu()
    if len(ids) < target.vocab_size:  # or else loaders have no place for the maps
        tensors["d2t"] = ids - torch.arange(len(ids))
        tensors["t2d"] = torch.zeros(target.vocab_size, dtype=torch.bool).index_fill(0, ids, True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(_head_config(head, target, dtype), indent=2) + "\n")


def _head_config(head: TrainedHead, target: Checkpoint, dtype: str) -> dict[str, object]:
    shape = head.shape
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_version": _SPECULATORS_VERSION,
        "dtype": dtype,
        "draft_vocab_size": len(head.vocabulary),
        "eagle_aux_hidden_state_layer_ids": shape.taps,
        "norm_before_residual": True,
        "target_hidden_size": shape.hidden,
        "tie_word_embeddings": False,
        "transformer_layer_config": {
            "model_type": "llama",
            "num_hidden_layers": 1,
            "hidden_size": shape.hidden,
            "intermediate_size": shape.mlp,
            "hidden_act": "silu",
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.heads,
            "head_dim": shape.head_size,
            "attention_bias": False,
            "mlp_bias": False,
            "rms_norm_eps": EPSILON,
            "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
            "max_position_embeddings": target.max_length,
            "vocab_size": target.vocab_size,
            "tie_word_embeddings": False,
        },
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": shape.depth}],
            "verifier": {"name_or_path": target.name, "architectures": target.config.architectures or []},
        },
    }
