"""The operator's decisions over time, on a simulated pool."""

import itertools

import pytest

from specpool.perf.capacity import Demand, Split
from specpool.perf.splits import Objectives
from specpool_operator.autoscaler import Autoscaler
from specpool_operator.pods import Pod, Pool, Pools, next_step
from specpool_operator.trend import Trend
from support.simulated_pool import World, budget, policy

GOOD, USELESS = 0.85, 0.05


def test_the_split_follows_acceptance_down_and_back_within_the_budget():
    world = World(policy(), clients=64)
    first = world.run(100).goal
    assert first.drafts >= 1
    world.acceptance = USELESS
    assert world.run(100).goal == (0, 4)
    world.acceptance = GOOD
    assert world.run(500).goal == first
    assert world.goals == [(1, 1), first, (0, 4), first]
    assert max(map(sum, world.occupied)) == 4


@pytest.mark.parametrize(("devices", "load_s"), [(4, 5), (4, 90), (2, 20), (8, 20)])
def test_probes_take_at_most_a_twentieth_and_back_off(devices, load_s):
    world = World(policy(devices), Split(0, 1), clients=32 * devices, acceptance=USELESS, load_s=load_s)
    while not world.pools().at_rest(Split(0, devices)):
        world.run(1)
    borrowed, starts_s = 0, []
    for second in range(1, 800 * (load_s + 10) // devices):
        before, decision, pools = world.decisions[-1:], world.run(1), world.pools()
        borrowed += devices - len(pools.target.ready)
        assert borrowed <= 0.05 * sum(map(sum, world.occupied)) + 2 * load_s + 20
        if decision.state == "Probing" and before[0].state != "Probing":
            starts_s.append(second)
        if pools.at_rest(decision.goal):
            assert borrowed <= 0.05 * sum(map(sum, world.occupied))
        if len(starts_s) == 2 and pools.at_rest(decision.goal):
            break
    assert world.goals == [(0, 1), (0, devices)]
    assert len(starts_s) == 2
    assert starts_s[1] - starts_s[0] > 1.5 * starts_s[0]


def test_local_drafts_take_no_device_and_need_no_probe():
    world = World(policy(), Split(0, 4), clients=32, has_local_drafts=True)
    decision = world.run(100)
    status = world.resource_status()
    assert (status["layout"], status["acceptance"], decision.reading.steady.drafts) == ("co-located", GOOD, 0)
    world.acceptance = USELESS
    assert world.run(1500).plan.prediction.layout == "plain"
    world.acceptance = GOOD
    assert world.run(20).plan.prediction.layout == "co-located"
    assert {drafts for drafts, _ in world.occupied} == {0}


def test_beside_local_drafts_the_split_still_follows_acceptance():
    limits = budget(2.25, draft_weight=0.25)
    world = World(policy(budget=limits), Split(0, 2), clients=128, has_local_drafts=True)
    assert world.run(100).goal == (1, 2)
    assert world.decisions[-1].plan.prediction.layout == "pooled"
    world.acceptance = USELESS
    assert world.run(200).goal == (0, 2)
    world.acceptance = GOOD
    assert world.run(100).goal == (1, 2)
    assert all(decision.state != "Probing" for decision in world.decisions)


def test_a_probe_whose_draft_never_loads_gives_the_device_back():
    world = World(policy(), Split(0, 4), clients=64, load_s=10)
    assert any(world.run(1).state == "Probing" for _ in range(2000))
    assert any(world.run(1).replicas.drafts for _ in range(20))
    world.workers[-1].ready_s = 1e9
    world.run(900)
    assert world.pools().at_rest(Split(0, 4))


def test_an_outage_is_not_taken_for_the_time_that_old_pods_took_to_load():
    world = World(policy(), Split(0, 1), clients=64, acceptance=USELESS)
    before_s = world.run(100).next_probe_s
    for worker in world.workers:
        worker.made_s -= 3 * 86_400
    for worker in world.workers[1:]:
        worker.ready_s = world.now_s + 20
    assert 0 < world.run(60).next_probe_s < before_s


def test_a_draft_that_never_starts_does_not_hold_the_targets_back():
    world = World(policy(8, token_ms=40), clients=200)
    world.workers[0].ready_s = 1e9
    assert world.run(100).goal.targets >= 4


def test_a_target_that_never_starts_is_named_and_does_not_stop_probes():
    world = World(policy(), Split(0, 4), clients=64)
    world.workers[0].ready_s = 1e9
    assert world.run(800).next_probe_s is None
    world.run(700)
    assert any("1 of the pods will not start" in decision.reason for decision in world.decisions)
    assert any(decision.state == "Probing" for decision in world.decisions)


def test_nothing_is_probed_where_no_draft_could_help():
    world = World(policy(token_ms=50), clients=4, acceptance=USELESS)
    assert world.run(1500).goal == (0, 1)
    assert all(decision.state != "Probing" for decision in world.decisions)


def test_drafts_that_were_good_come_back_with_the_load_without_a_probe():
    world = World(policy(), clients=64)
    busy = world.run(100).goal
    world.clients = world.requests = 0
    assert world.run(160).goal == (0, 1)  # perhaps in two steps, each with its stabilization window
    world.clients = 64
    assert world.run(40).goal.drafts == busy.drafts > 0
    assert world.run(60).goal == busy
    assert all(decision.state != "Probing" for decision in world.decisions)


def test_without_metrics_it_holds_and_says_why():
    world = World(policy(), Split(1, 3), has_gateway=False)
    decision = world.run(300)
    assert (decision.state, decision.replicas, decision.plan) == ("MetricsMissing", (1, 3), None)
    assert "no metrics from the gateway" in decision.reason


def test_a_stale_pod_makes_it_hold_rather_than_shrink():
    world = World(policy(), Split(1, 3), clients=64)
    world.run(30)
    for worker in world.serving("target")[:2]:
        worker.frozen = True
    decision = world.run(300)
    assert decision.state == "MetricsStale"
    assert world.serving("target")[0].status.instance in decision.reason
    assert world.goals == [(1, 3)]


def test_a_counter_reset_changes_nothing():
    world = World(policy(8, token_ms=30), Split(0, 2), rate=15, acceptance=USELESS)
    steady = world.run(201)
    for worker in world.serving("target") * 3:
        status = worker.status
        status.uptime_s = status.generated_tokens = status.prefill_tokens = status.started_requests = 0
        status.finished_tokens = status.finished_requests = 0
        decision = world.run(10)
        assert decision.goal == steady.goal
        assert decision.reading.goodput == pytest.approx(steady.reading.goodput, rel=0.05)


def test_pods_that_take_minutes_to_load_cause_no_compounding():
    world = World(policy(32, token_ms=30), Split(0, 1), rate=25, acceptance=USELESS, load_s=300)
    world.run(300)
    assert world.requests > 3000, "the queue should have grown"
    assert len(world.goals) == 2
    assert world.decisions[-1].state == "Loading"


def test_a_rate_that_the_loading_pods_could_not_serve_does_ask_for_more():
    world = World(policy(32, token_ms=30, first_token_s=60), Split(0, 1), rate=15, acceptance=USELESS, load_s=300)
    first = world.run(100).goal
    world.rate = 200
    assert world.run(100).goal.targets > 2 * first.targets


@pytest.mark.parametrize("rate", [3, 14, 30])
def test_a_steady_rate_comes_to_rest(rate):
    """Requests come in lumps here, a second apart, which the planner's model knows nothing of."""
    world = World(policy(8, token_ms=26), rate=rate, interval_s=10)
    world.run(500)
    goals = world.goals
    world.run(700)
    assert world.goals == goals
    assert world.requests < 10 * rate


def test_a_short_burst_changes_nothing():
    world = World(policy(token_ms=30, scale_up_s=30), Split(0, 1), clients=4)
    world.run(50)
    world.clients = 300
    assert world.run(12).state == "Stabilizing"
    world.clients = 4
    world.run(100)
    assert world.goals == [(0, 1)]


def test_recommending_leaves_the_replicas_alone():
    world = World(policy(acts=False), clients=64, acceptance=USELESS)
    assert world.run(1000).goal == (0, 4)
    assert set(world.occupied) == {(1, 1)}


def test_a_lowered_budget_is_obeyed_at_once_even_without_metrics():
    world = World(policy(2), Split(2, 3), has_gateway=False)
    assert world.run(1).replicas == (0, 2)


def test_scaling_by_hand_stands_while_it_holds():
    world = World(policy(), has_gateway=False)
    world.run(5)
    world.scale(Split(1, 3))
    assert world.run(60).replicas == (1, 3)


def test_a_new_leader_finishes_a_changeover():
    world = World(policy(), Split(0, 3), has_gateway=False, autoscaler=Autoscaler(Split(0, 4)))
    assert world.run(1).replicas == (0, 4)


def pool(*states):
    pods = [Pod(f"pod{i}", s in "rt", s == "t", s == "u") for i, s in enumerate("".join(states))]
    return Pool(sum(not pod.terminating for pod in pods), tuple(pods))


# Pods are ready, loading, terminating or unschedulable.
@pytest.mark.parametrize(
    ("drafts", "targets", "goal", "devices", "expected"),
    [
        ("r", "rrr", (0, 4), 4, (0, 3)),
        ("t", "rrr", (0, 4), 4, (0, 3)),
        ("", "rrr", (0, 4), 4, (0, 4)),
        ("", "rrr", (1, 2), 8, (1, 3)),
        ("l", "rrr", (1, 2), 8, (1, 3)),
        ("u", "rrr", (1, 2), 8, (1, 2)),
        ("r", "rrr", (1, 2), 8, (1, 2)),
        ("", "rtt", (1, 3), 4, (0, 2)),
    ],
)
def test_a_changeover_takes_a_device_only_when_it_is_free(drafts, targets, goal, devices, expected):
    assert next_step(Pools(pool(drafts), pool(targets)), Split(*goal), budget(devices)) == expected


def test_every_changeover_arrives_and_stays_within_a_weighted_budget():
    limits = budget(4, draft_weight=0.4)
    splits = [s for s in itertools.starmap(Split, itertools.product(range(8), range(1, 5))) if limits.allows(s)]
    for start, goal in itertools.product(splits, splits):
        world = World(
            policy(budget=limits),
            start,
            has_gateway=False,
            autoscaler=Autoscaler(goal),
            load_s=2,
            drain_s=2,
            interval_s=1,
        )
        world.run(10)
        assert world.pools().at_rest(goal)
        assert max(map(limits.cost, world.occupied)) <= 4


def test_the_least_busy_pods_go_after_any_that_are_not_ready():
    work = {"pod0": (9, 1.0), "pod1": (2, 0.9), "pod3": (2, 0.5)}
    assert pool("rrlrt").least_busy(3, work) == ["pod2", "pod3", "pod1"]


@pytest.mark.parametrize(("objectives", "expected"), [(Objectives(), "Unknown"), (Objectives(2, 0.05), "True")])
def test_an_idle_pool_reports_on_objectives_only_if_it_has_some_and_never_probes(objectives, expected):
    world = World(policy(objectives=objectives), Split(0, 1))
    decision = world.run(60)
    status = world.resource_status()
    assert next(each["status"] for each in status["conditions"] if each["type"] == "ObjectivesMet") == expected
    assert (decision.state, decision.next_probe_s) == ("Planned", None)


@pytest.mark.parametrize(
    ("requests", "rate", "expected"),
    [
        pytest.param(lambda s: 100 + s, lambda s: 100 + s, 230, id="a ramp"),
        pytest.param(lambda s: 300 - s, lambda s: 300 - s, 200, id="a fall"),
        pytest.param(lambda s: 10 if s < 60 else 100, lambda s: 10 if s < 60 else 100, 100, id="a jump"),
        pytest.param(lambda s: 64, lambda s: 100 + s, 64, id="the same clients on more targets"),
    ],
)
def test_only_a_steady_rise_is_planned_ahead_for(requests, rate, expected):
    trend = Trend()
    *_, last = (trend.ahead(s, Demand(requests(s), rate(s), 1, 1, 1), 10, 30) for s in range(0, 101, 5))
    assert last.requests == pytest.approx(expected)
