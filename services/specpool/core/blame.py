"""Which request has killed a target. The gateway counts, since no target lives to do so."""

from collections.abc import Callable, Iterable
from enum import Enum, auto

from specpool.core.generation import Generation
from specpool.core.node import Loss
from specpool.errors import SpecpoolError

FATAL = "targets keep dying while they run this request, the last one with no other"

# By crash count. What killed a target may come after its last commit that arrived: a lost token, or a draft token.
_QUARANTINE_ROUNDS = (0, 2, 4)
_PROBATION_ROUNDS = 8
_MOST_DEATHS = 2  # the last of them while it ran alone
_MOST_DEATHS_ANYHOW = 5  # for one that kills a target before it can be run alone
_MOST_SILENCES = 4  # of targets that ran a request alone. One alone proves nothing: it may be a false alarm


class Fate(Enum):
    RESUBMIT = auto()
    HOLD = auto()  # until its target is known to be dead or not
    FAIL = auto()


class Blame:
    def __init__(
        self,
        fail: Callable[[Iterable[Generation], type[SpecpoolError], str], None],
        resubmit: Callable[[Generation], None],
        dial: Callable[[list[str]], None],
    ) -> None:
        """`resubmit` takes a request that was on hold, and has turned out not to be to blame."""
        self.alone: dict[str, str] = {}  # by target: the key that it runs with no other
        self._fail = fail
        self._resubmit = resubmit
        self._dial = dial
        # By a target whose stream broke, until it is known to be dead or not: its requests, and the one that ran alone.
        self._suspects: dict[str, list[Generation]] = {}
        self._on_hold: dict[str, Generation] = {}

    def suspected(self, target: str, generation: Generation, key: str) -> bool:
        """Counts a target's own suspicion of the epoch with this key. Returns whether the request must fail."""
        _count_crash(generation)
        generation.deaths += 1
        return generation.deaths >= _MOST_DEATHS and self.alone.get(target) == key

    def opened(self, target: str) -> None:
        self._suspects.pop(target, None)
        if generation := self._on_hold.pop(target, None):
            self._resubmit(generation)

    def lost(self, target: str, loss: Loss) -> str:
        """Settles the target's loss before this one. Returns the key that it was running alone, if any."""
        for each in self._suspects.pop(target, ()):  # only a target that refuses a new stream too has surely died
            each.deaths += loss is Loss.BROKEN and each.crashes > 0
            if each.deaths >= _MOST_DEATHS_ANYHOW:
                self._fail([each], SpecpoolError, "targets keep dying as soon as they take this request")
        if generation := self._on_hold.pop(target, None):
            if loss is Loss.BROKEN and generation.deaths >= _MOST_DEATHS:
                self._fail([generation], SpecpoolError, FATAL)
            else:
                self._resubmit(generation)
        return self.alone.pop(target, "")

    def judge(self, generation: Generation, loss: Loss, alone: str) -> Fate:
        """For a request whose holder has just been lost."""
        target, was_alone = generation.holder, generation.key == alone
        if loss is Loss.SILENT and generation.probation <= 0:  # a first may be a false alarm, which should cost little
            generation.probation = _PROBATION_ROUNDS
        elif loss is not Loss.ENDED:
            _count_crash(generation)
        generation.silences += was_alone and loss is Loss.SILENT
        if loss is Loss.BROKEN and (was_alone or not alone):  # or another request explains it
            self._suspects.setdefault(target, []).append(generation)
            self._dial([target])
        if was_alone and loss is Loss.BROKEN:
            self._on_hold[target] = generation
            return Fate.HOLD
        return Fate.FAIL if generation.silences >= _MOST_SILENCES else Fate.RESUBMIT


def quarantine_rounds(generation: Generation) -> int:
    served = _PROBATION_ROUNDS - generation.probation
    return max(_QUARANTINE_ROUNDS[min(generation.crashes, len(_QUARANTINE_ROUNDS) - 1)] - served, 0)


def _count_crash(generation: Generation) -> None:
    generation.crashes, generation.probation = generation.crashes + 1, _PROBATION_ROUNDS
