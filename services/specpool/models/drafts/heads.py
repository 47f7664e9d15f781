"""A head as a checkpoint: its own few layers, and whatever it borrows of its target's embedding and output head."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import safe_open

from specpool.errors import StartupError
from specpool.models import families
from specpool.models.checkpoint import Checkpoint, read_json
from specpool.models.description import Attention, Description, Layer, Linear, Vocabulary
from specpool.models.digests import digest_of
from specpool.models.drafts import head_configs, pickled
from specpool.models.drafts.head_configs import RENAMES, HeadConfig
from specpool.models.drafts.vocabulary import Trim, trimmed
from specpool.models.head_formats import head_method
from specpool.models.hub import WEIGHT_INDEX, WEIGHTS
from specpool.models.identity import file_digest
from specpool.models.sources import remote
from specpool.models.tensors import Stored, stored_tensors

_EMBEDDING, _OUTPUTS = "model.embed_tokens.", "lm_head."
_OWN_MTP = r"(model\.)?mtp\."
_PICKLE, _MASK_FILE = "pytorch_model.bin", "mask_embedding.pt"


@dataclass(frozen=True, kw_only=True)
class Head(Checkpoint):
    """`config` is that of its layers."""

    target: Checkpoint
    spec: HeadConfig
    stored: dict[str, Stored]
    vocabulary: Vocabulary

    @property
    def method(self) -> str:
        return self.spec.method

    @property
    def tokenizer_source(self) -> Checkpoint:
        return self.target

    @property
    def vocab_size(self) -> int:
        return len(self.vocabulary.inputs)

    @property
    def max_length(self) -> int:
        """Its config has the length that it was trained on. Beyond that it only drafts worse, which is measured."""
        return self.stretched_to or self.target.max_length

    def for_length(self, length: int | None) -> "Head":
        return replace(self, stretched_to=max(length or 0, self.max_length))

    @property
    def features_id(self) -> str:
        taps = self.spec.taps
        path = self.stored[f"{head_configs.FC}.weight"].path if taps.projection else None
        return digest_of(read_json(self.target.folder / "config.json"), taps.layers, path and file_digest(path))[:32]

    def obstacle(self) -> str | None:
        whole = copy.deepcopy(self.config)  # unlike its family's models, a head may rotate only a part of each head
        whole.rope_parameters.pop("partial_rotary_factor", None)
        return families.obstacle(whole)

    def describe(self) -> Description:
        spec, plain = self.spec, families.describe(self.config)
        block = spec.block
        if block and block.markov:  # each has a row for a token of its own kind
            table, bias = block.markov
            rows = [min(token, table.outputs - 1) for token in range(self.vocab_size)]
            block = block._replace(markov=(_with_rows(table, rows), _with_rows(bias, self.vocabulary.outputs)))
        return replace(
            plain,
            vocab_size=self.vocab_size,
            layers=tuple(self._layer(index, layer) for index, layer in enumerate(plain.layers)),
            delta_heads=None,
            logit_scale=spec.logit_scale,
            embedding_scale=spec.embedding_scale,
            vocabulary=self.vocabulary,
            taps=spec.taps,
            fusion=spec.fusion,
            block=block,
        )

    def tensors(self, renames: Sequence[tuple[str, str]] = ()) -> dict[str, Stored]:
        return self.stored

    def weight_files(self) -> list[Path]:
        return sorted({each.path for each in self.stored.values()})

    def _layer(self, index: int, layer: Layer) -> Layer:
        attention, spec = layer.mixer, self.spec
        assert isinstance(attention, Attention)
        if index == 0 and spec.fusion and not spec.fusion.projection:
            query, key, value = (
                replace(each, depth=2 * each.depth) for each in (attention.query, attention.key, attention.value)
            )
            attention = replace(attention, query=query, key=key, value=value)
        is_causal = spec.causal_layers is None or index in spec.causal_layers
        return replace(layer, mixer=replace(attention, is_causal=is_causal))


def open_head(source: str, name: str, folder: Path, target: Checkpoint, trim: Trim) -> Head:
    config = read_json(folder / "config.json")
    files = (pickled.as_safetensors(path) if path.name == _PICKLE else path for path in fetch_head(source, folder))
    own = stored_tensors(list(files), RENAMES)
    if (folder / _MASK_FILE).exists():
        raise StartupError(f"{name} cannot draft for {target.name}: the kernels lack its {_MASK_FILE}")
    outputs = own[f"{_OUTPUTS}weight"].shape[0] if f"{_OUTPUTS}weight" in own else target.vocab_size
    try:
        spec = head_configs.read(head_method(config), config, target.text_config, outputs)
    except (ValueError, KeyError, TypeError) as error:
        cause = f"its config.json lacks {error}" if isinstance(error, KeyError) else error
        raise StartupError(f"{name} cannot draft for {target.name}: {cause}") from error
    return _assemble(name, folder, target, spec, own, trim)


def open_own_head(target: Checkpoint, name: str | None, trim: Trim) -> Head:
    """The multi-token-prediction layer in the target's own files."""
    own = stored_tensors(_shards_with(target, _OWN_MTP), RENAMES, only=_OWN_MTP)
    if not own:
        raise StartupError(f"{target.name} has no MTP layer: none of its weights' names begins with mtp")
    spec = head_configs.own_mtp(target.text_config)
    if published := getattr(target.config, "quantization_config", None):
        spec.layers.quantization_config = published
    return _assemble(name or f"{target.name}'s MTP layer", target.folder, target, spec, own, trim)


def _assemble(
    name: str, folder: Path, target: Checkpoint, spec: HeadConfig, own: dict[str, Stored], trim: Trim
) -> Head:
    if reason := target.obstacle():
        raise StartupError(f"a head needs its target on the tuned kernels, which cannot run {target.name}: {reason}")
    if all(isinstance(each.mixer, Attention) and each.mixer.window for each in target.describe().layers):
        raise StartupError(
            f"features are kept with full attention's KV, and all of {target.name}'s layers have a window"
        )
    stored, layers = _with_borrowed(own, target), spec.layers
    layers.tie_word_embeddings, layers.dtype = False, layers.dtype or target.resolve_dtype("auto")
    rows, size = stored[f"{_EMBEDDING}weight"].shape
    if size != layers.hidden_size:
        raise StartupError(f"{name} has no embedding, and that of {target.name} has another size than its layers")
    if rows < target.vocab_size or (spec.block and spec.block.mask_token >= rows):
        raise StartupError(f"{name} has embeddings for {rows} tokens, too few for its mask or for {target.name}")
    tokens = _proposed_tokens(name, stored, rows)
    vocabulary = trimmed(Vocabulary(rows, range(rows), len(tokens), range(len(tokens)), tokens), trim, target)
    head = Head(
        name, folder, layers, source=str(folder), target=target, spec=spec, stored=stored, vocabulary=vocabulary
    )
    if reason := head.obstacle():
        raise head.refuse(f"a head needs the tuned kernels, and {reason}")
    if f"{head_configs.FC}.weight" not in stored:
        raise head.refuse("its weights have no fc")
    return head


def _proposed_tokens(name: str, stored: dict[str, Stored], size: int) -> Sequence[int]:
    """`d2t` has what to add to each row's number."""
    count = stored[f"{_OUTPUTS}weight"].shape[0]
    if count == size:
        return range(count)
    if (offsets := stored.get("d2t")) and offsets.shape == (count,) and offsets.dtype in ("I32", "I64"):
        with safe_open(offsets.path, framework="numpy") as file:
            tokens = [row + offset for row, offset in enumerate(file.get_tensor(offsets.name).tolist())]
        if 0 <= min(tokens) <= max(tokens) < size:
            return tokens
    raise StartupError(f"{name} has logits for {count} of {size} tokens, and no d2t that says which")


def _with_borrowed(own: dict[str, Stored], target: Checkpoint) -> dict[str, Stored]:
    if not (lacking := [module for module in (_EMBEDDING, _OUTPUTS) if f"{module}weight" not in own]):
        return own
    theirs = stored_tensors(_shards_with(target, r".*(embed_tokens|lm_head)\."))
    for module in lacking:
        # A tied model stores either one for both.
        source = module if f"{module}weight" in theirs else _EMBEDDING if module == _OUTPUTS else _OUTPUTS
        if f"{source}weight" not in theirs:
            raise StartupError(f"{target.name} has no {module}weight to lend to a head")
        own = own | {
            module + name.removeprefix(source): each for name, each in theirs.items() if name.startswith(source)
        }
    return own


def _shards_with(target: Checkpoint, pattern: str) -> list[Path]:
    """Fetches only the target's files that have such tensors, since the whole target may be very large."""
    names = [path.name for path in target.weight_files()]
    if names != [WEIGHTS]:
        shards = read_json(target.folder / WEIGHT_INDEX)["weight_map"]
        names = sorted({shard for name, shard in shards.items() if re.match(pattern, name)})
    if model := remote(target.source):
        model.fetch(target.folder, names)
    return [target.folder / name for name in names]


def fetch_head(source: str, folder: Path) -> list[Path]:
    """Returns the files of its own weights."""
    if model := remote(source):
        model.fetch(folder, [_MASK_FILE], optional=True)
    for files in (Checkpoint(source, folder, None).weight_files(), [folder / _PICKLE]):
        if model:
            model.fetch(folder, [path.name for path in files if not path.exists()], optional=True)
        if all(map(Path.exists, files)):
            if model:
                model.note(folder)
            return files
    raise StartupError(f"{source} has neither {WEIGHTS} nor {_PICKLE}")


def _with_rows(matrix: Linear, rows: Sequence[int]) -> Linear:
    return replace(matrix, parts=(matrix.parts[0]._replace(rows=rows),))
