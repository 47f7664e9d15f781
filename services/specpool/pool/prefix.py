"""Naming a request's tokens so far."""

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple


class Prefix(NamedTuple):
    """A length alone would not do: a GPU may regenerate lost tokens differently."""

    incarnation: int
    length: int
    hash: bytes


class Progress:
    """A running hash of a request's tokens, the same however they are split into commits."""

    def __init__(self, incarnation: int, tokens: Sequence[int] = ()) -> None:
        self.incarnation = incarnation
        self._length = 0
        self._hasher = hashlib.blake2b(digest_size=8)
        self.extend(tokens)

    @property
    def prefix(self) -> Prefix:
        return Prefix(self.incarnation, self._length, self._hasher.digest())

    def extend(self, tokens: Sequence[int]) -> None:
        self._length += len(tokens)
        self._hasher.update(pack_tokens(tokens))


def pack_tokens(tokens: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}i", *tokens)


def unpack_tokens(packed: bytes) -> list[int]:
    return list(struct.unpack(f"<{len(packed) // 4}i", packed))
