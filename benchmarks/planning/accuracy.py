"""The simulator, beside pools that really run. docs/performance.md gives the method.

`compare` needs only the files in --data, to which the other actions add their measurements.
"""

import argparse
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.models import DRAFT, TARGET
from harness.trials import GPU_FLAGS, pool, send, steady_from_the_start
from planning.pool_runs import Case, measure
from specpool.cli import advise_measuring
from specpool.cli.engine_settings import engine_settings
from specpool.cli.parser import build_parser
from specpool.cli.simulate_subjects import from_measurements, named_profile
from specpool.core.history import shared_length
from specpool.core.sequence import Sequence
from specpool.models.profile import StageProfile
from specpool.perf.batch_limits import BatchLimits
from specpool.perf.capacity import Split
from specpool.perf.cost import CostModel
from specpool.spec_decode.speculation import SpeculativeConfig
from specpool.worker.setup import start_engine
from specpool_loadgen import workloads
from specpool_loadgen.advice.measurements import Measurements, read_measurements
from specpool_loadgen.advice.pass_timer import PassTimer
from specpool_loadgen.arrivals import Schedule
from specpool_loadgen.progress import tell_nobody
from specpool_loadgen.report import Objectives
from specpool_loadgen.simulator.run import Simulation, simulate
from specpool_loadgen.simulator.scripts import Script, invented
from specpool_loadgen.simulator.setup import Setup

PROFILE = "rtx4090-qwen3-assumed-3ms-draft"
# Each group runs at once.
EMULATED = (
    (Case(1, 1, 4), Case(1, 3, 64), Case(0, 8, 128)),
    (Case(0, 2, 32), Case(2, 2, 128, k=4), Case(1, 7, 64, 0.9)),
    (Case(1, 1, 32, 0.4), Case(1, 2, 16, 0.9), Case(2, 6, 128, 0.8)),
    (Case(0, 4, 256, slowdown=7), Case(1, 5, 48, 0.65, 2, 7), Case(4, 4, 32, 0.8, slowdown=7)),
    (Case(1, 1, 4, slowdown=10), Case(1, 3, 64, slowdown=10)),
)
SAMPLES, ANSWER_TOKENS = 16, 48
# Clients, requests and k, on one stream of prompts. Those of the first two runs are the ones that were measured.
REAL_RUNS = ((1, 8, None), (8, 8, None), (1, 3, 0), (8, 8, 0))
# Clients, waves and k; then the sizes of the passes that are timed around each wave.
INTERLEAVED_RUNS = ((1, 16, None), (8, 2, None), (1, 4, 0), (8, 2, 0))
TIMED_SIZES = {1: (1, 2, 3, 4, 6, 8, 32), 8: (1, 4, 8, 8, 12, 16, 128)}

Row = dict[str, Any]


def real(seed: int, data: Path) -> None:
    """The pool runs straight after the measuring, since this machine's speed drifts."""
    flags = [f"--target={TARGET}", f"--draft={DRAFT}", f"--samples={SAMPLES}", f"--max-tokens={ANSWER_TOKENS}"]
    measurements = advise_measuring.measure(build_parser().parse_args(["advise", *flags, f"--seed={seed}"]))
    (data / f"cpu-measurements-{seed}.json").write_text(measurements.model_dump_json() + "\n")
    requests = workloads.with_options(workloads.chat(seed), seed, ANSWER_TOKENS, False, {})
    with pool(TARGET, DRAFT) as rig, (data / "cpu-pools.jsonl").open("a") as file:
        for clients, count, k in REAL_RUNS:
            _, result = send(rig, requests, Schedule(clients=clients, requests=count), speculation=k)
            print(json.dumps({"seed": seed, "k": k, "result": result}), file=file, flush=True)


def interleaved(seed: int, data: Path) -> None:
    """Takes the drift out: a second copy of the target has its passes timed between the pool's waves of requests."""
    args = build_parser().parse_args(["advise", "--kv-cache-size=256MiB"])
    engine = start_engine("target", engine_settings(args, "target", TARGET))
    requests = workloads.with_options(workloads.chat(seed), seed, ANSWER_TOKENS, False, {})
    with pool(TARGET, DRAFT) as rig, (data / "cpu-pools-interleaved.jsonl").open("a") as file:
        for clients, waves, k in INTERLEAVED_RUNS:
            timer, results = PassTimer(engine.model, engine.status.max_batch_tokens), []
            for wave in range(waves + 1):
                for size in TIMED_SIZES[clients]:
                    timer.time(size)
                if wave < waves:
                    results.append(send(rig, requests, Schedule(clients=clients, requests=clients), speculation=k)[1])
            row = {"seed": seed, "clients": clients, "waves": waves, "k": k, "cost": timer.cost()}
            print(json.dumps(row | {"result": together(results)}), file=file, flush=True)


def together(results: list[Row]) -> Row:
    tokens = sum(result["tokens_per_s"] * result["window_s"] for result in results)
    kept = {name: results[0].get(name) for name in ("basis", "host_cpu")}
    return kept | {"tokens_per_s": tokens / sum(result["window_s"] for result in results)}


def compare(data: Path) -> None:
    def rows(name: str) -> list[Row]:
        return [json.loads(line) for line in (data / name).read_text().splitlines()] if (data / name).exists() else []

    def show(what: str, case: object, expected: Row, got: Row) -> None:
        rate, error = got["tokens_per_s"], expected["tokens_per_s"] / got["tokens_per_s"] - 1
        figures = {got["basis"]: round(rate, 1), "error": round(error, 3), "host_cpu": round(got["host_cpu"], 2)}
        print(json.dumps({"of": what, "case": case, **figures}), flush=True)

    for row in rows("emulated-pools.jsonl"):
        show("simulate", row["case"], simulate_case(Case(**row["case"])), row["result"])
    for seed, own in itertools.groupby(rows("cpu-pools.jsonl"), key=lambda row: row["seed"]):
        path, runs = data / f"cpu-measurements-{seed}.json", list(own)
        measurements, args = read_measurements(path), build_parser().parse_args(["advise"])
        subject = from_measurements(args, measurements, measurements.drafts[0])
        scripts = subject.scripts()
        for row in runs:
            settings, speculation = row["result"]["settings"], SpeculativeConfig(row["k"])
            setup = replace(subject.setup, split=Split(1, 1), shared_device=True, speculation=speculation)
            schedule = Schedule(clients=settings["clients"], requests=settings["requests"])
            case = {"seed": seed, "clients": settings["clients"], "k": row["k"]}
            show("simulate", case, on_the_cpu(setup, scripts, schedule, measurements), row["result"])
    compare_interleaved(rows("cpu-pools-interleaved.jsonl"), data, show)


def compare_interleaved(rows: list[Row], data: Path, show: Callable[[str, object, Row, Row], None]) -> None:
    for row in rows:
        path, clients, waves = data / f"cpu-measurements-{row['seed']}.json", row["clients"], row["waves"]
        measurements, case = read_measurements(path), {name: row[name] for name in ("seed", "clients", "k")}
        profile = measurements.drafts[0].profile
        sizes = profile.target.model, profile.target.kv_bytes_per_token, profile.target.kv_cache_bytes
        profile = profile.model_copy(update={"target": StageProfile.of(*sizes, CostModel(*row["cost"]))})
        subject = from_measurements(
            build_parser().parse_args(["advise"]), measurements, measurements.drafts[0], profile
        )
        setup = replace(subject.setup, split=Split(1, 1), shared_device=True, speculation=SpeculativeConfig(row["k"]))
        # A lone client's waves are one closed loop, over which the pool learns as the real one did.
        loads = [Schedule(clients=1, requests=waves)] if clients == 1 else [Schedule(clients, requests=clients)] * waves
        scripts = subject.scripts()
        expected = together([on_the_cpu(setup, scripts, load, measurements) for load in loads])
        show("simulate, interleaved", case, expected, row["result"])


def on_the_cpu(setup: Setup, scripts: Iterator[Script], load: Schedule, measurements: Measurements) -> Row:
    """The real pool serves one run after another, so it has the chat template's first block in its prefix cache."""
    simulation, prompts = Simulation(setup, scripts, load), [answer.prompt for answer in measurements.answers]
    shared = min(shared_length(prompts[0], prompt) for prompt in prompts)
    for worker in simulation.workers:
        earlier = Sequence(prompts[0][: shared + 1], 0)
        scheduler = worker.core.scheduler
        scheduler.admit(earlier)
        earlier.computed = shared
        scheduler.blocks.cache_full_blocks(earlier)
        scheduler.remove(earlier)
    return simulation.run(Objectives(), tell_nobody).result


def simulate_case(case: Case) -> Row:
    size, tokens = GPU_FLAGS.values()
    limits, speculation = BatchLimits(size, tokens, 8 * size), SpeculativeConfig(case.k, lookup=False)
    split = Split(case.drafts, case.targets)
    setup = Setup(named_profile(PROFILE), split, limits, limits, speculation, host_speed=case.slowdown)
    schedule = Schedule(clients=case.clients, warmup_s=case.warmup_s, duration_s=case.duration_s, drain=False)
    return simulate(setup, invented(steady_from_the_start(case.clients), case.acceptance, 0), schedule).result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("emulated", "real", "interleaved", "compare"))
    parser.add_argument("numbers", type=int, nargs="*", help="the groups to run, or on the CPU the seeds")
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[1] / "data")
    args = parser.parse_args()
    args.data.mkdir(parents=True, exist_ok=True)
    if args.action == "compare":
        compare(args.data)
    elif args.action == "emulated":
        for group in args.numbers or range(len(EMULATED)):
            measure(EMULATED[group], args.data / "emulated-pools.jsonl")
    else:
        for seed in args.numbers or [0]:
            (real if args.action == "real" else interleaved)(seed, args.data)
