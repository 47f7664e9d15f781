"""When requests are sent."""

import random
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """A closed loop has `clients`, and an open one a `rate`. On emulated devices, times are emulated seconds."""

    clients: int | None = None
    rate: float | None = None
    burstiness: float = 1.0  # the gaps' standard deviation over their mean; 1 is a Poisson process
    requests: int | None = None
    duration_s: float | None = None
    warmup_s: float = 0.0
    timeout_s: float = 600.0
    drain: bool = True  # whether requests that are under way when the duration ends get to finish
    seed: int = 0


def arrival_times_s(rate: float, burstiness: float, seed: int) -> Iterator[float]:
    """Gaps are gamma-distributed."""
    chance, shape, time_s = random.Random(seed), burstiness**-2, 0.0
    while True:
        yield time_s
        time_s += chance.gammavariate(shape, 1 / (rate * shape))
