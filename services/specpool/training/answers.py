"""The file of the target's answers: a line that names the format, and then a line for each answer as it ends."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from specpool.errors import StartupError
from specpool.host.cache import write_whole
from specpool.training.folder import read_stamped, stamp

_FORMAT = "specpool-training-answers"


class Answer(NamedTuple):
    number: int  # in the run's order of prompts
    prompt: list[int]  # kept, since a chat template may write today's date
    tokens: list[int]


class AnswerFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.answers: dict[int, Answer] = {}
        if not path.exists():
            write_whole(path, lambda partial: partial.write_text(json.dumps(stamp(_FORMAT)) + "\n"))
        content = path.read_bytes()
        whole = content[: content.rfind(b"\n") + 1]
        header, *lines = whole.splitlines() or [b""]
        read_stamped(header, _FORMAT, path)
        for place, line in enumerate(lines, 2):
            try:
                answer = Answer(**json.loads(line))
            except (ValueError, TypeError):
                raise StartupError(f"{path} is damaged at line {place}; remove that line") from None
            self.answers[answer.number] = answer
        os.truncate(path, len(whole))  # a process may have died within its last line

    def add(self, answer: Answer) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(answer._asdict(), separators=(",", ":")) + "\n")
        self.answers[answer.number] = answer
