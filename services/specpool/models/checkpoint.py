"""A model's files and what its config says."""

import copy
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from specpool.errors import StartupError
from specpool.host.causes import first_line
from specpool.models import context, families
from specpool.models.description import FEATURE_BYTES, Description
from specpool.models.emulated import Emulation, is_emulated, stand_in_folder
from specpool.models.head_formats import is_head
from specpool.models.hub import WEIGHT_INDEX, WEIGHTS, HubModel
from specpool.models.quantization import Scheme, SchemeError, published_scheme
from specpool.models.sources import remote
from specpool.models.tensors import DTYPE_BYTES, Stored, loaded_bytes, stored_tensors
from specpool.models.windows import head_size, layer_configs, layer_windows, window_tokens
from specpool.spec_decode.proposer import MODEL


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    config: Any  # a transformers config
    stretched_to: int = 0  # see context.py
    source: str = ""  # as it was asked for
    head: "Checkpoint | None" = None  # whose features this target keeps with its KV

    @property
    def method(self) -> str:
        """The name that it has among a target's proposers, if it drafts."""
        return MODEL

    @property
    def tokenizer_source(self) -> "Checkpoint":
        """The checkpoint whose tokenizer its ids are from."""
        return self

    @property
    def features_id(self) -> str:
        """Names the features that it keeps, or as a head reads."""
        return self.head.features_id if self.head else ""

    def obstacle(self) -> str | None:
        """Why it has no description, if it has none."""
        return families.obstacle(self.config)

    def describe(self) -> Description:
        return families.describe(self.config)

    def tensors(self, renames: Sequence[tuple[str, str]] = ()) -> dict[str, Stored]:
        return stored_tensors(self.weight_files(), renames)

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def vocab_size(self) -> int:
        return int(self.text_config.vocab_size)

    @property
    def max_length(self) -> int:
        """Positions that the model can take with one set of rope frequencies, which cached KV depends on."""
        return self.stretched_to or context.usual_length(self.text_config)

    @property
    def longest_length(self) -> int:
        """The longest context that `for_length` can give it."""
        return context.longest_length(self.text_config)

    @property
    def generation_file(self) -> Path:
        """Where transformers finds the settings for generating."""
        path = self.folder / "generation_config.json"
        return path if path.exists() else self.folder / "config.json"

    @property
    def generation_config(self) -> dict[str, Any]:
        """The settings for generating, without those that are null."""
        path = self.generation_file
        outer, inner = read_json(path), dict[str, Any]()
        if path.name == "config.json":  # a composite's own fields come before its text model's
            inner = next(filter(None, map(outer.get, ("decoder", "generator", "text_config"))), {})
        return {name: value for fields in (inner, outer) for name, value in fields.items() if value is not None}

    @property
    def eos_ids(self) -> frozenset[int]:
        """The end tokens that the configs name. Tokenizer.eos_ids is the whole set."""
        configured = [getattr(config, "eos_token_id", None) for config in (self.config, self.text_config)]
        found: Any = next(
            (ids for ids in (self.generation_config.get("eos_token_id"), *configured) if ids is not None), []
        )
        ids = found if isinstance(found, list | tuple) else [found]
        if not all(type(token) is int for token in ids):
            raise StartupError(f"the eos_token_id of {self.name} must be token ids, not {found!r:.80}")
        return frozenset(token for token in ids if 0 <= token < self.vocab_size)

    def check_length(self, length: int | None) -> None:
        """Refuses a context in which a target's text would not be transformers'. None stands for the model's own."""
        if length is not None and length > (most := self.longest_length):
            raise StartupError(f"--max-model-len is {length}, but {self.name} takes at most {most} tokens")
        for window in filter(None, layer_windows(self.text_config)):
            if window.is_stray and window.tokens < (length or self.max_length):
                raise self.refuse(
                    f"its config has {window}, which transformers applies to its answers and not to its prompts; "
                    f"remove that field from config.json, or pass --max-model-len {window.tokens}"
                )

    def for_length(self, length: int | None) -> "Checkpoint":
        """This checkpoint, with the rope frequencies that a context of that length needs."""
        if not length or length <= self.max_length:
            return self
        stretched = replace(self, config=copy.deepcopy(self.config), stretched_to=min(length, self.longest_length))
        context.stretch(stretched.text_config, stretched.stretched_to)
        return stretched

    def layer_window(self, layer: int) -> int:
        """How many positions a layer attends to, or 0 for all of them."""
        return self._window_tokens[layer] if layer < len(self._window_tokens) else 0

    @cached_property
    def _window_tokens(self) -> list[int]:
        return window_tokens(self.text_config)

    def resolve_dtype(self, dtype: str, *, on_gpu: bool = False) -> str:
        """On a GPU, "auto" halves float32."""
        if dtype != "auto":
            return dtype
        # gpt-oss's config names none, and the weights that its MXFP4 leaves are bfloat16.
        stored = str(self.config.dtype or self.text_config.dtype or (self.scheme and "bfloat16")).removeprefix("torch.")
        return stored if stored in ("bfloat16", "float16") else "bfloat16" if on_gpu else "float32"

    @cached_property
    def scheme(self) -> Scheme | None:
        """How its weights were quantized before they were published."""
        try:
            return published_scheme(self.config)
        except SchemeError as error:
            advice = "use the original with --quantization, or a format in docs/quantization.md"
            raise self.refuse(f"its weights are quantized with {error}; {advice}") from error

    def quantization_name(self, on_load: str) -> str:
        """Joins the published quantization's name with that of the one on load. KV depends on both."""
        names = (self.scheme.name if self.scheme else "none", on_load)
        return "+".join(name for name in names if name != "none") or "none"

    def weight_files(self) -> list[Path]:
        return [self.folder / name for name in _weight_names(self.folder)]

    def weight_bytes(self, dtype: str, quantization: str, *, is_tuned: bool = True) -> int:
        tensors, packs_experts = self.tensors(), is_tuned and not self.obstacle()
        return loaded_bytes(tensors, self.resolve_dtype(dtype), quantization, packs_experts=packs_experts)

    @property
    def head_size(self) -> int:
        """The size of an attention head, or the smallest where the layers differ."""
        return min(map(head_size, layer_configs(self.text_config)))

    def kv_token_bytes(self, dtype: str, ranks: int = 1) -> int:
        """What one token's keys, values and any feature take on each rank."""
        values, kinds = 0, getattr(self.text_config, "layer_types", None) or ()
        for layer in layer_configs(self.text_config)[kinds.count("linear_attention") :]:
            heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
            values += 2 * max(heads // ranks, 1) * head_size(layer)
        return values * DTYPE_BYTES[self.resolve_dtype(dtype)] + self.feature_size * FEATURE_BYTES

    @property
    def feature_size(self) -> int:
        return int(self.head.text_config.hidden_size) if self.head else 0

    def refuse(self, reason: str) -> StartupError:
        architecture = (self.config.architectures or [self.config.model_type])[0]
        return StartupError(f"{self.name} ({architecture}) is not supported: {reason}")


def open_checkpoint(source: str, name: str | None = None) -> Checkpoint:
    """Opens a folder, a remote model with all but its weights, or the stand-in for an emulated device's model."""
    if is_emulated(source):
        folder, name = stand_in_folder(), name or Emulation(source).name
    else:
        folder, own_name = locate(source)
        name = name or own_name
    if is_head(folder):
        raise StartupError(f"{source} is a head, not a model: it runs only as the --draft of the target that it is for")
    return open_folder(source, name, folder)


def locate(source: str) -> tuple[Path, str]:
    """A folder with a config, and a name for what is in it."""
    model = remote(source)
    folder, name = (model.snapshot(), model.name) if model else (Path(source).expanduser().absolute(), source)
    if not (folder / "config.json").exists():
        raise StartupError(f"{source} has no config.json, so it is not a transformers model")
    return folder, name


def open_folder(source: str, name: str, folder: Path) -> Checkpoint:
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # config classes raise whatever their validators do
        raise StartupError(f"{source} is not supported: {first_line(error)}") from error
    checkpoint = Checkpoint(name, folder, config, source=source)
    _check_architecture(checkpoint)
    _check_attention(checkpoint)
    _ = checkpoint.scheme  # which refuses one that no reader takes
    return checkpoint


def fetch_weights(source: str, checkpoint: Checkpoint) -> None:
    if model := remote(source):
        files = checkpoint.weight_files()
        if files[0].name != WEIGHTS and not all(map(Path.exists, files)):  # the index may be a stale one
            model.fetch(checkpoint.folder, [WEIGHTS], optional=True)
        model.fetch(checkpoint.folder, _weight_names(checkpoint.folder))
    for path in checkpoint.weight_files():
        if not path.exists():
            raise checkpoint.refuse(f"{path.name} is missing, and only safetensors weights are read")
    if model:
        model.note(checkpoint.folder)


def hub_digests(source: str, checkpoint: Checkpoint) -> list[str]:
    """The hub's digests of a model's weight files. It is empty if the files are here, or are not from the hub."""
    model = None if is_emulated(source) else on_the_hub(source)
    if not model or all(map(Path.exists, checkpoint.weight_files())):
        return []
    return model.digests(checkpoint.folder, _weight_names(checkpoint.folder))


def _check_architecture(checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    names = config.architectures or [causal]
    generates = causal in names or any(str(name).endswith(("CausalLM", "ConditionalGeneration")) for name in names)
    if (causal is None and families.obstacle(config)) or not generates or getattr(config, "is_encoder_decoder", False):
        raise checkpoint.refuse("it is not a decoder-only language model")
    if any(checkpoint.folder.glob("adapter_model.*")):
        raise checkpoint.refuse("its folder holds a PEFT adapter, which would be left out; merge it into the weights")
    if getattr(config, "transformers_weights", None):
        raise checkpoint.refuse(f"its config has transformers_weights, and only {WEIGHTS} or its shards are read")


def _check_attention(checkpoint: Checkpoint) -> None:
    config = checkpoint.text_config
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if any(getattr(each, "is_causal", None) in (False, 0) for each in (checkpoint.config, config)):
        raise checkpoint.refuse("its config has is_causal=false, so a token's KV depends on the tokens after it")
    if getattr(config, "use_bidirectional_attention", None) is True:
        raise checkpoint.refuse("it has use_bidirectional_attention, so a token's KV depends on the tokens after it")
    for window in filter(None, layer_windows(config)):
        if type(window.tokens) is not int or window.tokens < 1:
            raise checkpoint.refuse(f"it has layers with a window, and {window} is no number of tokens")
    if kinds and (kinds != {"linear_attention"} or not families.is_recurrent(checkpoint.config)):
        raise checkpoint.refuse(f"it has layers of kind {', '.join(sorted(kinds))}")
    # Llama 4 counts these positions from the length of transformers' own cache, whatever positions it is given.
    if getattr(config, "attn_temperature_tuning", False) and not all(getattr(config, "no_rope_layers", None) or [1]):
        raise checkpoint.refuse(
            f"attn_temperature_tuning, with floor_scale={config.floor_scale}, does not run with paged attention"
        )


def on_the_hub(source: str) -> HubModel | None:
    return model if isinstance(model := remote(source), HubModel) else None


def _weight_names(folder: Path) -> list[str]:
    """As in transformers, a single file comes before an index."""
    if (folder / WEIGHT_INDEX).exists() and not (folder / WEIGHTS).exists():
        return sorted(set(read_json(folder / WEIGHT_INDEX).get("weight_map", {}).values())) or [WEIGHTS]
    return [WEIGHTS]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content
