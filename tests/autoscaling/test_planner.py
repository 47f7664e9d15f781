"""The planner, on the 3 ms draft profile."""

import itertools
from dataclasses import replace

import pytest

from specpool.perf.batch_limits import BatchLimits
from specpool.perf.capacity import Split, predict
from specpool.perf.cost import CostModel
from specpool.perf.splits import Bounds, Budget, Objectives, Planner
from support.simulated_pool import HARDWARE, budget
from support.simulations import demand

FAST, EASY = Objectives(2, 0.014), Objectives(2, 0.05)


def plan(requests, objectives=FAST, devices=4, current=None, rate=0, **hardware):
    limits = devices if isinstance(devices, Budget) else budget(devices)
    return Planner(replace(HARDWARE, **hardware), demand(requests, rate), objectives, limits).plan(current)


def test_plain_decoding_is_predicted_from_the_profile():
    # 16 requests a target: a pass of 22.7 ms and 16 rows at 0.03 ms, and a prompt in every eighth.
    prediction = predict(HARDWARE, demand(64), Split(0, 4))
    assert 0.0231 < prediction.token_s < 0.0245
    assert 0.97 < prediction.goodput * prediction.token_s / 64 < 1  # a client also waits for its first pass


def test_drafts_get_devices_only_while_they_pay():
    good, useless = plan(64), plan(64, acceptance=0.05, current=Split(1, 3))
    assert good.split.drafts >= 1
    assert good.prediction.k >= 2
    assert (useless.split, useless.meets) == ((0, 4), False)
    assert "do not repay their devices at acceptance 0.05" in useless.reason


def test_at_saturation_targets_beat_drafts():
    roomy = replace(HARDWARE.target, limits=BatchLimits(256, 2048, 2048))
    assert plan(600, target=roomy, acceptance=0.6).split == (0, 4)


def test_a_local_draft_that_only_takes_kv_is_named():
    small = replace(HARDWARE.target, kv_tokens=4000)
    reasons = [plan(600, target=small, local_draft=HARDWARE.draft, acceptance=a).reason for a in (0.05, 0.9)]
    assert ["hold memory that could be KV" in reason for reason in reasons] == [True, False]


def test_an_easy_objective_takes_few_devices():
    easy = plan(8, EASY, devices=8)
    assert (easy.split, easy.meets) == ((0, 1), True)


def test_an_idle_pool_meets_only_objectives_that_it_has():
    assert plan(0, Objectives()).meets is None
    assert plan(0, EASY).meets is True


def test_a_cheap_slow_draft_is_given_several_replicas():
    slow = replace(HARDWARE.draft, cost=CostModel((1, 32, 128), (0.004, 0.011, 0.035)))
    assert plan(48, Objectives(), budget(4, draft_weight=0.25), draft=slow, acceptance=0.9).split.drafts >= 2


@pytest.mark.parametrize("objectives", [EASY, Objectives(token_s=0.05)])
def test_a_long_queue_behind_one_replica_asks_for_more(objectives):
    narrow = replace(HARDWARE.target, limits=BatchLimits(8, 256, 8))
    assert plan(4, objectives, target=narrow, acceptance=0.05).split == (0, 1)
    assert plan(24, objectives, target=narrow, acceptance=0.05, current=Split(0, 1)).split.targets >= 2


def test_a_smaller_pool_must_keep_up_with_the_rate_as_well_as_the_clients():
    assert plan(30, EASY, acceptance=0.05, current=Split(0, 3)).split == (0, 1)
    assert plan(30, EASY, acceptance=0.05, current=Split(0, 3), rate=2000).split.targets >= 2


def test_a_fixed_k_is_respected():
    assert plan(64, fixed_k=0).split == (0, 4)
    assert plan(16, fixed_k=2).prediction.k == 2


def test_a_split_that_is_nearly_the_best_is_kept():
    assert plan(8, acceptance=0.05, current=Split(0, 2)).split == (0, 2)
    assert plan(200, acceptance=0.05, current=Split(0, 2)).split == (0, 4)


@pytest.mark.parametrize("objectives", [FAST, EASY, Objectives()])
def test_every_plan_is_allowed_and_stands_once_it_is_in_place(objectives):
    budgets = [
        budget(1),
        budget(7, 0.3),
        Budget(8, Bounds(2, 3), Bounds(2, 3, 2)),
        Budget(5, Bounds(0, 0), Bounds(1, 9)),
    ]
    for limits, requests, acceptance in itertools.product(budgets, (0, 0.3, 5, 70, 3000), (0, 0.7, 1)):
        first = plan(requests, objectives, limits, acceptance=acceptance).split
        assert limits.allows(first)
        assert plan(requests, objectives, limits, first, acceptance=acceptance).split == first


def test_the_search_finds_what_trying_every_split_does():
    for requests, acceptance, token_ms in itertools.product((4, 40, 150), (0.5, 0.9), (14, 20, 30)):
        limits, hardware = budget(8, 0.5), replace(HARDWARE, acceptance=acceptance)
        planner = Planner(hardware, demand(requests), Objectives(2, token_ms / 1000), limits)
        splits = [s for s in itertools.starmap(Split, itertools.product(range(15), range(1, 9))) if limits.allows(s)]
        found = planner.plan()
        if meeting := [split for split in splits if planner.meets(split)]:
            assert limits.cost(found.split) == min(map(limits.cost, meeting))
        else:
            assert found.prediction.goodput >= 0.99 * max(
                predict(hardware, demand(requests), s).goodput for s in splits
            )


def test_a_small_split_is_found_though_more_targets_would_miss_the_objective():
    planner = Planner(replace(HARDWARE, acceptance=0.9), demand(16), Objectives(2, 0.0152), budget(8))
    assert not planner.meets(Split(1, 4))
    assert planner.plan().split == (1, 2)
