"""Loads a checkpoint into transformers' own model code."""

from typing import Any

import torch
import transformers

from specpool.models.checkpoint import Checkpoint


def load_pretrained(checkpoint: Checkpoint, dtype: str, **options: str) -> Any:
    """Returns the module with dropout off. It refuses missing weights, which transformers would fill at random."""
    try:
        module, report = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            config=checkpoint.config if checkpoint.stretched_to else None,
            dtype=getattr(torch, dtype),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    except Exception as error:  # whatever the model's own code raises
        raise checkpoint.refuse(f"its weights do not load ({type(error).__name__}: {error})") from error
    if report["missing_keys"]:
        raise checkpoint.refuse(f"{min(report['missing_keys'])} is missing from its weights")
    return module.eval()
