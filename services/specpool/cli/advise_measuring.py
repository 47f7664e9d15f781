"""The part of `specpool advise` that runs models: the target answers the prompts, and each draft proposes tokens."""

import itertools
import logging
import random
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from specpool.cli.engine_settings import engine_settings
from specpool.cli.measuring import apart, describe, draft_settings
from specpool.client.requests import chat_request, prompt_request
from specpool.core.kv_cache import BLOCK_TOKENS
from specpool.errors import InvalidRequestError, StartupError
from specpool.gateway.admission import Admission, ModelLimits
from specpool.gateway.chat.template import ChatSettings
from specpool.gateway.defaults import Defaults
from specpool.limits import MAX_SPECULATION
from specpool.models.checkpoint import open_checkpoint
from specpool.models.emulated import is_emulated
from specpool.models.profile import Profile, StageProfile
from specpool.models.tokenizer import Tokenizer, tokenizer_mismatch
from specpool.runner.sampling import Choice
from specpool.worker.loaders import EngineSettings
from specpool.worker.setup import start_engine
from specpool_loadgen import workloads
from specpool_loadgen.advice.measurements import Answer, DraftMeasurements, Measurements
from specpool_loadgen.advice.pass_timer import PassTimer, time_side_by_side
from specpool_loadgen.advice.recorder import Prompt, Recorder
from specpool_loadgen.progress import Progress
from specpool_loadgen.prompt_files import read_prompts
from specpool_loadgen.workloads import Request

_PREVIEW_CHARACTERS = 160
_NOTES = ["Measured by `specpool advise`: pass times and acceptance.", "Assumed: the link and host bandwidths."]


class _Stage(NamedTuple):
    profile: StageProfile
    device: str
    repeats: list[StageProfile]
    disturbed: float = 0


# The answers, each draft's proposals for them, and the costs of the target and of each draft.
_Recording = tuple[list[list[int]], list[list[list[Choice]]], list[_Stage]]


def measure(args: Namespace) -> Measurements:
    if any(map(is_emulated, (args.target, *args.draft))):
        raise StartupError("an emulated device has nothing to measure; give its --profile instead")
    logging.getLogger("specpool").setLevel(logging.WARNING)  # a worker's log would break up the line of progress
    requests, target = _sample(args), open_checkpoint(args.target)
    admission = Admission(target, ChatSettings(), Defaults.of(target))
    drafts = [open_checkpoint(name) for name in args.draft]
    for name, draft in zip(args.draft, drafts, strict=True):
        if Tokenizer(draft).id != admission.tokenizer.id:
            raise tokenizer_mismatch(name, args.target)
    longest = min(args.max_model_len or target.max_length, *(each.max_length for each in (target, *drafts)))
    bounds = ModelLimits(max_model_len=longest, vocab_size=target.vocab_size)
    prompts = [_prompt(number, request, admission, bounds) for number, request in requests]

    settings = [engine_settings(args, "target", args.target), *(draft_settings(args, name) for name in args.draft)]
    on_gpu = settings[0].devices.is_cuda
    tokens, all_proposals, (own, *stages) = (_one_at_a_time if on_gpu else _side_by_side)(settings, prompts)
    answers = [
        Answer(preview=_preview(request), prompt=prompt.tokens, tokens=answer, max_tokens=prompt.params.max_tokens)
        for (_, request), prompt, answer in zip(requests, prompts, tokens, strict=True)
    ]
    measured = []
    for name, proposals, stage in zip(args.draft, all_proposals, stages, strict=True):
        pairs = list(zip(itertools.chain(*proposals), itertools.chain(*tokens), strict=True))
        profile = Profile(
            format="specpool-profile",
            version=1,
            device=own.device,
            basis="measured",
            notes=_NOTES,
            acceptance=sum(choice.token == token for choice, token in pairs) / len(pairs),
            target=own.profile,
            draft=stage.profile,
        )
        repeats = list(zip(own.repeats, stage.repeats, strict=True))
        measured.append(DraftMeasurements(model=name, profile=profile, guesses=proposals, repeats=repeats))
    return Measurements(
        format="specpool-measurements",
        version=1,
        target=args.target,
        engine=_given(args, "dtype", "quantization", "max_model_len"),
        machine=_given(args, "device", "kernels", "threads", "kv_cache_size"),
        draft_quantization=args.draft_quantization,
        tensor_parallel=args.tensor_parallel,
        disturbed=max(stage.disturbed for stage in (own, *stages)),
        answers=answers,
        drafts=measured,
    )


def _given(args: Namespace, *names: str) -> dict[str, str]:
    values = {name.replace("_", "-"): getattr(args, name) for name in names}
    return {flag: str(value) for flag, value in values.items() if value not in (None, "auto", "none")}


def _sample(args: Namespace) -> list[tuple[int, Request]]:
    """Requests, each with its number in its file. A file is often sorted by task, so its first ones would not do."""
    if args.prompts:
        every = read_prompts(Path(args.prompts))
    else:
        every = list(itertools.islice(workloads.BUILT_IN[args.workload or "chat"](args.seed), args.samples))
    firsts: dict[str, int] = {}  # only distinct prompts are simulated, so a copy would waste a sample
    for index, request in enumerate(every):
        firsts.setdefault(request.content, index)
    picks = sorted(random.Random(args.seed).sample(list(firsts.values()), min(args.samples, len(firsts))))
    options = {"temperature": args.temperature}
    requests = workloads.with_options((every[i] for i in picks), args.seed, args.max_tokens, args.ignore_eos, options)
    return [(index + 1, request) for index, request in zip(picks, requests, strict=True)]


def _prompt(number: int, request: Request, admission: Admission, bounds: ModelLimits) -> Prompt:
    try:
        if request.messages:
            sent = chat_request("", request.messages, request.options)
        else:
            sent = prompt_request("", request.prompt or "", request.options)
        admitted = admission.admit(sent, bounds)[0]
    except InvalidRequestError as error:
        raise StartupError(f"prompt {number}: {error}") from error
    return Prompt(admitted.tokens.tolist(), admitted.spec.sampling)


def _preview(request: Request) -> str:
    text = request.messages[-1]["content"] if request.messages else str(request.prompt)
    return text[:_PREVIEW_CHARACTERS] + "…" * (len(text) > _PREVIEW_CHARACTERS)


def _side_by_side(settings: list[EngineSettings], prompts: list[Prompt]) -> _Recording:
    """All stay loaded, as under `serve`, so that they can be timed in the same moments."""
    with Progress() as progress:
        target = _load("target", settings[0], prompts, progress)
        drafts = [_load("draft", each, prompts, progress) for each in settings[1:]]
        answers = target.answer(prompts, progress.step(f"answering {len(prompts)} prompts"))
        proposals = [each.propose(prompts, answers, progress.step("drafting the answers")) for each in drafts]
        engines = [each.engine for each in (target, *drafts)]
        timers = [PassTimer(e.model, min(e.status.max_batch_tokens, e.status.max_model_len)) for e in engines]
        timings = time_side_by_side(timers, progress.step("timing passes"))
    stages = []
    for engine, own, (cost, repeats, disturbed) in zip(engines, settings, timings, strict=True):
        stages.append(_Stage(*describe(engine, own, cost), [describe(engine, own, c)[0] for c in repeats], disturbed))
    return answers, proposals, stages


def _one_at_a_time(settings: list[EngineSettings], prompts: list[Prompt]) -> _Recording:
    """A GPU is not shared, so the profile from each model's start will do."""
    answers, target = apart(settings[0], _answer, settings[0], prompts)
    drafts = [apart(each, _propose, each, prompts, answers) for each in settings[1:]]
    return answers, [proposals for proposals, _ in drafts], [target, *(stage for _, stage in drafts)]


def _answer(settings: EngineSettings, prompts: list[Prompt]) -> tuple[list[list[int]], _Stage]:
    with Progress() as progress:
        recorder = _load("target", settings, prompts, progress)
        answers = recorder.answer(prompts, progress.step(f"answering {len(prompts)} prompts"))
    return answers, _Stage(*describe(recorder.engine, settings, recorder.engine.model.cost), [])


def _propose(
    settings: EngineSettings, prompts: list[Prompt], answers: list[list[int]]
) -> tuple[list[list[Choice]], _Stage]:
    with Progress() as progress:
        recorder = _load("draft", settings, prompts, progress)
        proposals = recorder.propose(prompts, answers, progress.step("drafting the answers"))
    return proposals, _Stage(*describe(recorder.engine, settings, recorder.engine.model.cost), [])


def _load(role: str, settings: EngineSettings, prompts: list[Prompt], progress: Progress) -> Recorder:
    progress.step(f"loading {settings.source}")
    on_gpu = settings.devices.is_cuda
    engine = start_engine(role, replace(settings, host_cache_bytes=0), measure_thoroughly=on_gpu)
    needed = max(len(prompt.tokens) + prompt.params.max_tokens for prompt in prompts)
    if (has := engine.model.kv_space.runs * BLOCK_TOKENS) < needed + 2 * MAX_SPECULATION:
        raise StartupError(f"{settings.source} has KV for {has} tokens, too few for {needed}; raise --kv-cache-size")
    return Recorder(engine)
