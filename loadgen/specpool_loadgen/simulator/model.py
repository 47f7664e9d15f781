"""Models that take simulated time, for the real runners to run."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from specpool.perf.cost import CostModel
from specpool.runner.input_batch import Segment
from specpool.runner.kv_layout import KvSpace
from specpool.runner.model import Ended
from specpool.runner.sampling import Choice
from specpool.runner.timing import work_in
from specpool_loadgen.simulator.overheads import Overheads
from specpool_loadgen.simulator.scripts import END, Script


class SimulatedModel(ABC):
    """It is its own sampler output, too."""

    kv_space = KvSpace()

    def __init__(self, role: str, cost: CostModel, vocab_size: int, overheads: Overheads) -> None:
        self.cost, self.vocab_size = cost, vocab_size
        self.now_s = 0.0  # on the device, which runs ahead of the pool's clock during a step
        self._host_s = overheads.host_draft_token_s if role == "draft" else 0.0
        self._places: list[tuple[Segment, int]] = []  # for each row of logits

    def sample(self, segments: Sequence[Segment]) -> Ended["SimulatedModel"]:
        pass_s = self.cost.pass_s(work_in(segments))
        self.now_s += pass_s + len(segments) * self._host_s
        self._places = [(segment, own) for segment in segments for own in range(segment.logit_rows)]
        return Ended(self, pass_s)

    def passed(self, segments: Sequence[Segment], pass_s: float) -> None:  # noqa: B027
        """Its cost is exact."""

    @abstractmethod
    def token(self, index: int) -> int: ...

    @abstractmethod
    def choice(self, index: int) -> Choice: ...


class ScriptedModel(SimulatedModel):
    """Reads each request's script, which it finds by the request's seed. Every answer ends with END."""

    def __init__(self, role: str, cost: CostModel, overheads: Overheads, scripts: Mapping[int, Script]) -> None:
        super().__init__(role, cost, END + 1, overheads)
        self._scripts = scripts

    def token(self, index: int) -> int:
        script, place = self._find(index)
        return script.answer[place] if place + 1 < len(script.answer) else END

    def choice(self, index: int) -> Choice:
        script, place = self._find(index)
        if place + 1 < len(script.answer):
            return script.proposed[place]
        last = script.proposed[-1]
        return last._replace(token=END) if last.token == script.answer[-1] else last

    def _find(self, index: int) -> tuple[Script, int]:
        segment, own = self._places[index]
        sampler = segment.row.sampler
        return self._scripts[sampler.params.seed], segment.position(own) - sampler.prompt_length
