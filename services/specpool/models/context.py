"""How long a context a model's rope allows. KV is cached, so every position has to rotate by one set of frequencies.

transformers changes the frequencies of longrope and dynamic scaling once a text passes the length that the model was
trained on. Up to that length we keep to its text. For a longer context, every text takes the later set, as in vLLM.
"""

from typing import Any

from specpool.models.windows import head_size, layer_configs


def usual_length(config: Any) -> int:
    """The longest text for which transformers keeps its first frequencies."""
    return min(_reach(layer, rope)[0] for layer in layer_configs(config) for rope in rope_sets(layer))


def longest_length(config: Any) -> int:
    if getattr(config, "is_heterogeneous", False):
        return usual_length(config)
    return min(_reach(config, rope)[1] for rope in rope_sets(config))


def stretch(config: Any, length: int) -> None:
    """Changes the config so that all positions take the frequencies of a text of that length."""
    for rope in (each for each in rope_sets(config) if length > _reach(config, each)[0]):
        if rope.get("rope_type") == "dynamic":
            size, factor = int(head_size(config) * rope.get("partial_rotary_factor", 1)), rope["factor"]
            growth = factor * length / config.max_position_embeddings - (factor - 1)
            rope.update(rope_type="default", rope_theta=rope["rope_theta"] * growth ** (size / (size - 2)))
        for name in ("factor", "mscale"):
            if f"long_{name}" in rope:
                rope[f"short_{name}"] = rope[f"long_{name}"]


def rope_sets(config: Any) -> list[dict[str, Any]]:
    """Some models have a set of parameters for each kind of layer."""
    ropes = getattr(config, "rope_parameters", None) or {}
    return [each for each in ropes.values() if isinstance(each, dict)] or [ropes]


def _reach(config: Any, rope: dict[str, Any]) -> tuple[int, int]:
    """The longest context with the first frequencies, and the longest with the last."""
    length, kind = int(getattr(config, "max_position_embeddings", None) or 2048), rope.get("rope_type")
    original, factor = int(rope.get("original_max_position_embeddings") or length), rope.get("factor") or 1
    if kind == "longrope" or "long_mscale" in rope:
        return original, max(length, original)
    if kind == "dynamic":
        return length, max(length, int(length * factor))
    length = max(length, int(original * factor)) if kind == "yarn" else length
    return length, length
