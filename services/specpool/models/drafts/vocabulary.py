"""Drafts that propose only some tokens: the frequent ones, or those that two tokenizers share."""

import json
import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from specpool.errors import StartupError
from specpool.models.checkpoint import Checkpoint
from specpool.models.description import Description, Vocabulary
from specpool.models.drafts import pickled
from specpool.models.tokenizer import Tokenizer
from specpool.spec_decode.proposer import SELF

logger = logging.getLogger(__name__)

Trim = int | Path | None  # so many of the first ids, or a file that lists ids


@dataclass(frozen=True, kw_only=True)
class AdaptedModel(Checkpoint):
    """A model that is not run just as it is stored."""

    vocabulary: Vocabulary | None = None
    target: Checkpoint | None = None  # if it has another tokenizer
    is_copy: bool = False  # of the target

    @property
    def method(self) -> str:
        return SELF if self.is_copy else super().method

    @property
    def tokenizer_source(self) -> Checkpoint:
        return self.target or self

    @property
    def vocab_size(self) -> int:
        return len(self.vocabulary.inputs) if self.vocabulary else super().vocab_size

    def describe(self) -> Description:
        return replace(super().describe(), vocab_size=self.vocab_size, vocabulary=self.vocabulary)

    def weight_bytes(self, dtype: str, quantization: str, *, is_tuned: bool = True) -> int:
        own = self.vocabulary
        rows = len(own.outputs) + max(len(own.inputs) - own.stored_inputs, 0) if own else 0
        added_bytes = 2 * rows * int(self.text_config.hidden_size)
        return super().weight_bytes(dtype, quantization, is_tuned=is_tuned) + added_bytes


def adapted(model: Checkpoint, target: Checkpoint | None, trim: Trim, *, copy_name: str = "") -> Checkpoint:
    size = model.vocab_size
    vocabulary = Vocabulary(size, range(size), size, range(size), range(size))
    if target and (ours := Tokenizer(model)).id != (theirs := Tokenizer(target)).id:
        vocabulary = _shared(ours, size, theirs, target.vocab_size)
        message = "%s has another tokenizer than %s, so it proposes only the %d tokens that they share"
        logger.info(message, model.name, target.name, len(vocabulary.tokens))
    else:
        target = None
    if not (target or trim or copy_name):
        return model
    fields = model.folder, model.config, model.stretched_to, model.source
    own = trimmed(vocabulary, trim, target or model) if target or trim else None
    return AdaptedModel(copy_name or model.name, *fields, vocabulary=own, target=target, is_copy=bool(copy_name))


def trimmed(vocabulary: Vocabulary, trim: Trim, tokenizer_source: Checkpoint) -> Vocabulary:
    """Tokenizers number their tokens roughly from the most frequent. Added ones come last, and always stay."""
    if trim is None:
        return vocabulary
    listed = range(trim) if isinstance(trim, int) else _read_ids(trim, tokenizer_source)
    added = Tokenizer(tokenizer_source).added
    kept = [
        pair
        for pair in zip(vocabulary.outputs, vocabulary.tokens, strict=True)
        if pair[1] in listed or pair[1] in added
    ]
    if not any(token in listed for _, token in kept):
        raise StartupError(f"the draft has none of the tokens in {trim}")
    outputs, tokens = zip(*kept, strict=True)
    return vocabulary._replace(outputs=outputs, tokens=tokens)


def _shared(ours: Tokenizer, stored: int, theirs: Tokenizer, size: int) -> Vocabulary:
    """Both texts keep the same positions. A token that the draft lacks goes in as the longest end of it that it has."""
    rows = {ours.token_bytes(row): row for row in range(min(stored, ours.size))}
    rows.pop(b"", None)
    inputs, outputs, tokens, end = [], [], [], min(ours.eos_ids, default=ours.letter)
    for token in range(size):
        text = theirs.token_bytes(token)
        if text in rows or (token in theirs.eos_ids and ours.eos_ids):
            inputs.append(rows.get(text, end))
            outputs.append(inputs[-1])
            tokens.append(token)
        else:
            ends = (rows[text[cut:]] for cut in range(1, len(text)) if text[cut:] in rows)
            inputs.append(next(ends, ours.letter))
    if not tokens:
        raise StartupError(f"{ours.name} and {theirs.name} have no token in common")
    return Vocabulary(stored, inputs, stored, outputs, tokens)


def _read_ids(path: Path, tokenizer_source: Checkpoint) -> Collection[int]:
    try:
        ids = pickled.token_ids(path) if path.suffix == ".pt" else json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path} as a list of token ids: {error}") from error
    if not isinstance(ids, list) or not all(
        type(each) is int and 0 <= each < tokenizer_source.vocab_size for each in ids
    ):
        raise StartupError(
            f"{path} must hold a list of token ids below {tokenizer_source.vocab_size}, as {tokenizer_source.name} has"
        )
    return frozenset(ids)
