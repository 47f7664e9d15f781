"""An answer as a list of blocks of reasoning, text and calls, which is how Responses and Messages both give it."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from specpool.gateway.http.writers import Writer
from specpool.v1.common_pb2 import FINISH_REASON_LENGTH
from specpool.v1.gateway_pb2 import GenerateResponse, Summary

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)  # of the text, or of a call's arguments
    is_cut: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


Change = tuple[Literal["opened", "grown", "closed"], Block]


class BlockWriter(Writer):
    """For a request with one answer. One block is open at a time."""

    def __init__(self, *, shows_reasoning: bool) -> None:
        self._blocks: list[Block] = []
        self._summary = Summary()  # the latest
        self._shows_reasoning = shows_reasoning
        self._has_called = self._has_begun = False
        # A response does not say where its text lies among its calls, so whatever follows a call waits for the end.
        self._held: dict[Kind, list[str]] = {"reasoning": [], "text": []}

    def whole(self, answers: Iterable[GenerateResponse]) -> str:
        (answer,) = answers
        for _ in self._changes(answer):
            pass
        return self._whole()

    def events(self, response: GenerateResponse) -> str:
        changes = self._changes(response)
        events = [] if self._has_begun else [self._began()]
        self._has_begun = True
        writers = {"opened": self._opened, "grown": self._grown, "closed": self._closed}
        events += [writers[change](block) for change, block in changes]
        return "".join(events) + (self._ended() if response.HasField("summary") else "")

    def _changes(self, response: GenerateResponse) -> Iterator[Change]:
        """Takes note of the summary at once, and changes the blocks as the result is read."""
        self._summary = response.summary if response.HasField("summary") else response.so_far
        self._held["reasoning"] += [response.reasoning] if response.reasoning and self._shows_reasoning else []
        self._held["text"] += [response.text] if response.text else []
        return self._apply(response)

    def _apply(self, response: GenerateResponse) -> Iterator[Change]:
        if not self._has_called:
            yield from self._release()
        for piece in response.tool_calls:
            if piece.id:
                self._has_called = True
                yield from self._open("call", piece.id, piece.name)
            yield from self._grow(piece.arguments)
        if response.HasField("summary"):
            if not self._blocks:  # clients take the first block without looking
                yield from self._open("text")
            self._blocks[-1].is_cut = response.summary.finish_reason == FINISH_REASON_LENGTH
            yield from self._release()
            yield "closed", self._blocks[-1]

    def _release(self) -> Iterator[Change]:
        for kind, pieces in self._held.items():
            if pieces:
                if not self._blocks or self._blocks[-1].kind != kind:
                    yield from self._open(kind)
                yield from self._grow("".join(pieces))
                pieces.clear()

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Change]:
        if self._blocks:
            yield "closed", self._blocks[-1]
        self._blocks.append(Block(len(self._blocks), kind, call_id, name))
        yield "opened", self._blocks[-1]

    def _grow(self, text: str) -> Iterator[Change]:
        if text:
            self._blocks[-1].pieces.append(text)
            yield "grown", self._blocks[-1]

    @abstractmethod
    def _whole(self) -> str: ...

    @abstractmethod
    def _began(self) -> str: ...

    @abstractmethod
    def _opened(self, block: Block) -> str: ...

    @abstractmethod
    def _grown(self, block: Block) -> str:
        """The event for the block's last piece."""

    @abstractmethod
    def _closed(self, block: Block) -> str: ...

    @abstractmethod
    def _ended(self) -> str: ...


def named_event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind} | fields)}\n\n"
