"""The simulator, against arithmetic and against pools that really ran."""

import json
import math
import random
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest

from specpool.cli.main import main
from specpool.cli.simulate_subjects import named_profile
from specpool.perf.batch_limits import BatchLimits
from specpool.perf.capacity import Split
from specpool.perf.rounds import tokens_per_round
from specpool.runner.sampling import Choice
from specpool.spec_decode.speculation import SpeculativeConfig
from specpool_loadgen import workloads
from specpool_loadgen.arrivals import Schedule
from specpool_loadgen.baselines import Restless
from specpool_loadgen.progress import tell_nobody
from specpool_loadgen.report import Objectives
from specpool_loadgen.simulator.overheads import FREE
from specpool_loadgen.simulator.run import Simulation, simulate
from specpool_loadgen.simulator.scripts import Script, afresh, invented, staggered
from specpool_loadgen.simulator.setup import Setup

NAME = "rtx4090-qwen3-assumed-3ms-draft"
LIMITS = BatchLimits(256, 2048, 2048)
BASE = Setup(named_profile(NAME), Split(1, 1), LIMITS, LIMITS)
IDEAL = {"link_bytes_per_s": math.inf, "overheads": FREE}
RECORDED = Path(__file__).parents[2] / "benchmarks/data/emulated-pools.jsonl"


def setup(drafts, targets, k=None, **changes):
    return replace(BASE, split=Split(drafts, targets), speculation=SpeculativeConfig(k, lookup=False), **changes)


def run(own, clients, requests=None, acceptance=0.73, workload="paper"):
    scripts = invented(workloads.BUILT_IN[workload](0), acceptance, 0)
    return simulate(own, scripts, Schedule(clients=clients, requests=requests or 2 * clients))


def test_a_lone_plain_request_takes_what_the_profile_says():
    result = run(setup(0, 1, **IDEAL), 1).result
    assert result["tpot_ms"]["p50"] == pytest.approx(22.65 + 0.03, rel=1e-3)
    assert 23.7 < result["ttft_ms"]["p50"] < 31.9
    # The host's work is hidden behind the passes, unless each has to wait for a turn on the device.
    hidden, bare = (run(setup(0, 1, shared_device=shared), 1).result["tpot_ms"]["p50"] for shared in (False, True))
    assert hidden == pytest.approx(result["tpot_ms"]["p50"], rel=1e-3)
    assert bare > 23


def test_a_fixed_k_yields_the_tokens_that_acceptance_predicts():
    result = run(setup(1, 1, k=4, **IDEAL), 1, requests=40).result
    round_ms = 4 * 3.0 + 22.65 + 5 * 0.03
    assert result["tokens_per_s"] == pytest.approx(1000 * tokens_per_round(0.73, 4) / round_ms, rel=0.05)


def test_a_proposers_acceptance_leaves_out_the_tokens_after_a_rejection():
    simulation = Simulation(setup(1, 1, k=4), invented(workloads.paper(0), 0.73, 0), Schedule(clients=8, requests=8))
    simulation.run(Objectives(), tell_nobody)
    (target,) = (worker for worker in simulation.workers if worker.role == "target")
    model, *_ = target.core.snapshot().proposers
    assert model.acceptance == pytest.approx(0.73, abs=0.07)
    assert model.accepted_tokens / model.drafted_tokens < 0.6


def test_the_controller_drafts_only_when_it_pays():
    good, useless = (run(setup(1, 1), 2, 8, acceptance).result for acceptance in (0.9, 0.02))
    plain = run(setup(0, 1), 2, 8).result["tokens_per_s"]
    assert good["tokens_per_s"] > 2 * plain
    assert useless["tokens_per_s"] == pytest.approx(plain, rel=0.04)


def test_workers_on_one_device_never_run_at_once():
    def overlaps(shared):
        spans = sorted(run(setup(1, 1, k=3, shared_device=shared), 6).timeline.spans, key=lambda span: span.start_s)
        return sum(later.start_s < earlier.end_s for earlier, later in pairwise(spans))

    assert overlaps(shared=True) == 0 < overlaps(shared=False)


@pytest.mark.parametrize(
    "own",
    [
        setup(0, 1, k=1, local_drafts=True, local_kv_ratio=0.1),
        setup(1, 1, k=1, shared_device=True, draft_limits=BatchLimits(8, 2048, 8)),
        setup(1, 1, k=2, draft_limits=BatchLimits(8, 2048, 8)),
    ],
    ids=["a local draft's KV", "the places of a draft on the same device", "a remote draft's places"],
)
def test_nobody_waits_for_a_draft_worker_that_is_full(own):
    def result(draft_wait_s):
        return run(replace(own, speculation=replace(own.speculation, draft_wait_s=draft_wait_s)), 32).result

    usual, patient = result(0.5), result(100)
    assert patient["latency_ms"] == usual["latency_ms"]
    assert usual["pools"]["target"]["accepted_tokens"] > 500


def test_a_draft_on_the_targets_device_does_not_hold_up_a_first_token():
    in_chunks = {"target_limits": BatchLimits(8, 32, 8), **IDEAL}
    plain, local = (run(setup(0, 1, local_drafts=each, **in_chunks), 1, 6, 0.9).result for each in (False, True))
    assert local["ttft_ms"]["p50"] == pytest.approx(plain["ttft_ms"]["p50"], rel=0.01)
    assert local["tokens_per_s"] > 1.5 * plain["tokens_per_s"]


def test_links_matter_once_requests_move():
    slow, fast = (run(setup(0, 2, policy=Restless(), link_bytes_per_s=gbps / 8e-9), 24, 24) for gbps in (1, 400))
    assert slow.result["pools"]["target"]["kv_bytes_received"] > 0
    assert fast.result["tokens_per_s"] > 1.05 * slow.result["tokens_per_s"]
    pulls = [span for span in slow.timeline.spans if span.kind == "kv-in"]
    blocks = int(pulls[0].note.split()[0])
    assert pulls[0].end_s - pulls[0].start_s == pytest.approx(blocks * 16 * 147456 / 0.125e9)


def test_a_slow_redis_holds_up_first_tokens_and_no_others():
    slow = BASE.overheads._replace(redis_call_s=0.02)
    usual, held_up = (run(setup(0, 4, overheads=overheads), 8, 8).result for overheads in (BASE.overheads, slow))
    assert held_up["redis_busy"] > 0.4 > 0.02 > usual["redis_busy"]
    assert held_up["ttft_ms"]["p50"] > usual["ttft_ms"]["p50"] + 40
    assert held_up["tpot_ms"]["p50"] == pytest.approx(usual["tpot_ms"]["p50"], rel=0.03)


def test_a_slow_gateway_caps_the_pool_and_a_second_doubles_it():
    slow = BASE.overheads._replace(gateway_commit_s=0.004, message_s=0)
    one, two = (run(setup(0, 1, overheads=slow, gateways=count), 16, 16).result for count in (1, 2))
    assert one["gateways_busy"] > 0.95
    assert (one["tokens_per_s"], two["tokens_per_s"]) == pytest.approx((250, 500), rel=0.06)


def test_lookups_find_repeats_in_recorded_text():
    def speed(answer):
        script = Script([7] * 20, answer, [Choice(0, 0.5, -1, 0)] * 120, 120)
        own = replace(BASE, split=Split(0, 1), speculation=SpeculativeConfig())
        return simulate(own, afresh([script], 0), Schedule(clients=1, requests=6)).result["tokens_per_s"]

    # The second would be quick too, if a sample's repeats were not told apart.
    assert speed([1, 2, 3, 4, 5] * 24) > 3 * 44 > 44 > speed(list(range(100, 220)))


@pytest.mark.parametrize("seed", range(12))
def test_every_request_ends_and_every_block_comes_back(seed):
    chance = random.Random(seed)
    small = BASE.profile.target.model_copy(update={"kv_cache_bytes": 147456 * chance.choice([700, 3000])})
    own = setup(
        chance.choice([0, 1, 3]),
        chance.choice([1, 2, 10]),
        k=chance.choice([None, None, 5]),
        profile=BASE.profile.model_copy(update={"target": small}),
        shared_device=seed % 4 == 1,
        target_limits=BatchLimits(chance.choice([2, 32]), chance.choice([48, 256]), 16),
        **({"policy": Restless()} if seed % 4 == 2 else {}),
    )
    requests = workloads.BUILT_IN[chance.choice(["uneven", "shared-prefix"])](seed)
    scripts = list(zip(range(16), invented(requests, 0.7, seed), strict=False))
    load = Schedule(requests=16, seed=seed, **chance.choice([{"clients": 12}, {"rate": 20, "burstiness": 3}]))
    simulation = Simulation(replace(own, **IDEAL) if seed % 3 == 0 else own, (each for _, each in scripts), load)
    result = simulation.run(Objectives(), tell_nobody).result
    assert result["completed"] == 16
    assert result["tokens_per_s"] * result["window_s"] == pytest.approx(sum(len(each.answer) for _, each in scripts))
    for worker in simulation.workers:
        scheduler = worker.core.scheduler
        assert len(scheduler.resident) <= 2  # the last to end may not have been heard of yet
        scheduler.blocks.audit(scheduler.resident)


@pytest.mark.parametrize("line", [3, 4, 10])
def test_it_stays_close_to_emulated_pools_that_were_recorded(line):
    row = json.loads(RECORDED.read_text().splitlines()[line])
    case = row["case"]
    own = setup(case["drafts"], case["targets"], case["k"], host_speed=case["slowdown"])
    scripts = staggered(invented(workloads.paper(0), case["acceptance"], 0), case["clients"])
    result = simulate(own, scripts, Schedule(case["clients"], warmup_s=3, duration_s=3, drain=False)).result
    assert result["tokens_per_s"] == pytest.approx(row["result"]["tokens_per_s"], rel=0.1)


def test_a_seed_decides_the_result_in_any_process_and_torch_is_not_needed():
    def printed(seed, hash_seed):
        words = [
            "simulate",
            f"--profile={NAME}",
            "--targets=9",
            "--clients=12",
            "--requests=12",
            f"--seed={seed}",
            "--json",
        ]
        absent = dict.fromkeys(("torch", "transformers", "tokenizers", "llguidance", "redis", "prometheus_client"))
        code = f"import sys; sys.modules |= {absent}; from specpool.cli.main import main; sys.exit(main({words}))"
        environment = {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": ":".join(sys.path)}
        done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, check=True)
        return json.loads(done.stdout)["runs"][0]["latency_ms"]

    assert printed(1, "1") == printed(1, "2") != printed(2, "1")


def test_a_budget_is_split_by_the_planner(capsys):
    flags = ["simulate", f"--profile={NAME}", "--budget=4", "--clients=8", "--requests=8", "--json"]
    for acceptance, drafts in ((0.9, True), (0.1, False)):
        assert main([*flags, f"--acceptance={acceptance}"]) == 0
        (result,) = json.loads(capsys.readouterr().out)["runs"]
        assert (result["drafts"] > 0, result["drafts"] + result["targets"], result["basis"]) == (drafts, 4, "simulated")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--profile=nothing"], "unknown profile"),
        ([f"--measurements={RECORDED}"], "not valid JSON"),
        ([f"--profile={NAME}", "--budget=2", "--targets=1"], "leaves the split to the planner"),
        ([f"--profile={NAME}", "--max-tokens=99999"], "a worker has KV for"),
        ([f"--profile={NAME}", "--ideal", "--link-gbps=1"], "ideal links"),
        ([f"--profile={NAME}", "--local-drafts", "--shared-device"], "does not go with --shared-device"),
        ([f"--profile={NAME}", "--warmup=500"], "before --warmup"),
        ([f"--profile={NAME}", "--html=/no/such/folder/a.html"], "cannot write"),
    ],
)
def test_a_simulation_that_cannot_work_says_why(flags, cause, capsys):
    assert main(["simulate", *flags]) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]
