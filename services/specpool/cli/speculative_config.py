"""vLLM's --speculative-config, as the flags that it stands for. docs/drafts.md lists what each key does."""

import json
import logging
from argparse import ArgumentTypeError, Namespace
from typing import Any, NamedTuple

from specpool.cli.values import json_object
from specpool.errors import StartupError
from specpool.limits import MAX_SPECULATION, QUANTIZATIONS

logger = logging.getLogger(__name__)

_WITH_MODEL, _LOOKUPS = ("draft_model", "eagle3", "dflash", "dspark"), ("ngram", "ngram_gpu", "suffix")
# These tune vLLM's own machinery, or say what the controller works out as it runs.
_HARMLESS = {
    *("enforce_eager", "moe_backend", "attention_backend", "kv_cache_dtype", "max_model_len", "code_revision"),
    *("draft_tensor_parallel_size", "disable_padded_drafter_batch", "disable_eagle_block_drop"),
    *("use_local_argmax_reduction", "use_heterogeneous_vocab", "prompt_lookup_max", "prompt_lookup_min"),
    *("num_speculative_tokens_per_batch_size", "disable_by_batch_size"),
    *("enable_adaptive_verification", "draft_sample_method"),
    *("suffix_decoding_max_tree_depth", "suffix_decoding_max_spec_factor", "suffix_decoding_min_token_prob"),
}
_USUAL = {"rejection_sample_method": "standard", "parallel_drafting": False}
_TYPES = {"method": str, "model": str, "revision": str, "quantization": str, "num_speculative_tokens": int}
_TYPES["suffix_decoding_max_cached_requests"] = int


class VllmSpeculation(NamedTuple):
    draft: str | None
    is_mtp: bool
    most_k: int
    quantization: str | None
    keeps_answers: bool
    ignored: list[str]


def parse(text: str) -> VllmSpeculation:
    fields = {name: value for name, value in json_object(text).items() if value is not None}
    for name, value in fields.items():
        if name in _USUAL and value != _USUAL[name]:
            raise ArgumentTypeError(f"{name} can only be {json.dumps(_USUAL[name])}")
        if name not in {*_HARMLESS, *_USUAL, *_TYPES}:
            raise ArgumentTypeError(f"it has no key {name!r:.100}")
        if name in _TYPES and type(value) is not _TYPES[name]:
            raise ArgumentTypeError(f"{name} must be {'a whole number' if _TYPES[name] is int else 'text'}")
    if (most_k := fields.get("num_speculative_tokens", MAX_SPECULATION)) < 1:
        raise ArgumentTypeError("num_speculative_tokens must be at least 1")
    form = fields.get("quantization")
    ignored = sorted(fields.keys() & {*_HARMLESS, *["quantization"] * (form not in QUANTIZATIONS)})
    keeps_answers = fields.get("suffix_decoding_max_cached_requests") != 0
    return VllmSpeculation(
        _draft(fields),
        fields.get("method", "").endswith("mtp"),
        min(most_k, MAX_SPECULATION),
        form if form in QUANTIZATIONS else None,
        keeps_answers,
        ignored,
    )


def _draft(fields: dict[str, Any]) -> str | None:
    model = fields.get("model")
    method = fields.get("method") or ("ngram" if model in ("ngram", "[ngram]") else "draft_model")
    if method in _LOOKUPS:
        return None
    if not (method in _WITH_MODEL or method.endswith("mtp")):
        known = ", ".join((*_WITH_MODEL, "mtp", *_LOOKUPS))
        raise ArgumentTypeError(f"the method {method!r:.100} is not supported; these are: {known}")
    if not model and method in _WITH_MODEL:
        raise ArgumentTypeError(f"the method {method} needs a model")
    return "@".join(filter(None, (model, fields.get("revision")))) if model else "mtp"


def apply(args: Namespace, target: str) -> None:
    if not (given := args.speculative_config):
        return
    if args.draft and given.draft:
        raise StartupError("--draft and --speculative-config both name a draft; keep one, or repeat --draft")
    draft = "mtp" if given.is_mtp and given.draft.partition("@")[0] == target.partition("@")[0] else given.draft
    args.draft = args.draft or [draft] * bool(draft)
    args.max_speculation = min(args.max_speculation, given.most_k)
    args.draft_quantization = given.quantization or args.draft_quantization
    args.lookup_history *= given.keeps_answers
    if given.ignored:
        logger.info("--speculative-config: nothing here needs %s", ", ".join(given.ignored))
