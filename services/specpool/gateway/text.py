"""From tokens to text, one token at a time, so that how a round splits them never shows."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 4
_MOST_WINDOW = 48


class Detokenizer:
    """A token's text can depend on the tokens before it, so each is decoded in a short window with them."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._window = list(prompt[-_CONTEXT_TOKENS:])
        # A context that starts inside a character would make a byte-fallback decoder spoil the next one too.
        while _INCOMPLETE in decode(self._window):
            del self._window[0]
        self._context = len(self._window)
        self._given = self._context_characters = len(decode(self._window))

    def push(self, token: int) -> str:
        """Returns the new whole characters."""
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_INCOMPLETE)
        fresh = whole[self._given :]
        self._given += len(fresh)
        if whole == text and len(text) > self._context_characters:
            del self._window[: self._context]
            self._context = len(self._window)
            self._given = self._context_characters = len(self._decode(self._window))
        elif len(self._window) > _MOST_WINDOW:
            fresh += self._shorten(text)
        return fresh

    def flush(self) -> str:
        """Bytes that never became a character, as replacement characters."""
        return self._decode(self._window)[self._given :]

    def _shorten(self, text: str) -> str:
        """After a long run of broken bytes or of silent tokens. Only the last few can still become a character."""
        for kept in range(_CONTEXT_TOKENS, 2 * _CONTEXT_TOKENS + 1):
            head, tail = self._decode(self._window[:-kept]), self._window[-kept:]
            if head + self._decode(tail) == text:
                break
        fresh, self._given = head[self._given :], max(self._given - len(head), 0)
        self._window, self._context, self._context_characters = tail, 0, self._given
        return fresh


class StopScanner:
    """Passes text through, holding back whatever may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = list(stops)
        self._held = ""

    def push(self, text: str) -> str:
        if self.stopped:
            return ""
        text = self._held + text
        starts = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        if starts:
            self.stopped, self._held = True, ""
            return text[: min(starts)]
        safe = min((partial_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held


def partial_start(text: str, stop: str) -> int:
    start = text.find(stop[0], max(len(text) - len(stop), 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
