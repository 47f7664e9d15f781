"""Online learning's trainer: a process that learns from the answers on its input, and offers versions.

Both ways go lines of JSON. It may be stopped at any instruction, so it takes no lock, and writes to one folder only.
"""

import hashlib
import json
import os
import queue
import random
import sys
import threading
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from specpool.core.learning.lineup import BASE
from specpool.models.checkpoint import open_checkpoint
from specpool.models.learnable import RANK, learned_modules
from specpool.training.adapter import TrainedAdapter, read_weights
from specpool.training.agreement import score
from specpool.training.lesson import Lesson
from specpool.training.machine import Machine
from specpool.training.step import make_optimizer, train_step
from specpool.training.student import ModelStudent

_RATE, _WARM_UP_STEPS, _STEADY_STEPS = 1.5e-3, 4, 64  # after those, the rate falls as 1 / sqrt(steps)
_LEAST_RATE = 2e-4
_BATCH = 2
_PASSES = 3  # over each answer. More would only learn it by heart
_MOST_ANSWERS = 1024
_HELD_OUT_EVERY, _LEAST_HELD_OUT, _MOST_HELD_OUT = 5, 6, 24
_CHECK_STEPS = 24
_LEAST_GAIN = 0.02  # on the answers that are held out, to be offered
_MOST_LOSS = 0.05  # there, before training starts again from the promoted version


@dataclass
class _Answer:
    lesson: Lesson
    passes: int = 0
    promoted_hits: float | None = None  # for one that is held out


class OnlineTrainer:
    def __init__(self, model: Any, adapter: TrainedAdapter, folder: Path, staged: Path) -> None:
        self._student, self._adapter = ModelStudent(model), adapter
        self._folder, self._staged = folder, staged
        self._base_weights = self._promoted_weights = adapter.copy()
        self._promoted, self._candidate, self._is_on_trial = BASE, "", False
        self._practice: dict[bytes, _Answer] = {}  # both by a hash of their tokens, oldest first
        self._held_out: dict[bytes, _Answer] = {}
        self._steps_since_start = self._unchecked_steps = 0
        self._optimizer = make_optimizer(adapter.weights.values())

    def follow(self, promoted: str, candidate: str) -> None:
        is_promotion = promoted == self._candidate != ""
        self._candidate, self._is_on_trial = candidate, bool(candidate)
        if promoted != self._promoted:
            try:
                self._promoted_weights = read_weights(self._folder / promoted) if promoted else self._base_weights
            except FileNotFoundError:  # it was dropped while this process stood still, so a newer message follows
                return
            self._promoted = promoted
            for answer in self._held_out.values():
                answer.promoted_hits = None
            if not is_promotion:  # it has just begun, or there was a rollback
                self._start_again()

    def add(self, token_ids: list[int], prompt_length: int) -> None:
        """The prompt alone decides whether it is held out, so that holds for its repeats, and for later trainers."""
        tokens = torch.tensor(token_ids, device=self._student.vocabulary.device)
        answer = tokens[prompt_length:, None]
        lesson = Lesson(tokens, prompt_length, answer, torch.zeros_like(answer, dtype=torch.float32))
        is_held_out = int.from_bytes(_hash(token_ids[:prompt_length])) % _HELD_OUT_EVERY == 0
        answers, most = (self._held_out, _MOST_HELD_OUT) if is_held_out else (self._practice, _MOST_ANSWERS)
        answers.setdefault(_hash(token_ids), _Answer(lesson))
        if len(answers) > most:
            del answers[next(iter(answers))]

    def train(self) -> bool:
        """One step, on answers that it has seen least. Returns whether there were any."""
        if not (fresh := [each for each in self._practice.values() if each.passes < _PASSES]):
            return False
        batch = sorted(fresh, key=lambda each: (each.passes, random.random()))[:_BATCH]
        steps = self._steps_since_start = self._steps_since_start + 1
        rate = max(_RATE * min(steps / _WARM_UP_STEPS, 1, (_STEADY_STEPS / steps) ** 0.5), _LEAST_RATE)
        train_step(self._student, self._optimizer, [each.lesson for each in batch], rate)
        for each in batch:
            each.passes += 1
        self._unchecked_steps += 1
        return True

    def offer(self) -> bool:
        """Stages its weights, if a check is due and they beat the promoted version on the answers that are held out."""
        if self._is_on_trial or self._unchecked_steps < _CHECK_STEPS or len(self._held_out) < _LEAST_HELD_OUT:
            return False
        self._unchecked_steps, answers, own = 0, self._held_out.values(), self._adapter.copy()
        self._adapter.assign(self._promoted_weights)
        for each in answers:
            each.promoted_hits = self._hits(each) if each.promoted_hits is None else each.promoted_hits
        self._adapter.assign(own)
        gained = sum(self._hits(each) - (each.promoted_hits or 0) for each in answers)
        gain = gained / sum(len(each.lesson.answer) - 1 for each in answers)
        if gain >= _LEAST_GAIN:
            self._adapter.save(self._staged)
            self._is_on_trial = True
        elif gain < -_MOST_LOSS:
            self._start_again()
        return self._is_on_trial

    def _hits(self, answer: _Answer) -> float:
        agreement = score(self._student, [answer.lesson], 1)
        return agreement.by_depth[0] * agreement.tokens

    def _start_again(self) -> None:
        self._adapter.assign(self._promoted_weights)
        self._optimizer = make_optimizer(self._adapter.weights.values())
        self._steps_since_start = self._unchecked_steps = 0


def _hash(tokens: list[int]) -> bytes:
    return hashlib.blake2b(array("i", tokens), digest_size=8).digest()


def _say(**message: object) -> None:
    print(json.dumps(message), flush=True)


def _listen(inbox: "queue.Queue[bytes]") -> None:
    for line in sys.stdin.buffer:
        inbox.put(line)
    os._exit(0)


def _run(source: str, device: str, threads: str, folder: str, staged: str) -> None:
    inbox = queue.Queue[bytes](_MOST_ANSWERS)
    threading.Thread(target=_listen, args=(inbox,), daemon=True).start()
    machine, checkpoint = Machine.find(device, int(threads)), open_checkpoint(source)
    model = machine.load_module(checkpoint, "bfloat16" if machine.is_cuda else "float32")
    trainer = OnlineTrainer(model, TrainedAdapter(model, learned_modules(checkpoint), RANK), Path(folder), Path(staged))
    has_work = False
    while True:
        while not (has_work and inbox.empty()):
            message, has_work = json.loads(inbox.get()), True
            (trainer.follow if "promoted" in message else trainer.add)(**message)
        if has_work := trainer.train():
            _say(trained=True)
        if trainer.offer():
            _say(offers=True)


def main() -> None:
    try:
        _run(*sys.argv[1:])
    except Exception as error:  # the worker logs it, in its own format
        _say(error=f"{type(error).__name__}: {error}"[:500])
        os._exit(1)
