"""The operator where devices are scarce, rollouts fail, or nobody calls, on a simulated pool."""

import math
from dataclasses import replace

import pytest

from specpool.perf.capacity import Split
from specpool.v1.gateway_pb2 import PoolStatus
from specpool_operator.autoscaler import Autoscaler
from specpool_operator.conditions import reason_of
from specpool_operator.pods import Pod, Pool, Pools
from specpool_operator.scarcity import Scarcity
from support.simulated_pool import World, budget, policy

USELESS = 0.05


def readiness(world):
    return reason_of(world.resource_status(), "Ready")


def pending(world):
    return sum(worker.pending for worker in world.workers)


def test_pending_replicas_are_given_back_and_asked_for_again():
    world = World(policy(8, scheduling_timeout_s=60), Split(0, 1), clients=256, acceptance=USELESS, room=3)
    world.run(60)
    assert pending(world) == 5
    decision = world.run(60)
    assert (decision.replicas, pending(world)) == ((0, 3), 0)
    assert decision.plan and "no room for more" in decision.reason
    blocked = sum(bool(world.run(1) and pending(world)) for _ in range(600))
    assert 120 < blocked < 240
    world.room = math.inf
    assert world.run(200).replicas == (0, 8)


def test_it_finds_the_best_split_of_the_devices_that_are_left():
    world = World(policy(6, scheduling_timeout_s=300), Split(3, 3), clients=64, room=5)
    world.run(400)
    alone = World(policy(5), clients=64)
    assert world.pools().at_rest(alone.run(200).goal)


def test_a_target_that_finds_no_room_gets_a_drafts_device():
    world = World(policy(2, scheduling_timeout_s=30), Split(0, 0), has_gateway=False, room=1)
    world.scale(Split(1, 1))
    world.run(20)
    assert readiness(world) == "Starting"
    world.run(60)
    assert world.pools().at_rest(Split(0, 1))


def test_the_minimum_stays_pending_and_says_so():
    world = World(policy(scheduling_timeout_s=30), Split(0, 0), clients=8, room=0)
    assert (world.run(100).replicas, readiness(world)) == ((0, 1), "Unschedulable")
    world.room = 4
    world.run(30)
    assert readiness(world) == "Serving"


def test_a_pool_whose_every_target_crashes_says_so():
    world = World(policy(), Split(0, 1))
    (target,) = world.serving("target")
    target.ready_s, target.crashing = math.inf, True
    world.run(20)
    assert readiness(world) == "PodsFailing"
    target.ready_s, target.crashing = 0, False
    world.run(20)
    assert readiness(world) == "Serving"


def stranded(needs, **more):
    pods = (
        *(Pod(f"old{i}", needs="old") for i in range(3)),
        Pod("new", False, unschedulable=True, age_s=999, needs=needs),
    )
    return Pool(4, pods, **more)


@pytest.mark.parametrize(("needs", "replicas"), [("old", 3), ("a mistyped node selector", 4)])
def test_a_rollout_gets_its_room_back_unless_the_edit_is_what_has_none(needs, replicas):
    pools = Pools(Pool(), stranded(needs, rolling=True))
    assert Autoscaler().step(0, policy(), pools, "no gateway").replicas == (0, replicas)


def test_only_the_role_whose_kind_of_device_is_short_is_capped():
    scarcity = Scarcity()
    assert scarcity.watch(0, Pools(Pool(device="small"), stranded("old", device="large")), budget(8), 60) == (0, 3)
    narrowed = scarcity.narrow(budget(8))
    assert narrowed.allows(Split(5, 3)) and not narrowed.allows(Split(0, 4))


def test_replicas_that_a_quota_refuses_are_given_back():
    pools = Pools(Pool(), Pool(4, (Pod("only"),), refused_s=301))
    assert Autoscaler().step(0, policy(), pools, "no gateway").replicas == (0, 1)


@pytest.mark.parametrize("role", ["draft", "target"])
def test_a_stuck_rollout_lets_the_targets_grow_and_takes_no_old_pod_away(role):
    world = World(policy(8, token_ms=40), Split(2, 2), clients=200, rolling=role)
    broken = world.serving(role)[0]
    broken.ready_s, broken.crashing = math.inf, True
    grown = world.run(150).replicas
    assert grown.targets > 2
    assert readiness(world) == "RolloutStuck"
    world.clients = 1
    assert getattr(world.run(300).replicas, f"{role}s") == getattr(grown, f"{role}s")


def test_it_holds_while_the_targets_roll_out():
    world = World(policy(8), Split(0, 2), clients=200, rolling="target")
    assert (world.run(100).state, world.goals) == ("RollingOut", [(0, 2)])


def test_an_idle_pool_scales_to_zero_and_the_first_request_wakes_it():
    world = World(policy(scales_to_zero=True), clients=4, load_s=200)
    world.run(100)
    world.clients = world.requests = 0
    assert world.run(55).replicas.targets
    assert (world.run(20).replicas, readiness(world)) == ((0, 0), "ScaledToZero")
    world.autoscaler = Autoscaler(Split(0, 0))
    assert world.run(500).replicas == (0, 0)

    world.clients = 1
    assert (world.run(5).replicas, world.decisions[-1].state, readiness(world)) == ((0, 1), "Waking", "Starting")
    world.clients = world.requests = 0  # the caller gives up
    assert world.run(240).replicas == (0, 1)
    assert world.run(60).replicas == (0, 0)


def test_requests_that_come_and_go_between_two_looks_keep_it_awake():
    world = World(policy(scales_to_zero=True), Split(0, 1), rate=0.1)
    world.run(600)
    assert world.goals == [(0, 1)]


def test_without_a_gateway_it_neither_sleeps_nor_wakes_and_is_not_ready():
    for start in (Split(0, 0), Split(0, 1)):
        world = World(policy(scales_to_zero=True), start, has_gateway=False)
        assert (world.run(300).replicas, readiness(world)) == (start, "MetricsMissing")


def test_raising_the_minimum_wakes_it():
    world = World(policy(scales_to_zero=True), Split(0, 0))
    world.run(10)
    world.policy = replace(world.policy, scales_to_zero=False)
    assert world.run(5).replicas == (0, 1)


def test_a_gateway_that_has_lost_redis_is_not_taken_for_an_idle_pool():
    autoscaler, pools = Autoscaler(), Pools(Pool(), Pool(1, (Pod("serving"),)))
    steps = [autoscaler.step(now_s, policy(scales_to_zero=True), pools, PoolStatus()) for now_s in range(0, 600, 5)]
    assert {step.replicas for step in steps} == {(0, 1)}
