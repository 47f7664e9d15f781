"""Dividing one budget. tests/cluster has the ledger and the gates at work."""

import random
from dataclasses import replace

import pytest

from specpool.perf.capacity import Split
from specpool_operator.autoscaler import Autoscaler
from specpool_operator.pods import Pod, Pool, Pools, next_to_start
from specpool_operator.shares import Claim, allowance, room, shares
from specpool_operator.status import split_of
from support.simulated_pool import World, budget, policy


def claim(name, needs, held=0, least=1, wants=None, step=1):
    return Claim(name, held, least, needs, needs if wants is None else wants, step)


@pytest.mark.parametrize(
    ("devices", "claims", "expected"),
    [
        pytest.param(8, [claim("a", 2), claim("b", 3)], (2, 3), id="enough for all"),
        pytest.param(8, [claim("a", 8), claim("b", 5)], (4, 4), id="each can have an equal part"),
        pytest.param(12, [claim("a", 12), claim("b", 6), claim("c", 1)], (7, 4, 1), id="the rest in proportion"),
        pytest.param(4, [claim("a", 1, 3, wants=3), claim("b", 2)], (2, 2), id="needs come before wants"),
        pytest.param(3, [claim("a", 3), claim("b", 3, held=2)], (1, 2), id="a tie moves nothing"),
        pytest.param(4, [claim("a", 4, 4), claim("b", 0, least=0)], (4, 0), id="a pool at zero takes nothing"),
        pytest.param(1, [claim("a", 1), claim("b", 1, held=1)], (0, 1), id="a minimum is not taken for another"),
        pytest.param(5, [claim("a", 4, least=2, step=2), claim("b", 5)], (2, 3), id="whole targets"),
        pytest.param(4, [claim("a", 1.25), claim("b", 4)], (1.25, 2), id="a cheap draft"),
    ],
)
def test_shares(devices, claims, expected):
    assert tuple(shares(devices, claims).values()) == expected
    assert shares(devices, claims[::-1]) == shares(devices, claims)


def test_no_order_of_claims_and_starts_exceeds_the_budget_and_every_share_arrives():
    chance = random.Random(1)
    for _ in range(40):
        devices = chance.randint(3, 9)
        claims = {name: claim(name, 1, step=1) for name in "abc"}
        for turn in range(90):
            own = claims[name := chance.choice("abc") if turn < 50 else "abc"[turn % 3]]
            if turn < 50 and chance.random() < 0.3:
                own = replace(own, needs=(needs := chance.randint(1, devices)), wants=needs)
            everyone = list((claims | {name: own}).values())
            aim = min(own.wants, allowance(devices, everyone, name))
            held = own.held - 1 if own.held > aim else max(min(aim, room(devices, everyone, name)), own.held)
            claims[name] = replace(own, held=held)
            assert sum(each.held for each in claims.values()) <= devices
        assert {name: each.held for name, each in claims.items()} == shares(devices, list(claims.values()))


def test_gates_are_lifted_for_targets_first_and_beside_pods_that_are_still_ending():
    gated = [Pod(name, ready=False, gated=True) for name in ("draft", "first", "second")]
    pools = Pools(Pool(1, (gated[0],)), Pool(2, (Pod("old", terminating=True), *gated[1:])))
    limits = budget(draft_weight=0.5)
    assert next_to_start(pools, Split(1, 2), limits, 2) == ([("target", "first")], 2)
    assert next_to_start(pools, Split(1, 2), limits, 2.5) == ([("target", "first"), ("draft", "draft")], 2.5)
    assert next_to_start(pools, Split(1, 1), limits, 9) == ([("draft", "draft")], 1.5)


def trade(worlds, devices, seconds):
    for _ in range(seconds // 5):
        claims = [replace(world.run(5).claim, name=name) for name, world in worlds.items()]
        for name, world in worlds.items():
            world.allowance = allowance(devices, claims, name)
    return [world.decisions[-1].replicas for world in worlds.values()]


def test_devices_follow_the_load_without_waiting_for_the_window_of_the_pool_that_has_them():
    own = policy(5, token_ms=30, scale_down_s=3600)
    a, b = (World(own, Split(0, 1), clients=clients, acceptance=0.05) for clients in (110, 4))
    assert trade({"a": a, "b": b}, 5, 200) == [(0, 4), (0, 1)]
    a.clients, b.clients = 4, 110
    assert trade({"a": a, "b": b}, 5, 100) == [(0, 1), (0, 4)]
    assert b.decisions[-1].plan.meets


def test_a_pool_with_good_drafts_needs_less_and_a_starved_one_plans_within_its_share():
    good, bad = (World(policy(8, token_ms=18), clients=16, acceptance=acceptance) for acceptance in (0.9, 0.05))
    with_drafts, without = trade({"good": good, "bad": bad}, 8, 400)
    assert with_drafts.drafts and good.decisions[-1].plan.meets
    assert without == (0, 8 - sum(with_drafts))
    assert "within its share" in bad.decisions[-1].reason
    assert bad.decisions[-1].claim.needs == 8


def test_a_member_that_loses_a_pod_keeps_its_share_in_a_tie():
    claims = [replace(claim(name, 3, held=1), share=share) for name, share in (("a", 1), ("b", 2))]
    assert shares(3, claims) == {"a": 1, "b": 2}


def test_a_rollouts_replicas_are_not_up_for_others_and_old_pods_count_at_their_own_size():
    pools = Pools(Pool(), Pool(3, (Pod("old", size=2), Pod("old too", size=2), Pod("new", False, gated=True)), True))
    own = Autoscaler().step(0, policy(8), pools, "no gateway").claim
    assert (own.least, own.held) == (3, 4)


def test_a_starved_member_keeps_its_need_through_a_lull_and_through_a_new_leader():
    world = World(policy(8, token_ms=30, scale_up_s=60), Split(0, 1), clients=200, acceptance=0.05, allowance=3)
    before = world.run(200)
    assert (before.replicas, before.claim.needs > 3) == ((0, 3), True)
    world.clients = 1
    world.run(20)
    world.clients, world.autoscaler = 200, Autoscaler(split_of({"status": world.resource_status()}, "wanted"))
    world.run(100)
    assert {(each.replicas, each.claim.needs) for each in world.decisions[40:]} == {((0, 3), before.claim.needs)}


def test_a_member_that_is_short_uses_its_whole_share_even_if_one_reading_asks_for_less():
    world = World(policy(8, token_ms=30, scale_up_s=60), Split(0, 1), clients=200, acceptance=0.05)
    assert world.run(200).replicas.targets > 4
    world.clients = 20
    world.run(20)
    world.allowance = 4
    assert world.run(10).replicas == (0, 4)
