"""The planner names the pools that are worth a look, and the simulator decides among them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from specpool.errors import StartupError
from specpool.perf.capacity import Layout, Split
from specpool.perf.rounds import START_GAIN
from specpool.perf.splits import Bounds, Budget
from specpool_loadgen.advice.forecast import Forecast, Shape
from specpool_loadgen.advice.measurements import Measurements
from specpool_loadgen.arrivals import Schedule
from specpool_loadgen.progress import Progress
from specpool_loadgen.report import Objectives, Result, load_name
from specpool_loadgen.simulator.run import simulate
from specpool_loadgen.simulator.scripts import staggered
from specpool_loadgen.simulator.setup import Subject
from specpool_loadgen.timeline import Timeline

ATTAINMENT = 0.9  # objectives are for nine requests in ten, as the operator's are
_MOST_REPLICAS = 1024  # the chart's
_CHECKED, _CHECKED_IN_SWEEP = 3, 2  # how many pools with drafts are simulated at each load
_MOST_SWEPT_CLIENTS = 512
# A window lasts so many requests' lifetimes, and until so many requests have been sent. A queue takes longer to show.
_CLOSED_WINDOW, _OPEN_WINDOW = (1.5, 64), (5, 200)


@dataclass(frozen=True)
class Question:
    devices: int  # here and below, all the ranks of one target count as one
    draft_cost: float
    load: Schedule
    objectives: Objectives
    ranks: int = 1


@dataclass(frozen=True)
class Trial:
    """One pool, simulated under one load."""

    subject: Subject
    shape: Shape
    devices: int  # the budget that it was to fit
    result: Result
    timeline: Timeline
    repeats: tuple["Trial", ...] = ()  # one for each of the subject's repeats

    @property
    def meets(self) -> bool:
        return (self.result["attainment"] or 0) >= ATTAINMENT

    @property
    def speed(self) -> float:
        """An open loop gets the tokens that it asks for from any pool that keeps up, so there it is latency."""
        result = self.result
        return float(result["tokens_per_s"] if result["settings"]["clients"] else 1 / result["latency_ms"]["p50"])

    def spread(self, figure: str) -> tuple[float, float]:
        values = [each.result[figure] or 0 for each in (self, *self.repeats)]
        return min(values), max(values)


@dataclass(frozen=True)
class Match:
    """The best pool with drafts, and plain decoding on the same devices."""

    drafted: Trial
    plain: Trial

    @property
    def fits(self) -> bool:
        """Not if one device has no memory for both models. `drafted` then has two."""
        return self.drafted.devices <= self.plain.devices

    @property
    def gain(self) -> float:
        return self.drafted.speed / self.plain.speed

    @property
    def spread(self) -> tuple[float, float]:
        repeats = map(Match, self.drafted.repeats, self.plain.repeats)
        gains = [each.gain for each in (self, *repeats)]
        return min(gains), max(gains)

    @property
    def is_faster(self) -> bool:
        """By enough, and in every repeat."""
        return self.fits and self.gain >= START_GAIN and self.spread[0] > 1

    @property
    def is_near_tie(self) -> bool:
        is_open = self.fits and self.drafted.meets == self.plain.meets
        return is_open and not self.is_faster and self.spread[1] >= START_GAIN

    @property
    def pays(self) -> bool:
        if self.drafted.meets != self.plain.meets:
            return self.fits and self.drafted.meets
        return self.is_faster


@dataclass(frozen=True)
class Advice:
    question: Question
    choice: Trial
    matches: list[Match]  # for each draft at the asked load, best first
    sweep: list[Match]  # for the best draft, by clients
    tried: list[Trial]  # with that draft, at the asked load
    sized_plain: Trial | None  # with objectives: the fewest devices without drafts, or those that came closest
    measurements: Measurements | None

    @property
    def subject(self) -> Subject:
        return self.matches[0].drafted.subject


class _Guess(NamedTuple):
    """The fewest devices that the planner expects to need, and whether it expects those to meet the objectives."""

    devices: int
    meets: bool


class Adviser:
    def __init__(self, subjects: Sequence[Subject], question: Question, progress: Progress) -> None:
        self._subjects = subjects
        self._question = question
        self._progress = progress
        self._forecasts = [Forecast(subject) for subject in subjects]
        self._co_located = [forecast.co_located() for forecast in self._forecasts]
        self._trials: dict[tuple[int, Shape, Schedule], Trial] = {}

    def advise(self, measurements: Measurements | None) -> Advice:
        question, load = self._question, self._question.load
        if load.rate:
            self._check_rate(load.rate)
        self._progress.step("weighing layouts")
        sized_plain = None if question.objectives == Objectives() else self._fewest_plain()
        devices = self._devices(sized_plain) if sized_plain else question.devices
        matches = {index: self._match(index, devices, load, _CHECKED) for index in range(len(self._subjects))}
        first, *others = sorted(matches, key=lambda i: (matches[i].fits, _rank(matches[i].drafted)), reverse=True)
        self._progress.step("repeating the best, for its spread")
        best = Match(*(self._repeated(first, trial) for trial in (matches[first].drafted, matches[first].plain)))
        self._progress.step("finding where drafts stop paying")
        sweep = self._sweep(first, devices, best)
        tried = [
            trial
            for (index, shape, own_load), trial in self._trials.items()
            if own_load == load and (index == first or shape.layout is Layout.PLAIN)
        ]
        choice = best.drafted if best.pays else best.plain
        ranked = [best, *(matches[index] for index in others)]
        return Advice(question, choice, ranked, sweep, tried, sized_plain, measurements)

    def _check_rate(self, rate: float) -> None:
        question = self._question
        budget = Budget(question.devices, Bounds(0, _MOST_REPLICAS, question.draft_cost), Bounds(1, _MOST_REPLICAS))
        forecasts = filter(None, (*self._forecasts, *self._co_located))
        if rate > (most := max(each.planner(question.load, budget, Objectives()).most_rate() for each in forecasts)):
            size = question.devices * question.ranks
            raise StartupError(f"a budget of {size} can serve about {most:.3g} requests/s; raise --budget")

    def _devices(self, plain: Trial) -> int:
        """The fewest that meet the objectives, with any draft or none. Failing that, those that came closest."""
        found, most = [plain], plain.devices if plain.meets else self._question.devices
        for index in range(len(self._subjects)):
            if most > 1:
                found.append(trial := self._fewest_drafted(index, most))
                most = trial.devices if trial.meets else most
        return most if any(trial.meets for trial in found) else max(found, key=_closeness).devices

    def _fewest_plain(self) -> Trial:
        most, load = self._question.devices, self._question.load
        guess = self._guess(self._forecasts[0], self._budget(most, drafts=False))
        return _fewest(lambda devices: self._plain(0, devices, load), guess, 1, most)

    def _fewest_drafted(self, index: int, most: int) -> Trial:
        guesses, load = [self._guess(self._forecasts[index], self._budget(most, drafts=True))], self._question.load
        if (co_located := self._co_located[index]) and self._question.ranks == 1:
            guesses.append(self._guess(co_located, self._budget(most, drafts=False)))
        guess, least = min(guesses, key=lambda each: (not each.meets, each.devices)), 1 if co_located else 2
        return _fewest(lambda devices: self._drafted(index, devices, load, _CHECKED), guess, least, most)

    def _guess(self, forecast: Forecast, budget: Budget) -> _Guess:
        plan = forecast.planner(self._question.load, budget, self._question.objectives).plan()
        return _Guess(math.ceil(min(budget.cost(plan.split), budget.devices)), bool(plan.meets))

    def _sweep(self, index: int, devices: int, best: Match) -> list[Match]:
        """Takes four times the clients at each step, and looks between the last that pays and the next."""
        batch_size, asked = self._subjects[index].setup.target_limits.batch_size, self._question.load.clients
        most = max(min(2 * devices * batch_size, _MOST_SWEPT_CLIENTS), asked or 0)
        matches = {asked: best} if asked else {}

        def pays(clients: int) -> bool:
            if clients not in matches:
                load = Schedule(clients=clients, seed=self._question.load.seed)
                matches[clients] = self._match(index, devices, load, _CHECKED_IN_SWEEP)
            return matches[clients].is_faster

        paid, clients = 0, 1
        while (paying := pays(clients)) or not paid:
            paid = clients if paying else paid
            if clients == most:
                break
            clients = min(4 * clients, most)
        else:
            pays(min(2 * paid, clients))
        return [matches[clients] for clients in sorted(matches)]

    def _match(self, index: int, devices: int, load: Schedule, checked: int) -> Match:
        return Match(self._drafted(index, devices, load, checked), self._plain(index, devices, load))

    def _plain(self, index: int, devices: int, load: Schedule) -> Trial:
        """Drafts that were measured beside one target need it simulated only once."""
        target = self._subjects[index].setup.profile.target
        first = next(i for i, subject in enumerate(self._subjects) if subject.setup.profile.target == target)
        return self._trial(first, Shape(Split(0, min(devices, load.clients or devices))), devices, load)

    def _drafted(self, index: int, devices: int, load: Schedule, checked: int) -> Trial:
        """Local drafts wherever they can run, and the planner's best splits."""
        shapes = []
        if self._co_located[index] and 1 in (devices, self._question.ranks):
            shapes.append(Shape(Split(0, min(devices, load.clients or devices)), has_local_drafts=True))
        if (devices := devices if shapes else max(devices, 2)) > 1:
            planner = self._forecasts[index].planner(load, self._budget(devices, drafts=True), Objectives())
            shapes += map(Shape, planner.contenders())
        return max((self._trial(index, shape, devices, load) for shape in shapes[:checked]), key=_rank)

    def _budget(self, devices: int, *, drafts: bool) -> Budget:
        bounds = Bounds(int(drafts), _MOST_REPLICAS * drafts, self._question.draft_cost)
        return Budget(devices, bounds, Bounds(1, _MOST_REPLICAS))

    def _trial(self, index: int, shape: Shape, devices: int, load: Schedule) -> Trial:
        if (key := (index, shape, load)) not in self._trials:
            self._trials[key] = self._simulate(index, self._subjects[index], shape, load)
        return replace(self._trials[key], devices=devices)

    def _repeated(self, index: int, trial: Trial) -> Trial:
        load, subjects = self._question.load, enumerate(self._subjects[index].repeats, 1)
        repeats = (self._simulate(index, own, trial.shape, replace(load, seed=load.seed + n)) for n, own in subjects)
        return replace(trial, repeats=tuple(repeats))

    def _simulate(self, index: int, subject: Subject, shape: Shape, load: Schedule) -> Trial:
        forecast = (shape.has_local_drafts and self._co_located[index]) or self._forecasts[index]
        setup, (lifetimes, requests) = shape.applied_to(subject.setup), _CLOSED_WINDOW if load.clients else _OPEN_WINDOW
        if shape.has_local_drafts and self._question.ranks > 1:  # it has to be a process of its own, which takes turns
            setup = replace(subject.setup, split=Split(1, 1), shared_device=True)
        lifetime_s = forecast.lifetime_s(load, shape.split)
        sending_s = requests / (load.rate or (load.clients or 1) / lifetime_s)
        tell = self._progress.step(f"simulating {shape}, {load_name(load.clients, load.rate)}", minor=True)
        for stretch in (1, 4, 16):  # the forecast leaves out gateways and Redis, whose work may dwarf a small model's
            window_s = stretch * max(lifetimes * lifetime_s, sending_s)
            schedule = replace(load, warmup_s=stretch * lifetime_s, duration_s=window_s)
            scripts = staggered(subject.scripts(), load.clients or 0)
            run = simulate(setup, scripts, schedule, self._question.objectives, tell)
            if run.result["tokens_per_s"] and run.result["latency_ms"]["p50"]:
                return Trial(subject, shape, shape.split.targets, run.result, run.timeline)
        raise StartupError(f"a pool of {shape} stalls under this load; ask about a lighter one")


def _fewest(best: Callable[[int], Trial], guess: _Guess, least: int, most: int) -> Trial:
    """Starts from the guess, and adds or takes devices until the simulator agrees."""
    trial = best(guess.devices)
    # Where the planner sees no way, it has already taken all the devices that are of use.
    ceiling = min(2 * trial.devices + 1, most) if guess.meets else 0
    while not trial.meets and trial.devices < ceiling:
        trial = best(min(trial.devices + max(trial.devices // 4, 1), ceiling))
    failed = least - 1
    while trial.meets and trial.devices - failed > 1:  # one fewer settles it, if the planner was right
        fewer = best(trial.devices - 1 if guess.meets else (trial.devices + failed) // 2)
        trial, failed = (fewer, failed) if fewer.meets else (trial, fewer.devices)
    return trial


def _rank(trial: Trial) -> tuple[bool, float]:
    return trial.meets, trial.speed


def _closeness(trial: Trial) -> tuple[float, float]:
    return trial.result["attainment"] or 0, trial.speed
