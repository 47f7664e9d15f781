"""What each published layout of a head says, brought to one form. docs/drafts.md lists the layouts."""

import copy
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig

from specpool.host.causes import first_line
from specpool.models.description import Block, Fusion, Linear, Taps, linear

FC = "model.fc"
_EAGLE_IDS = "eagle_aux_hidden_state_layer_ids"
# Each layout's names, as a description has them. The order matters.
RENAMES = (
    (r"^(model\.)?(mtp\.)?", "model."),
    (r"^model\.(lm_head\.|d2t)", r"\1"),
    (r"^model\.(midlayer|mtp_layers\.0)\.", "model.layers.0."),
    (r"^model\.layers\.0\.input_proj\.", f"{FC}."),
    (r"^model\.layers\.0\.token_layernorm\.", "model.pre_fc_norm_embedding."),
    (r"^model\.layers\.0\.hidden_layernorm\.", "model.pre_fc_norm_hidden."),
    (r"^model\.layers\.0\.final_layernorm\.", "model.norm."),
)
# A head that sets one of these would load, and then draft badly.
_LACKING = (
    *("use_swa", "attention_sink_bias", "add_swa_attention_sink_bias", "final_logit_softcapping"),
    *("conv_kernel_size", "parallel_drafting", "shift_label", "attention_value_scale"),
)


class HeadConfigError(ValueError):
    pass


@dataclass(frozen=True)
class HeadConfig:
    method: str
    layers: Any  # a transformers config
    taps: Taps
    fusion: Fusion | None = None
    block: Block | None = None
    causal_layers: frozenset[int] | None = None  # of a block; None is all
    logit_scale: float = 1.0
    embedding_scale: float = 1.0


def own_mtp(target: Any) -> HeadConfig:
    return _mtp(copy.deepcopy(target), target)


def read(method: str, stored: dict[str, Any], target: Any, outputs: int) -> HeadConfig:
    """`target` is that model's text config, and `outputs` the rows of the head's logits."""
    # The `speculators` layout has the layers' fields apart, and the others may have the method's apart.
    layers = dict(stored.get("transformer_layer_config") or stored)
    fields = layers | stored | (stored.get("eagle_config") or {}) | (stored.get("dflash_config") or {})
    if lacking := [name for name in _LACKING if fields.get(name)]:
        raise HeadConfigError(f"the kernels lack its {lacking[0]}")
    if (kind := fields.get("projector_type") or method) != method:
        raise HeadConfigError(f"the kernels lack a projector_type of {kind}")
    if fields.get("is_neox_style") is False or fields.get("use_aux_hidden_state") is False:
        raise HeadConfigError("the kernels need is_neox_style and use_aux_hidden_state")
    if (size := fields.get("target_hidden_size") or layers["hidden_size"]) != target.hidden_size:
        raise HeadConfigError(f"it is for a target with a hidden size of {size}, and this one has {target.hidden_size}")
    if "sliding_attention" in (layers.get("rope_parameters") or {}):
        layers["rope_parameters"] = layers["rope_parameters"]["sliding_attention"]
    if method == "mtp":
        return _mtp(_layer_config(layers), target)
    if method == "eagle3":
        return _eagle3(fields, _layer_config(layers), target)
    if method in ("dflash", "dspark"):
        return _block_head(method, fields, layers, target, outputs)
    raise HeadConfigError(f"it is a head of the kind {method}, and only eagle3, mtp, dflash and dspark run")


def _layer_config(fields: dict[str, Any], model_type: str | None = None) -> Any:
    own = {name: value for name, value in fields.items() if name not in ("model_type", "auto_map")}
    try:
        return AutoConfig.for_model(model_type or fields.get("model_type", "llama"), **own)
    except Exception as error:  # config classes raise whatever their validators do
        raise HeadConfigError(first_line(error)[:200]) from error


def _mtp(layers: Any, target: Any) -> HeadConfig:
    """Its one layer serves every draft token."""
    layers.num_hidden_layers, layers.layer_types, size = 1, ["full_attention"], layers.hidden_size
    norms = "model.pre_fc_norm_embedding.weight", "model.pre_fc_norm_hidden.weight"
    return HeadConfig("mtp", layers, Taps((target.num_hidden_layers,)), Fusion(*norms, linear(FC, size, 2 * size)))


def _eagle3(fields: dict[str, Any], layers: Any, target: Any) -> HeadConfig:
    count = target.num_hidden_layers
    # SpecForge numbers the layers whose outputs it takes, and keeps them apart.
    apart = [each + 1 for each in (fields.get("eagle_config") or {}).get(_EAGLE_IDS) or ()]
    taps = _taps(apart or fields.get(_EAGLE_IDS) or [2, count // 2, count - 3], layers, target)
    if fields.get("norm_before_fc"):
        taps = taps._replace(norms=("model.input_norm.weight",))
    elif fields.get("fc_norm"):
        taps = taps._replace(norms=tuple(f"model.fc_norm.{index}.weight" for index in range(len(taps.layers))))
    fusion = Fusion(
        "model.layers.0.input_layernorm.weight",
        "model.layers.0.hidden_norm.weight",
        norms_residual=bool(fields.get("norm_before_residual", "speculators_model_type" in fields)),
        carries_normed=bool(fields.get("norm_output")),
    )
    return HeadConfig("eagle3", layers, taps, fusion, logit_scale=fields.get("logit_scale") or 1.0)


def _block_head(method: str, fields: dict[str, Any], stored: dict[str, Any], target: Any, outputs: int) -> HeadConfig:
    """Its layers are Qwen3's, whatever type its config names."""
    sliding = {index for index, kind in enumerate(stored.get("layer_types") or ()) if kind == "sliding_attention"}
    size = stored.get("head_dim") or stored["hidden_size"] // stored["num_attention_heads"]
    layers = _layer_config(stored | {"use_sliding_window": bool(sliding), "head_dim": size}, "qwen3")
    # DFlash's own layout numbers the layers whose outputs it takes.
    ids = fields.get("aux_hidden_state_layer_ids") or [each + 1 for each in fields["target_layer_ids"]]
    causal: frozenset[int] | None = frozenset(() if fields.get("sliding_window_non_causal") else sliding)
    if (override := fields.get("is_causal", fields.get("causal"))) is not None:
        causal = None if override else frozenset()
    first_row = int(not fields.get("sample_from_anchor", method == "dspark" and "speculators_model_type" not in fields))
    block = Block(
        int(fields.get("block_size", 16)), int(fields["mask_token_id"]), "model.hidden_norm.weight", first_row
    )
    if block.most_tokens < 1 or block.mask_token < 0:
        raise HeadConfigError(f"its block_size of {block.size} or its mask_token_id of {block.mask_token} is too small")
    if method == "dspark":
        block = _with_dspark_parts(block, fields, layers, outputs)
    scale = fields.get("output_multiplier") or fields.get("logit_scale") or 1.0
    return HeadConfig(
        method,
        layers,
        _taps(ids, layers, target),
        None,
        block,
        causal,
        scale,
        fields.get("input_embedding_scale") or 1.0,
    )


def _with_dspark_parts(block: Block, fields: dict[str, Any], layers: Any, outputs: int) -> Block:
    if (kind := fields.get("markov_head_type", "vanilla")) != "vanilla":
        raise HeadConfigError(f"the kernels lack a markov_head_type of {kind}")
    markov: tuple[Linear, Linear] | None = None
    if rank := fields.get("markov_rank", 0):
        name = "model.markov_head.markov_w"
        markov = linear(f"{name}1", layers.vocab_size, rank), linear(f"{name}2", outputs, rank)
    depth = layers.hidden_size + rank * bool(fields.get("confidence_head_with_markov"))
    confidence = linear("model.confidence_head.proj", 1, depth, is_biased=True)
    return block._replace(markov=markov, confidence=confidence if fields.get("enable_confidence_head") else None)


def _taps(ids: list[int], layers: Any, target: Any) -> Taps:
    if not all(type(each) is int and 0 <= each <= target.num_hidden_layers for each in ids):
        raise HeadConfigError(f"it reads layers {ids}, and the target has {target.num_hidden_layers}")
    return Taps(tuple(ids), projection=linear(FC, layers.hidden_size, len(ids) * target.hidden_size))
