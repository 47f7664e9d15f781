"""The families that the tuned kernels run. Each module here has a FAMILY, and docs/contributing.md shows how."""

import importlib
import pkgutil
from typing import Any

from specpool.models.context import rope_sets
from specpool.models.description import ACTIVATIONS, Description, Heads
from specpool.models.families.parts import Family, Parts
from specpool.models.windows import head_size, window_tokens

_MODULES = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
FAMILIES: dict[str, Family] = {
    model_type: module.FAMILY
    for module in _MODULES
    if hasattr(module, "FAMILY")
    for model_type in module.FAMILY.model_types
}
_MULTIMODAL = ("gemma3", "llava", "mistral3", "qwen3_5", "qwen3_5_moe")  # whose text runs as their text model's alone
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional")


def obstacle(config: Any) -> str | None:
    """Why a transformers config has no description, if it has none. "They" are the tuned kernels."""
    config = config.get_text_config() if config.model_type in _MULTIMODAL else config
    if not (family := FAMILIES.get(config.model_type)):
        return f"they have no description of {config.model_type} models"
    if getattr(config, "is_heterogeneous", False):
        return "they lack per_layer_config"
    for rope in rope_sets(config):
        if rope.get("rope_type") not in _ROPE_TYPES:
            return f"they lack rope_type {rope.get('rope_type')}"
        if rope.get("partial_rotary_factor", 1) != 1 and not family.has_partial_rope:
            return f"they lack partial rotary embeddings in {config.model_type} models"
    if _activation(config) not in ACTIVATIONS:
        return f"they lack the {_activation(config)} activation"
    if config.num_attention_heads % config.num_key_value_heads:
        return "they need the KV heads to divide the query heads"
    return family.obstacle(config)


def describe(config: Any) -> Description:
    """The config must have no obstacle."""
    config = config.get_text_config()
    family, windows = FAMILIES[config.model_type], window_tokens(config)
    usual: dict[str, Any] = {"epsilon": config.rms_norm_eps, "activation": ACTIVATIONS[_activation(config)]}
    return Description(
        config.vocab_size,
        config.hidden_size,
        Heads(config.num_attention_heads, config.num_key_value_heads, head_size(config)),
        tuple(family.layer(Parts(config, index, windows[index])) for index in range(config.num_hidden_layers)),
        renames=family.renames,
        **usual | family.whole(config),
    )


def is_recurrent(config: Any) -> bool:
    """Whether it has a description with recurrent layers, which only the tuned kernels run."""
    return not obstacle(config) and "delta_heads" in FAMILIES[(text := config.get_text_config()).model_type].whole(text)


def _activation(config: Any) -> str:
    return str(config.hidden_activation if config.model_type == "gemma3_text" else config.hidden_act)
