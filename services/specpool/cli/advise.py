"""`specpool advise`."""

import importlib
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from specpool.cli.outputs import Outputs
from specpool.cli.simulate_subjects import from_measurements, from_profile, is_cpu, named_profile
from specpool.errors import StartupError
from specpool_loadgen.advice.adviser import Adviser, Question
from specpool_loadgen.advice.helm import helm_values
from specpool_loadgen.advice.measurements import Measurements, read_measurements
from specpool_loadgen.advice.wording import as_json, as_text
from specpool_loadgen.arrivals import Schedule
from specpool_loadgen.pages.advice import advice_page
from specpool_loadgen.progress import Progress
from specpool_loadgen.report import Objectives
from specpool_loadgen.simulator.setup import Subject

_MOST_DEFAULT_DEVICES = 64
_LEAST_DRAFT_COST = 0.01  # the chart's


def advise(args: Namespace) -> None:
    _check(args)
    outputs = Outputs(args, "values", "save")
    measurements = read_measurements(Path(args.measurements)) if args.measurements else None
    question = _question(args, measurements.tensor_parallel if measurements else args.tensor_parallel)
    for name in args.profile:  # before minutes of measuring
        if not named_profile(name).draft:
            raise StartupError(f"the profile {name} has no draft, so there is nothing to weigh")
    if args.target:
        measurements = importlib.import_module("specpool.cli.advise_measuring").measure(args)  # which needs torch
        outputs.write("save", measurements.model_dump_json, private=True)  # it has the prompts and the answers
    subjects = _subjects(args, measurements)
    with Progress() as progress:
        advice = Adviser(subjects, question, progress).advise(measurements)

    outputs.report(as_json(advice), as_text(advice))
    on_cpu = is_cpu(advice.subject.setup.profile)
    outputs.write("values", lambda: helm_values(advice, on_cpu=on_cpu))
    outputs.write("html", lambda: advice_page(advice, shows_prompts=args.show_prompts), private=args.show_prompts)
    outputs.finish()


def _check(args: Namespace) -> None:
    if args.measurements and (args.target or args.draft or args.prompts or args.workload or args.max_tokens):
        raise StartupError("--measurements bring their own models, prompts and answers")
    if bool(args.target) != bool(args.draft) or not (args.target or args.measurements or args.profile):
        raise StartupError("give --target and at least one --draft, or else --profile or --measurements")
    if not args.target and (args.temperature or (args.dtype, args.quantization) != ("auto", "none")):
        raise StartupError("--temperature, --dtype and --quantization are for measuring, so they need --target")
    if args.measurements and args.tensor_parallel > 1:
        raise StartupError("--measurements bring their own --tensor-parallel")
    if args.save and not args.target:
        raise StartupError("--save is for what is measured, so it needs --target and --draft")
    if args.acceptance is not None and (args.target or args.measurements):
        raise StartupError("--acceptance is for profiles alone; with models, it is measured")
    if args.profile and args.draft and len(args.profile) != len(args.draft):
        raise StartupError("give one --profile for each --draft, in the same order")
    if not _LEAST_DRAFT_COST <= args.draft_cost <= 1:
        raise StartupError(f"--draft-cost must be from {_LEAST_DRAFT_COST} to 1")


def _question(args: Namespace, ranks: int) -> Question:
    objectives = Objectives(args.ttft_objective, args.tpot_objective)
    sized = objectives != Objectives()
    if sized and not (args.clients or args.rate):
        raise StartupError("an objective needs a load to be met under: give --clients or --rate")
    if not (devices := (args.budget or (_MOST_DEFAULT_DEVICES if sized else ranks)) // ranks):
        raise StartupError(f"one target takes {ranks} devices, which is more than --budget")
    load = Schedule(clients=None if args.rate else args.clients or devices, rate=args.rate, seed=args.seed)
    return Question(devices, args.draft_cost / ranks, load, objectives, ranks)


def _subjects(args: Namespace, measurements: Measurements | None) -> list[Subject]:
    if not measurements:
        subjects = [from_profile(args, name) for name in args.profile]
        if len({subject.target for subject in subjects}) > 1:
            raise StartupError("the profiles are of different targets, so their drafts cannot be compared")
        if len({subject.draft for subject in subjects}) < len(subjects):
            pairs = zip(subjects, args.profile, strict=True)
            return [replace(subject, profile_name=name) for subject, name in pairs]
        return subjects
    if args.profile and len(args.profile) != len(measurements.drafts):
        raise StartupError(f"give one --profile for each of the {len(measurements.drafts)} measured drafts, in order")
    if not args.profile:
        return [from_measurements(args, measurements, draft) for draft in measurements.drafts]
    costs = map(named_profile, args.profile)
    return [from_measurements(args, measurements, *pair) for pair in zip(measurements.drafts, costs, strict=True)]
