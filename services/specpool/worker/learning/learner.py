"""Keeps a draft worker, its folder of versions and its trainer in step. Nothing that fails here reaches a request."""

import asyncio
import logging
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from specpool.core.learning.draft import LearningDraftCore
from specpool.core.learning.lineup import Lineup, number_of
from specpool.errors import StartupError
from specpool.models.checkpoint import Checkpoint
from specpool.models.learnable import RANK, learned_modules
from specpool.models.lora import open_adapters
from specpool.models.lora_module import LoraModule
from specpool.runner.model import Swappable
from specpool.runner.weights.peft import PeftWeights
from specpool.worker.learning.folder import VersionFolder
from specpool.worker.learning.trainer import TrainerProcess

logger = logging.getLogger(__name__)

_TICK_S = 0.2
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 2.0, 600.0  # after a trainer has failed, doubled each time


@dataclass(frozen=True)
class Learning:
    """What a draft that learns has, beside its engine."""

    root: Path
    checkpoint: Checkpoint
    model: Swappable
    device: str
    threads: int


class Learner:
    """It belongs to the event loop. All that touches the folder runs on another thread, since a disk may hang."""

    def __init__(self, learning: Learning, core: LearningDraftCore, trainer: TrainerProcess) -> None:
        self._learning, self._core, self._trainer = learning, core, trainer
        self._folder = VersionFolder(learning.root, core.status.model_id)
        self._turn: BinaryIO | None = None  # the lock of the one worker that trains
        self._told: Lineup | None = None  # to the trainer
        self._has_offer = False
        self._retry_s, self._pause_s = 0.0, _FIRST_PAUSE_S
        self._complaint = ""

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(_TICK_S)
                self._hear_trainer()
                await self.catch_up()
        finally:
            self._trainer.end()

    async def catch_up(self) -> None:
        try:
            self._follow(await asyncio.to_thread(self._folder.read))
            await self._decide()
            await self._load()
            await self._tend_trainer()
            self._complaint = ""
        except Exception as error:
            if self._complaint != (complaint := f"{type(error).__name__}: {error}"):
                logger.warning("learning is held up, and serving goes on: %s", complaint)
            self._complaint = complaint

    def _follow(self, new: Lineup) -> None:
        if new != (old := self._core.trial.lineup):
            self._core.follow(new)
            event = "rolled back" if new.rollbacks == old.rollbacks + 1 and old.promoted else "serving"
            trial = f"version {number_of(new.candidate)}" if new.candidate else "none"
            logger.info("%s: version %d of the draft, with %s on trial", event, number_of(new.promoted), trial)

    async def _change(self, new: Lineup) -> bool:
        if has_changed := await asyncio.to_thread(self._folder.change, self._core.trial.lineup, new):
            self._follow(new)
        return has_changed

    async def _decide(self) -> None:
        trial = self._core.trial
        if (verdict := trial.verdict()) != trial.lineup:
            await self._change(verdict)
        elif self._has_offer:
            self._has_offer, self._told = False, None  # if the disk fails, the offer is lost, and the trainer goes on
            if not trial.lineup.candidate:
                self._has_offer = not await self._change(trial.lineup.offering(secrets.token_hex(4)))

    async def _load(self) -> None:
        core = self._core
        while missing := [each for each in core.trial.lineup.versions if each not in core.slots]:
            if (slot := core.vacate_slot()) is None:
                return
            try:
                await asyncio.to_thread(self._swap, slot, missing[0])
                core.slots[missing[0]] = slot
            except StartupError as error:
                if _may_pass(error):
                    raise
                if not await self._change(core.trial.lineup.without(missing[0])):
                    return
                logger.warning("a version is dropped: %s", error)

    def _swap(self, slot: int, version: str) -> None:
        base = self._learning.checkpoint
        module = LoraModule(version, str(self._folder.path / version), base.name)
        (adapter,) = open_adapters([module], str(base.folder), base)
        ranks = {name: each.a.shape[0] for name, each in adapter.modules.items()}
        if ranks != dict.fromkeys(learned_modules(base), RANK):
            raise StartupError(f"{version} has other modules or another rank than this release trains")
        self._learning.model.swap_adapter(slot, PeftWeights(adapter))

    async def _tend_trainer(self) -> None:
        trainer, learning, folder = self._trainer, self._learning, self._folder
        if not trainer.pid and trainer.may_run and time.monotonic() >= self._retry_s:
            self._turn = self._turn or await asyncio.to_thread(folder.lock, "trainer")
            if self._turn:
                trainer.start(
                    [learning.checkpoint.folder, learning.device, learning.threads, folder.path, folder.staged]
                )
                self._core.status.learning.trainer_pid, self._told = trainer.pid, None
                self._core.teach_again()
        if (lineup := self._core.trial.lineup) != self._told and not self._has_offer:
            trainer.tell(promoted=lineup.promoted, candidate=lineup.candidate)
            self._told = lineup

    def _hear_trainer(self) -> None:
        status, messages = self._core.status.learning, self._trainer.exchange()
        status.training_steps += sum("trained" in each for each in messages)
        if any("offers" in each for each in messages):
            self._has_offer, self._pause_s = True, _FIRST_PAUSE_S
        if errors := [each["error"] for each in messages if "error" in each]:
            logger.warning("the trainer has failed, and starts again in %.0f s: %s", self._pause_s, errors[0])
            self._trainer.end()
            status.trainer_pid, status.trainer_failures, self._has_offer = 0, status.trainer_failures + 1, False
            self._retry_s, self._pause_s = time.monotonic() + self._pause_s, min(2 * self._pause_s, _LONGEST_PAUSE_S)
            if self._turn:  # another worker may do better
                self._turn.close()
                self._turn = None


def _may_pass(error: BaseException | None) -> bool:
    """A failed read says nothing of the version, which other workers may be serving."""
    while error and not isinstance(error, OSError):
        error = error.__cause__
    return bool(error) and not isinstance(error, FileNotFoundError)
