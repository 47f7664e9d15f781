"""How often a student's greedy draft is the target's answer."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from specpool.training.lesson import Lesson
from specpool.training.student import Student


@dataclass(frozen=True)
class Agreement:
    by_depth: list[float]  # the share of draft tokens that are right, of those whose predecessors all were
    tokens_per_round: float  # with the target's own, and drafts as long as `by_depth`
    tokens: int  # that were scored


@torch.no_grad()
def score(student: Student, lessons: Iterable[Lesson], depth: int) -> Agreement:
    """An answer's first token comes from the prefill, so nobody drafts it."""
    tried, right, rounds, tokens = [0] * depth, [0] * depth, 0, 0
    for lesson in lessons:
        runs = _accepted_runs(student, lesson, depth)
        for start, run in enumerate(runs):
            for level in range(min(run + 1, depth, len(runs) - start)):
                tried[level] += 1
                right[level] += level < run
        # Rounds begin after misses, where the text is harder than on average, so the shares alone would flatter.
        start = 0
        while start < len(runs):
            start, rounds = start + runs[start] + 1, rounds + 1
        tokens += len(runs)
    shares = [hits / max(count, 1) for hits, count in zip(right, tried, strict=True)]
    return Agreement(shares, tokens / rounds if rounds else 1.0, tokens)


def _accepted_runs(student: Student, lesson: Lesson, depth: int) -> list[int]:
    """How many tokens would stand of a draft that begins at each answer token but the first."""
    answer = lesson.answer[1:].tolist()
    drafted = [student.vocabulary[logits.argmax(-1)].tolist() for logits in student.logits(lesson)]
    runs = []
    for start in range(-len(answer), 0):  # counted from the end, where all depths line up
        run = 0
        while run < min(depth, -start) and drafted[min(run, len(drafted) - 1)][start + run] == answer[start + run]:
            run += 1
        runs.append(run)
    return runs
