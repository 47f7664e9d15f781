"""LoRA adapters in PEFT's format, checked against their base. That needs neither torch nor the base's weights."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from specpool.errors import StartupError
from specpool.models import families
from specpool.models.checkpoint import Checkpoint
from specpool.models.description import Description
from specpool.models.emulated import is_emulated
from specpool.models.lora_module import LoraModule
from specpool.models.sources import remote
from specpool.models.tensors import DTYPE_BYTES, FLOATS, Stored, stored_tensors

if TYPE_CHECKING:
    from specpool.models.lora_config import LoraConfig

logger = logging.getLogger(__name__)

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_TEXT_PREFIX = re.compile(r"^((model|language_model)\.)*(?=layers\.)")  # which depends on the class that was trained
_NOT_TEXT = re.compile(r"(model\.)?(vision_tower|vision_model|visual|multi_modal_projector|mtp)\.")
_REPACKAGING = re.compile(r"^meta-|-(hf|unsloth|bnb|[48]bit|awq|gptq|int[48]|fp8|bf16|fp16)\b")


class Factors(NamedTuple):
    """A module's output gains `scale` times B A x."""

    a: Stored  # [rank, depth]
    b: Stored  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class Adapter:
    name: str
    path: Path  # of its weights
    modules: Mapping[str, Factors]  # by the names that the base's description has

    def digest(self) -> str:
        """Covers all that decides its effect, and not its name or where it is stored."""
        with self.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(json.dumps({name: each.scale for name, each in self.modules.items()}, sort_keys=True).encode())
        return digest.hexdigest()[:32]


def open_adapters(modules: Sequence[LoraModule], source: str, base: Checkpoint) -> list[Adapter]:
    """Fetches those that are not folders. `source` is where the base is from."""
    if not modules:
        return []
    if is_emulated(source):
        raise StartupError("--lora-modules needs a real model, and an emulated one has no weights to adapt")
    if reason := families.obstacle(base.config):
        raise StartupError(f"--lora-modules needs the tuned kernels, which cannot run {base.name}: {reason}")
    names = [module.name for module in modules]
    for name in names:
        if name == base.name or names.count(name) > 1:
            taken = "the served model's" if name == base.name else "given twice"
            raise StartupError(f"--lora-modules: the name {name!r} is {taken}")
    description, adapters = families.describe(base.config), []
    for module in modules:
        try:
            adapters.append(_open(module, base, description))
        except StartupError as error:
            raise StartupError(f"cannot use the adapter {module.name!r} on {base.name}: {error}") from error
    return adapters


def adapter_bytes(adapters: Sequence[Adapter], dtype: str, *, on_gpu: bool) -> int:
    """Their rough size once loaded. A GPU gives each the room of the largest, in every module that any changes."""
    sizes: dict[str, list[int]] = {}
    for adapter in adapters:
        for name, (a, b, _) in adapter.modules.items():
            sizes.setdefault(name, []).append(a.shape[0] * (a.shape[1] + b.shape[0]))
    return DTYPE_BYTES[dtype] * sum(max(own) * len(adapters) if on_gpu else sum(own) for own in sizes.values())


def _open(module: LoraModule, base: Checkpoint, description: Description) -> Adapter:
    from specpool.models.lora_config import LoraConfig  # a worker without adapters need not import pydantic

    folder = _folder(module.path)
    if not (folder / ADAPTER_CONFIG).exists():
        raise StartupError(f"{module.path} has no {ADAPTER_CONFIG}, so it is not a PEFT adapter")
    config = LoraConfig.read(folder / ADAPTER_CONFIG)
    if module.base_model_name != base.name:
        _check_base_name(module.name, module.base_model_name or config.base_model_name_or_path or "", base)
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise StartupError(
            f"{module.path} has no {ADAPTER_WEIGHTS}. An adapter_model.bin is not read: save it again with PEFT"
        )
    return Adapter(module.name, folder / ADAPTER_WEIGHTS, _modules(folder / ADAPTER_WEIGHTS, config, description))


def _folder(source: str) -> Path:
    files = remote(source, "adapter")
    return files.adapter(ADAPTER_CONFIG, ADAPTER_WEIGHTS) if files else Path(source).expanduser().absolute()


def _check_base_name(adapter: str, trained_on: str, base: Checkpoint) -> None:
    """Only one owner's two names surely mean two models. A folder, or another owner's copy, may have any name."""
    served = re.search(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+$", base.folder.as_posix().lower())
    trained = re.fullmatch(r"(\w[\w.-]*)/([\w.-]+)", trained_on.lower())
    if not (served and trained) or _REPACKAGING.sub("", served[2]) == _REPACKAGING.sub("", trained[2]):
        return
    if served[1] == trained[1]:
        form = LoraModule(adapter, "PATH", base.name)
        raise StartupError(f"it was trained on {trained_on}. To use it all the same, give it as '{form}'")
    logger.warning("the adapter %r was trained on %s, which may not be %s", adapter, trained_on, base.name)


def _modules(path: Path, config: "LoraConfig", description: Description) -> dict[str, Factors]:
    shapes = {part.module: (part.stored_outputs, each.depth) for each in description.adaptable() for part in each.parts}
    modules = {}
    for stored_name, pair in _pairs(path).items():
        if (name := _TEXT_PREFIX.sub("model.", stored_name)) not in shapes:
            raise StartupError(_why_not(name, len(description.layers)))
        if len(pair) < 2:
            raise StartupError(f"it has only one of lora_A and lora_B for {name}")
        a, b, rank, (outputs, depth) = pair["A"], pair["B"], config.rank(stored_name), shapes[name]
        if (a.shape[1:], b.shape[:1]) != ((depth,), (outputs,)):
            sizes = f"{list(b.shape)} times {list(a.shape)}, and the base's is {[outputs, depth]}"
            raise StartupError(f"it is for another base: its {name} is {sizes}")
        if (a.shape[:1], b.shape[1:]) != ((rank,), (rank,)):
            raise StartupError(f"its config gives {name} rank {rank}, but the weights have rank {a.shape[0]}")
        if a.dtype not in FLOATS or b.dtype not in FLOATS:
            raise StartupError(f"its {name} is stored as {a.dtype} and {b.dtype}, and must not be quantized")
        modules[name] = Factors(a, b, config.scale(stored_name))
    if not modules:
        raise StartupError("it changes nothing in the text model")
    if missing := [name for name in shapes if name not in modules and config.surely_targets(name)]:
        raise StartupError(f"it lacks {missing[0]}, which its config targets, so it is for a base with other layers")
    return modules


def _pairs(path: Path) -> dict[str, dict[str, Stored]]:
    """A and B, by the module's name in the model that was trained. A vision tower's never run, and are left out."""
    pairs: dict[str, dict[str, Stored]] = {}
    for stored in stored_tensors([path]).values():
        if _NOT_TEXT.match(name := stored.name.removeprefix(PEFT_PREFIX)):
            continue
        if not (factor := _FACTOR.fullmatch(name)):
            raise StartupError(_unadaptable(name) or f"it holds {name}, which is no lora_A or lora_B weight")
        pairs.setdefault(factor[1], {})[factor[2]] = stored
    return pairs


def _why_not(module: str, layers: int) -> str:
    if (layer := re.match(r"model\.layers\.(\d+)\.", module)) and int(layer[1]) >= layers:
        return f"it is for another base: it has {module}, and the base has {layers} layers"
    return _unadaptable(module) or f"it is for another base: this one has no linear layer {module}"


def _unadaptable(name: str) -> str | None:
    if re.search(r"embed_tokens|lm_head|expert|router|moe\.|mlp\.gate(\.|$)", name):
        return f"it changes {name}, and the embeddings, lm_head, experts and routers cannot be adapted"
    return None
