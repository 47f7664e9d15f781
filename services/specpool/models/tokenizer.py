"""Text to token ids and back."""

import functools
import hashlib
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, decoders
from transformers import AutoTokenizer

from specpool.errors import InvalidRequestError, StartupError
from specpool.host.causes import first_line
from specpool.models.checkpoint import Checkpoint

# Byte-level BPE spells printable bytes as themselves, and the others as the characters from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_SENTENCE_END = re.compile(r"\n|[.!?\u3002\uff01\uff1f][\"')*]*$")
# Early releases of these came with a wrong pattern for splitting text, which transformers mends only if asked to.
_MISTRAL_TYPES = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")


class Tokenizer:
    """Any thread may use it, and encoding does not hold the interpreter's lock."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = checkpoint.name
        mends = {"fix_mistral_regex": True} if checkpoint.config.model_type in _MISTRAL_TYPES else {}
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False, **mends)
            self.backend = self._tokenizer.backend_tokenizer
        except Exception as error:  # the Rust library raises bare Exception
            raise StartupError(f"cannot load the tokenizer of {self.name}: {first_line(error)}") from error
        # Added tokens are left out: relatives such as Qwen2.5 and Qwen3 differ in a few, and still draft well.
        vocabulary = self.backend.get_vocab(with_added_tokens=False)
        if vocabulary.keys() <= self._tokenizer.get_added_vocab().keys():
            raise StartupError(f"{self.name} has no tokenizer files")
        self.id = hashlib.sha256(json.dumps(vocabulary, sort_keys=True).encode()).hexdigest()[:16]
        self.longest_token = max(map(len, self.backend.get_vocab()))
        self.added: dict[int, AddedToken] = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(index for index, token in self.added.items() if token.special)
        # Configs often leave out the token that ends a turn. transformers may also make one up that the model lacks.
        end = self._tokenizer.eos_token_id
        self.eos_ids = checkpoint.eos_ids | ({end} if end is not None and end < checkpoint.vocab_size else set())
        self._templates = _read_templates(self._tokenizer.chat_template, checkpoint.folder)
        self._byte_level = "ByteLevel" in str(self.backend.decoder)
        self._ignores_context = isinstance(self.backend.decoder, decoders.ByteLevel)
        # Every token of every answer needs these. Ids are checked against the vocabulary, which so bounds the caches.
        self.token_bytes = functools.cache(self._token_bytes)
        self.token_text = functools.cache(self._token_text)
        self.size: int = max(self.backend.get_vocab().values()) + 1
        self.backend.no_truncation()
        self.backend.no_padding()
        self.letter = next(filter(self._is_letter, range(self.size)), 0)  # any token that decodes to plain text
        # These would steer transformers, and one of them would have it run the caller's own template.
        self._reserved = {*inspect.signature(self._tokenizer.apply_chat_template).parameters}
        self._reserved = self._reserved - {"documents"} | {"messages", "conversations", "self"}

    def definition(self) -> str:
        """The text that a tokenizer.json would have."""
        return str(self.backend.to_str())

    def chat_template(self, *, for_tools: bool) -> str | None:
        return (for_tools and self._templates.get("tool_use")) or self._templates.get("default")

    def added_token(self, text: str) -> int | None:
        return next((index for index, token in self.added.items() if token.content == text), None)

    def is_text(self, token_id: int) -> bool:
        """False for an added token, and for an id that only pads the embeddings."""
        return token_id < self.size and token_id not in self.added

    def sentence_ends(self) -> frozenset[int]:
        texts = self.backend.decode_batch([[token] for token in range(self.size)])
        return frozenset(token for token, text in enumerate(texts) if _SENTENCE_END.search(text))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return list(self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def render(self, template: str, messages: list[Any], variables: Mapping[str, Any], **options: Any) -> str:
        if clashes := sorted(name for name in variables if name in self._reserved or name.endswith("_token")):
            raise InvalidRequestError(f"chat_template_kwargs cannot set {clashes[0]}", "chat_template_kwargs")
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, chat_template=template, tokenize=False, **options, **variables
                )
            )
        except Exception as error:  # a template can fail in any way that Python can
            cause = f"the chat template of {self.name} refuses these messages: {error!s:.300}"
            raise InvalidRequestError(cause, "messages") from None

    def decode(self, token_ids: Sequence[int], *, special_tokens: bool = False) -> str:
        """Ids that only pad the embeddings give no text."""
        return str(self.backend.decode(token_ids, skip_special_tokens=not special_tokens))

    def _token_text(self, token_id: int) -> str | None:
        """What the token adds to any text that ends with a whole character, or None if that depends on its neighbours.
        A special token adds nothing."""
        text = self.decode([token_id])
        return text if self._ignores_context and "\ufffd" not in text else None

    def _token_bytes(self, token_id: int) -> bytes:
        if token_id in self.added:
            return str(self.added[token_id].content).encode()
        piece: str = self.backend.id_to_token(token_id) or ""
        if self._byte_level and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("\u2581", " ").encode()

    def _is_letter(self, token_id: int) -> bool:
        text = self.decode([token_id])
        return bool(text.strip()) and text.isascii() and text == self.backend.id_to_token(token_id)


def _read_templates(loaded: str | dict[str, str] | None, folder: Path) -> dict[str, str]:
    """By name. Once there is a file in additional_chat_templates/, transformers forgets the config's templates."""
    path = folder / "tokenizer_config.json"
    configured = json.loads(path.read_bytes()).get("chat_template") if path.exists() else None
    if isinstance(configured, list):
        configured = {each["name"]: each["template"] for each in configured}
    if isinstance(loaded, str):
        return {"default": loaded}
    named = {"default": configured} if isinstance(configured, str) else configured or {}
    return named | (loaded or {})


def tokenizer_mismatch(model: str, other_model: str) -> StartupError:
    return StartupError(f"{model} and {other_model} have different tokenizers, so they cannot serve in one pool")
