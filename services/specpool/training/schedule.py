"""Which lessons a step takes, and at what learning rate."""

import random
from dataclasses import dataclass

from specpool.training.settings import Settings
from specpool.training.snapshot import Position

_WARM_UP, _COOL_DOWN = 0.05, 0.6  # shares of the run


@dataclass(frozen=True)
class Schedule:
    settings: Settings
    lessons: int

    @property
    def epoch_steps(self) -> int:
        return -(-self.lessons // self.settings.batch_size)

    def share(self, position: Position) -> float:
        """How much of the steps or of the time is used, whichever is more. There is time for one step in any case."""
        of_steps = position.step / (self.settings.epochs * self.epoch_steps)
        if position.allowed_s is None or not position.step:
            return of_steps
        return max(of_steps, position.trained_s / position.allowed_s if position.allowed_s > 0 else 1)

    def rate(self, position: Position) -> float:
        """It rises, holds, and falls to nothing at the end."""
        share = self.share(position)
        after_step = share + 1 / (self.settings.epochs * self.epoch_steps)
        return self.settings.learning_rate * min(after_step / _WARM_UP, 1, (1 - share) / _COOL_DOWN)

    def batch(self, step: int) -> list[int]:
        epoch, within = divmod(step, self.epoch_steps)
        order = list(range(self.lessons))
        random.Random(f"{self.settings.seed} {epoch}").shuffle(order)
        return order[within :: self.epoch_steps]  # so that no batch is much smaller than the others
