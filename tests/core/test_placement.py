from dataclasses import replace

import pytest

from specpool.core.adapters import AdapterDirectory
from specpool.core.generation import Generation
from specpool.core.intake import Intake
from specpool.core.placement import Load, Offer, Pooled
from specpool.core.placer import Placer
from specpool.core.prefix import RunningHash
from specpool.core.scheduler import Room
from specpool.perf.cost import CostModel, LinkCost, Work
from specpool.v1.common_pb2 import SamplingParams
from specpool.v1.pool_pb2 import Digest, RequestSpec

COST = CostModel((1, 40, 160, 2048), (0.022, 0.023, 0.036, 0.2))
HALF_SPEED = COST._replace(seconds=tuple(2 * seconds for seconds in COST.seconds))


def load(name, requests=0, **changes):
    fields = {"role": "target", "address": "", "kv_id": "same", "max_length": 4096, "batch_size": 32, "cost": COST}
    fields |= {"pull_block_s": 0.0007, "room": Room(200, 5000, 100_000), "prefill_tokens": 0, "k": 4, "context": 200}
    return Load(id=name, requests=requests, **fields | changes)


def offers(count, **changes):
    fields = {"length": 200, "generated": 10, "tokens_left": 100}
    return [Offer(key=str(index), **fields | {"cached": {}} | changes) for index in range(count)]


def placer(*loads):
    made = Placer("gateway", {each.id for each in loads}, AdapterDirectory())
    for each in loads:
        made.heard(each, 0)
    return made


def generation(length=200, max_tokens=100, **fields):
    spec = RequestSpec(prompt_length=length, sampling=SamplingParams(max_tokens=max_tokens))
    return Generation(1, spec, [0] * length, "", RunningHash(), [], 0, 0, False, **fields)


def sent(placer, generation):
    target = placer.choose(generation)
    source = target and placer.assign(target, generation)
    return target, source and source.id


def claims(room, offered, max_length=4096, longest=4096):
    intake = Intake(256, 5000, max_length)
    intake.heard("gateway", Digest(has_backlog=True, longest=longest), 0)
    return len(intake.polled([each._replace(key=f"gateway/{n}") for n, each in enumerate(offered)], room, []))


def test_new_requests_are_shared_in_proportion_to_speed():
    targets = placer(load("fast"), load("slow", cost=HALF_SPEED))
    assert [sent(targets, generation())[0] for _ in range(150)].count("fast") == pytest.approx(100, abs=5)


def test_noise_in_the_cost_models_does_not_leave_a_target_idle():
    noisy = COST._replace(seconds=tuple(1.02 * seconds for seconds in COST.seconds))
    targets = placer(load("one"), load("other", cost=noisy))
    assert {sent(targets, generation(8))[0] for _ in range(2)} == {"one", "other"}


def test_a_load_is_corrected_for_the_requests_that_were_on_their_way():
    targets = placer(empty := load("only", room=Room(2, 999, 999)))
    assert [sent(targets, generation())[0] for _ in range(3)] == ["only", "only", None]
    targets.heard(empty, 0)
    assert targets.choose(generation()) is None
    targets.heard(empty, 1)
    assert targets.choose(generation()) == "only"


def test_a_request_goes_to_the_worker_with_its_prefix_among_any_number():
    targets = placer(*(load(f"other-{n}") for n in range(100)), load("holder", requests=4))
    assert sent(targets, generation(3000, cached={"holder": 2900})) == ("holder", None)


@pytest.mark.parametrize("changes", [{"requests": 150}, {"room": Room(0, 0, 0)}, {"prefill_tokens": 20_000}])
def test_a_prefix_does_not_hold_a_request_to_a_busy_worker(changes):
    targets = placer(load("idle"), load("holder", **changes))
    assert sent(targets, generation(3000, cached={"holder": 2900})) == ("idle", "holder")


def test_a_request_that_moves_is_pointed_to_its_last_holder_however_little_it_has_grown():
    targets, moved = placer(load("first"), load("second")), generation(81, copies={"first": 80, "second": 81})
    assert targets.assign("first", moved).id == "second"
    assert targets.assign("second", moved) is None


def test_a_target_keeps_to_one_draft_unless_it_would_share_that_while_another_is_idle():
    def chosen(first_others, second_others):
        drafts = [load("first", 16 + first_others, own=16), load("second", second_others)]
        quick = [replace(each, role="draft", batch_size=128, cost=CostModel((128,), (0.001,))) for each in drafts]
        return Pooled().place(quick, *offers(1)).id

    assert (chosen(0, 0), chosen(32, 16), chosen(16, 0)) == ("first", "first", "second")


def test_nothing_overtakes_a_request_that_does_not_fit():
    assert claims(Room(9, 50, 999), offers(3)) == 3
    assert claims(Room(9, 50, 999), [*offers(1, length=2000, age_s=1), *offers(3)]) == 0


def test_a_request_goes_only_to_a_target_that_can_finish_it():
    short, long = load("short", max_length=1024), load("long", requests=128)
    for length, left in ((600, 2000), (3000, 100)):
        offered = offers(1, length=length, tokens_left=left)
        assert placer(short, long).choose(generation(length, left)) == "long"
        assert (claims(short.room, offered, 1024), claims(long.room, offered)) == (0, 1)
        assert Pooled().shed(long, [short], offered) == []
    assert claims(short.room, offers(1, length=3000), 1024, 1024) == 1, "with nobody longer, it is taken to be refused"


def test_shedding_stops_near_balance():
    idle, busy = load("idle"), load("busy", requests=128)
    while moves := Pooled().shed(busy, [idle], offers(busy.requests, cached={"busy": 200})):
        assert {heir.id for _, heir in moves} == {"idle"}
        idle, busy = (
            replace(idle, requests=idle.requests + len(moves)),
            replace(busy, requests=busy.requests - len(moves)),
        )
    assert 55 <= idle.requests <= 64
    assert Pooled().shed(idle, [busy], offers(idle.requests)) == []


def test_the_last_request_moves_to_an_idle_worker_that_is_faster_and_not_to_an_equal():
    assert len(Pooled().shed(load("me", 1, cost=HALF_SPEED), [load("peer")], offers(1))) == 1
    assert Pooled().shed(load("me", 1), [load("peer")], offers(1)) == []


def test_a_move_must_save_more_than_it_costs_unless_the_holder_is_draining():
    me, peer = load("me", requests=64), load("peer")
    long = {"length": 3900, "cached": {"me": 3900}}
    assert Pooled().shed(me, [peer], offers(1, tokens_left=100, **long))
    assert not Pooled().shed(me, [peer], offers(1, tokens_left=3, **long))
    assert Pooled().shed(replace(me, draining=True), [peer], offers(1, tokens_left=3, **long))


def test_kv_is_recomputed_when_that_costs_less_waiting():
    assert Pooled().pulls(COST, 0.0007, 0, 10, queued_blocks=0, requests=1)
    assert not Pooled().pulls(COST, 0.007, 0, 10, queued_blocks=0, requests=1)
    assert not Pooled().pulls(COST, 0.0007, 0, 10, queued_blocks=500, requests=1)
    assert Pooled().pulls(COST, 0.0007, 0, 10, queued_blocks=500, requests=50), "a busy device has no time to spare"


def test_a_link_that_was_slow_once_is_tried_again():
    link = LinkCost()
    link.record(10, 1.0)
    assert link.block_s == pytest.approx(0.1)
    for _ in range(300):
        link.passed_over()
    assert Pooled().pulls(COST, link.block_s, 0, 10, 0, 1)


def test_the_cost_model_interpolates_and_extrapolates():
    cost = COST._replace(logit_row_s=0.001)
    times_s = [cost.pass_s(Work(tokens, 2)) for tokens in (1, 100, 4096)]
    assert times_s == pytest.approx([0.024, 0.0315, 0.402])


def test_live_timings_correct_the_cost_model_and_one_stall_does_not():
    truth = CostModel(COST.tokens, (0.05, 0.05, 0.06, 0.9))
    works, cost = [Work(tokens, 1) for tokens in (5, 100, 160, 700)], COST
    for work in works * 60:
        cost = cost.corrected(work, truth.pass_s(work))
    assert [cost.pass_s(work) for work in works] == pytest.approx([truth.pass_s(work) for work in works], rel=0.05)
    assert cost.corrected(works[0], 100).pass_s(works[0]) < 1.2 * cost.pass_s(works[0])
