"""A whole run, from wherever its folder says that it was left: answer, prepare lessons, train, score and publish."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError

from specpool.errors import StartupError
from specpool.models.checkpoint import Checkpoint
from specpool.perf.memory import ACTIVATION_BYTES
from specpool.training import export, snapshot
from specpool.training.agreement import Agreement, score
from specpool.training.answers import Answer, AnswerFile
from specpool.training.clock import Clock, Stopped, Tell
from specpool.training.folder import Folder
from specpool.training.generation import AnswerLimits, generate
from specpool.training.head import HeadShape
from specpool.training.head_start import draft_vocabulary, new_head
from specpool.training.lesson import Lesson
from specpool.training.machine import Machine
from specpool.training.schedule import Schedule
from specpool.training.settings import DEPTH, Settings
from specpool.training.snapshot import Position
from specpool.training.step import make_optimizer, train_step
from specpool.training.student import ModelStudent, Student
from specpool.training.teacher import Teacher

# The shares of a time limit after which no more answers, and no more lessons, are begun. On a CPU a lesson, which is
# a pass of torch's, takes over twice as long as its answer does on the tuned kernels.
_CPU_ANSWERS_SHARE, _GPU_ANSWERS_SHARE, _LESSONS_SHARE = 0.17, 0.4, 0.65
_LEAST_PROMPTS = 2  # one to hold out, and one to train on
_CPU_ANSWERS, _GPU_ANSWERS = 16, 64  # at once
_SAMPLE_LESSONS = 32  # that a head's features are scaled by
_CHECKPOINT_EVERY_S = 120.0
_STUDENT_COPIES = 4  # of each weight: itself, its gradient and two moments
_LAYER_ACTIVATIONS = 32  # roughly, for each token and hidden unit, kept for the backward pass


class Reporter(Protocol):
    def step(self, name: str) -> Tell: ...

    def note(self, line: str) -> None: ...


@dataclass(frozen=True)
class Job:
    settings: Settings
    target: Checkpoint
    student: Checkpoint | HeadShape
    prompts: Sequence[list[int]]  # all different, and shuffled
    limits: AnswerLimits

    @property
    def student_bytes(self) -> int:
        """The size of what is trained, in float32."""
        student = self.student
        return 4 * student.parameters if isinstance(student, HeadShape) else student.weight_bytes("float32", "none")

    def memory_needs(self, machine: Machine) -> dict[str, int]:
        """The target counts throughout, since it has to stay if the disk fills."""
        target, student = self.target, self.student
        if isinstance(student, HeadShape):
            units, logits = DEPTH * student.hidden, DEPTH * target.vocab_size
        else:
            units, logits = student.text_config.num_hidden_layers * student.text_config.hidden_size, student.vocab_size
        floats = self.limits.longest * units * _LAYER_ACTIVATIONS + 3 * self.limits.max_tokens * logits
        return {
            f"the weights of {target.name}": target.weight_bytes(machine.teacher_dtype(target), "none"),
            "what is trained, with its optimizer": _STUDENT_COPIES * self.student_bytes,
            "activations": ACTIVATION_BYTES + 4 * floats,
        }


@contextlib.contextmanager
def explaining_shortages(folder: Path) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartupError("too little memory; free some and run the command again, or lower --max-tokens") from error
    except BrokenPipeError:
        raise
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot write to {folder}: {getattr(error, 'strerror', None) or error}") from error


class _Trainee(NamedTuple):
    student: Student
    weights: list[torch.Tensor]
    dtype: str  # that it is written in
    write: Callable[[Path], None]


class Run:
    def __init__(self, job: Job, machine: Machine, folder: Folder, clock: Clock, reporter: Reporter) -> None:
        self._job, self._machine, self._folder, self._clock, self._reporter = job, machine, folder, clock, reporter
        taps = job.student.taps if isinstance(job.student, HeadShape) else ()
        # A checkpoint has three copies of the weights, and the last stays until the next is whole.
        self._teacher = Teacher(job.target, machine, taps, folder.lessons, reserved_bytes=6 * job.student_bytes)

    def finish(self) -> dict[str, Any]:
        """Returns the score, or raises Stopped."""
        job, path, clock = self._job, self._folder.checkpoint, self._clock
        position = snapshot.read_position(path)
        answers = self._answers(position.prompts) if position else self._prepare(self._answers(None))
        held_out = [answer for answer in answers if job.settings.is_held_out(answer.number)]
        trained = [answer for answer in answers if not job.settings.is_held_out(answer.number)]
        trainee = self._trainee(trained)
        self._teacher.unload()
        optimizer = make_optimizer(trainee.weights)
        if position:
            snapshot.restore(path, optimizer)
            self._reporter.note(f"resuming at step {position.step}")
        else:
            began_s = clock.spent_s
            before = self._score(trainee.student, held_out, "scoring before training")
            left_s = clock.limit_s - clock.spent_s - (clock.spent_s - began_s)  # the last score takes as long
            position = Position(len(answers), before, left_s if job.settings.max_minutes else None)
        schedule = Schedule(job.settings, len(trained))
        self._train(trainee.student, optimizer, schedule, trained, position)

        with torch.no_grad():  # so that the score is for the weights as they are written
            for weight in trainee.weights:
                weight.copy_(weight.to(getattr(torch, trainee.dtype)))
        after = self._score(trainee.student, held_out, "scoring")
        result = {
            "kind": "head" if isinstance(job.student, HeadShape) else "draft",
            "target": job.target.name,
            "trained_prompts": len(trained),
            "trained_tokens": sum(len(answer.tokens) for answer in trained),
            "held_out_prompts": len(held_out),
            "steps": position.step,
            "epochs": position.step / schedule.epoch_steps,
            "minutes": clock.spent_s / 60,
            "before": asdict(position.before),
            "after": asdict(after),
        }
        return self._folder.publish(trainee.write, result)

    def _answers(self, count: int | None) -> list[Answer]:
        """The target's answers to the first `count` prompts, or to as many as there is time for."""
        job, clock, file = self._job, self._clock, AnswerFile(self._folder.answers)
        # Answers end out of order, and the gaps that a stop left are filled whatever the time.
        least = count or max(_LEAST_PROMPTS, max(file.answers, default=0) + 1)
        total = count or len(job.prompts)
        share = _GPU_ANSWERS_SHARE if self._machine.is_cuda else _CPU_ANSWERS_SHARE
        missing = (number for number in range(total) if number not in file.answers)
        wanted = itertools.takewhile(lambda number: number < least or clock.share < share, missing)
        if (first := next(wanted, None)) is not None:
            tell, model = self._reporter.step("answering"), self._machine.load_runner(job.target)
            prompts = ((number, job.prompts[number]) for number in itertools.chain([first], wanted))
            batch_size = _GPU_ANSWERS if self._machine.is_cuda else _CPU_ANSWERS
            for ended in generate(model, prompts, job.limits, batch_size, self._machine.free_bytes() // 2):
                for answer in ended:
                    file.add(answer)
                done = len(file.answers)
                tell(max(done / total, clock.share / share), f"{done} of {total} prompts")
                clock.tick()
        return [file.answers[number] for number in sorted(file.answers) if number < total]

    def _prepare(self, answers: list[Answer]) -> list[Answer]:
        """Makes a lesson of each answer, and returns the answers that there was time for."""
        tell = self._reporter.step("recording the target's predictions")
        for done, answer in enumerate(answers):
            if not self._teacher.has_room():
                self._reporter.note(f"the disk is nearly full, so {len(answers) - done} answers cost a pass each epoch")
                break
            if done >= _LEAST_PROMPTS and self._clock.share >= _LESSONS_SHARE and not self._teacher.has(answer):
                answers = answers[:done]
                break
            self._teacher.lesson(answer)
            tell((done + 1) / len(answers), f"{done + 1} of {len(answers)} answers")
            self._clock.tick()
        if len(answers) < len(self._job.prompts):
            self._reporter.note(f"--max-minutes leaves time for {len(answers)} of {len(self._job.prompts)} prompts")
        return answers

    def _trainee(self, trained: Sequence[Answer]) -> _Trainee:
        target, student, settings = self._job.target, self._job.student, self._job.settings
        if isinstance(student, Checkpoint):
            model, dtype = self._machine.load_module(student, "float32"), student.resolve_dtype("auto")
            write = partial(export.write_model, model, student, dtype)
            return _Trainee(ModelStudent(model), list(model.parameters()), dtype, write)
        vocabulary = draft_vocabulary((each.tokens for each in trained), target.vocab_size, settings.draft_vocab_size)
        sample = [self._teacher.lesson(answer) for answer in trained[:_SAMPLE_LESSONS]]
        head = new_head(student, self._teacher.model, vocabulary, sample, settings.seed)
        dtype = target.resolve_dtype("auto")
        return _Trainee(head, list(head.parameters()), dtype, partial(export.write_head, head, target, dtype))

    def _train(
        self,
        student: Student,
        optimizer: torch.optim.Optimizer,
        schedule: Schedule,
        answers: Sequence[Answer],
        position: Position,
    ) -> None:
        """Advances `position`, and leaves a checkpoint whether it ends or is stopped."""
        clock, tell = self._clock, self._reporter.step("training")
        save = partial(snapshot.save, self._folder.checkpoint, position, optimizer)
        saved_s, began_s, mean_loss = clock.spent_s, clock.spent_s - position.trained_s, None
        try:
            while schedule.share(position) < 1:
                batch = [self._teacher.lesson(answers[index]) for index in schedule.batch(position.step)]
                loss = train_step(student, optimizer, batch, schedule.rate(position))
                mean_loss = loss if mean_loss is None else 0.9 * mean_loss + 0.1 * loss
                position.step, position.trained_s = position.step + 1, clock.spent_s - began_s
                epochs = position.step / schedule.epoch_steps
                tell(schedule.share(position), f"step {position.step}, epoch {epochs:.1f}, loss {mean_loss:.3f}")
                clock.tick()
                if clock.spent_s - saved_s >= _CHECKPOINT_EVERY_S:
                    save()
                    saved_s = clock.spent_s
        except Stopped:
            save()
            raise
        save()

    def _score(self, student: Student, answers: Sequence[Answer], name: str) -> Agreement:
        tell = self._reporter.step(name)

        def lessons() -> Iterator[Lesson]:
            for done, answer in enumerate(answers):
                tell(done / len(answers), "")
                self._clock.tick()
                yield self._teacher.lesson(answer)

        return score(student, lessons(), DEPTH)
