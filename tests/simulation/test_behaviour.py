"""What a pool of real cores does, in simulated time. Its clients check every token, and `finish` the rest."""

import random
from itertools import pairwise

import pytest

from fault_injection.hashed_kv import LETTERS, POISON
from fault_injection.members import INJECTED
from fault_injection.network import ANYONE, Hindrance
from fault_injection.testbed import Shape, Testbed
from specpool.core.commands import Poll
from specpool.core.node import Loss
from specpool.perf.batch_limits import BatchLimits
from specpool.runner.model import DeviceLostError
from specpool.spec_decode.speculation import SpeculativeConfig
from specpool_loadgen.baselines import Restless
from specpool_loadgen.simulator.pool import REDIS

PLAIN, FIXED = SpeculativeConfig(0), SpeculativeConfig(3)
PASS_S = Shape().pass_s


def prompt(length, seed=0):
    return random.Random(seed).choices(range(LETTERS), k=length)


def gaps_s(caller):
    return [later - earlier for earlier, later in pairwise(caller.times_s[1:])]


def run_until(bed, condition):
    bed.clock.run(60, condition)
    assert condition()


def holder_of(bed, caller):
    return bed.members[caller.gateway.generations[caller].holder]


def reset(target, peer):
    stream = target.streams[peer.id]
    stream.lost_to = target.id, peer.id
    for end in (target, peer):
        end.post(0, end.closed, stream, Loss.BROKEN)


@pytest.mark.parametrize(
    ("limits", "blocks", "prompt_length", "max_tokens"),
    [
        pytest.param(BatchLimits(8, 256, 16), 4096, 8, 2000, id="places"),
        pytest.param(BatchLimits(64, 2048, 64), 256, 500, 2000, id="kv"),
        pytest.param(BatchLimits(64, 256, 64), 40_000, 8000, 2, id="long prompts"),
    ],
)
def test_a_tenant_beside_a_flood_gets_its_first_token_within_a_second(limits, blocks, prompt_length, max_tokens):
    bed = Testbed(Shape(limits=limits, target_blocks=blocks, speculation=PLAIN))
    for seed in range(80):
        bed.send(prompt(prompt_length, seed), max_tokens, tenant="flood")
    bed.clock.run(1)
    own, other = (bed.send(prompt(100, 99), 16, tenant=tenant) for tenant in ("flood", "other"))
    bed.clock.run(1)
    assert other.tokens
    assert not own.tokens, "or the pool was not flooded"
    run_until(bed, lambda: other.outcome == "completed")


def test_a_resubmitted_request_keeps_its_place_in_the_queue():
    bed = Testbed(Shape(limits=BatchLimits(1, 64, 1), speculation=PLAIN, restart_s=0.2))
    first, *later = (bed.send(prompt(8, seed), 20) for seed in range(6))
    run_until(bed, lambda: first.tokens)
    bed.end(bed.targets[0], Loss.BROKEN)
    bed.finish()
    assert first.times_s[-1] < min(each.times_s[1] for each in later)


@pytest.mark.parametrize("speculation", [FIXED, SpeculativeConfig(lookup=False)])
def test_one_passing_draft_error_does_not_end_drafting(speculation):
    bed = Testbed(Shape(drafts=1, speculation=speculation, acceptance=0.9))
    caller, draft = bed.send(prompt(8), 400), bed.drafts[0]
    run_until(bed, lambda: len(caller.tokens) > 100)
    draft.model.errors.append(RuntimeError(INJECTED))
    run_until(bed, lambda: draft.core.status.failed_batches)
    before = bed.counters()["accepted_tokens"]
    bed.finish()
    assert bed.counters()["accepted_tokens"] - before > 150


def test_a_draft_that_is_always_late_is_waited_for_only_once():
    bed = Testbed(Shape(drafts=1, speculation=SpeculativeConfig(3, draft_wait_s=0.2)))
    draft = bed.drafts[0].model
    draft.cost = draft.cost._replace(seconds=(0.3, 0.3, 0.3))
    caller = bed.send(prompt(8), 200)
    bed.finish()
    assert sum(gap_s > 2 * PASS_S for gap_s in gaps_s(caller)) == 1


def test_one_draft_step_serves_two_targets():
    bed, served = Testbed(Shape(targets=2, drafts=1, speculation=FIXED)), []

    def note(worker, step):
        if worker.role == "draft":
            peers = {each.id: each.peer for each in worker.core.scheduler.resident}
            served.append({peers[item.id] for item in step.items})

    bed.on_step = note
    for seed in range(8):
        bed.send(prompt(8, seed), 60)
    bed.finish()
    assert {target.id for target in bed.targets} in served


@pytest.mark.parametrize("moves", ["every round", "off draining workers"])
def test_one_request_uses_two_drafts_and_two_targets_and_its_kv_goes_with_it(moves):
    policy = {"policy": Restless()} if moves == "every round" else {}
    bed = Testbed(Shape(targets=2, drafts=2, speculation=FIXED, block_s=1e-6, **policy))
    workers, caller = [*bed.targets, *bed.drafts], bed.send(prompt(200), 300)
    for role in ("draft", "target") if not policy else ():
        bed.clock.run(0.5)
        bed.terminate(next(each for each in bed.living(role) if each.core.status.rounds), grace_s=5)
    bed.finish()
    assert caller.outcome == "completed"
    assert all(worker.core.status.rounds for worker in workers)
    assert {worker.role for worker in workers if worker.core.status.kv_blocks_received} == {"draft", "target"}


@pytest.mark.parametrize("redis", ["down", "out of reach", "slow"])
def test_a_request_moves_without_a_pause_whatever_redis_is_doing(redis):
    bed = Testbed(Shape(targets=2, speculation=PLAIN))
    caller = bed.send(prompt(600), 400)
    run_until(bed, lambda: len(caller.tokens) > 30)
    first, until_s = holder_of(bed, caller), bed.clock.now_s + 20
    if redis == "down":
        bed.empty_redis(until_s)
    else:
        bed.hinder(Hindrance(ANYONE, REDIS, until_s, 2 if redis == "slow" else None))
    bed.clock.run(0.5)
    bed.terminate(first, grace_s=30)
    run_until(bed, lambda: not first.is_alive)
    assert len(caller.tokens) < 80
    bed.finish()
    assert max(gaps_s(caller)) < 2 * PASS_S


def test_a_stream_does_not_pause_when_redis_goes_or_comes_back_empty():
    bed = Testbed(Shape(targets=2, drafts=1, speculation=FIXED))
    caller = bed.send(prompt(8), 1000)
    run_until(bed, lambda: caller.tokens)
    bed.empty_redis(bed.clock.now_s + 5)
    bed.clock.run(8)
    assert (caller.outcome, bed.survey()) == ("", (0, 1))
    bed.finish()
    assert max(gaps_s(caller)) < 2 * PASS_S


@pytest.mark.parametrize(("fault", "most_s"), [("killed", 0.5), ("frozen", 2)])
def test_a_lost_target_pauses_a_stream_only_briefly(fault, most_s):
    bed = Testbed(Shape(targets=2, speculation=PLAIN))
    caller = bed.send(prompt(100), 100)
    run_until(bed, lambda: len(caller.tokens) > 30)
    if fault == "killed":
        bed.end(holder_of(bed, caller), Loss.BROKEN)
    else:
        holder_of(bed, caller).thread.spend(10)
    bed.finish()
    assert max(gaps_s(caller)) < most_s


def test_failover_uses_a_surviving_copy_of_the_kv():
    bed = Testbed(Shape(targets=3, speculation=PLAIN))
    caller = bed.send(prompt(3000), 400)
    run_until(bed, lambda: len(caller.tokens) > 10)
    first = holder_of(bed, caller)
    first.drain()
    run_until(bed, lambda: holder_of(bed, caller) is not first)
    bed.clock.run(0.5)
    bed.end(holder_of(bed, caller), Loss.BROKEN)
    bed.finish()
    (third,) = (target.core.status for target in bed.targets if target is not first)
    assert third.kv_blocks_received >= 3000 // 16
    assert 0 < third.prefill_tokens < 100


def test_redis_calls_for_a_request_do_not_grow_with_its_answer():
    def calls(max_tokens):
        bed = Testbed(Shape(targets=2, drafts=1, speculation=FIXED))
        caller = bed.send(prompt(8), max_tokens)
        bed.clock.run(60)
        assert caller.outcome == "completed"
        return bed.redis_calls

    assert calls(1500) == pytest.approx(calls(15), abs=3)


@pytest.mark.parametrize("gateways", [1, 3])
def test_a_poisonous_request_costs_two_targets_and_no_neighbour(gateways):
    bed = Testbed(Shape(gateways, targets=4, drafts=1, speculation=FIXED))
    for seed in range(24):
        bed.send(prompt(20, seed), 100)
    bed.clock.run(0.3)
    bed.send([POISON] * 40, 10)
    bed.finish()
    assert (len(bed.targets), bed.outcomes) == (2, {"completed": 24, "poisonous": 1})


def test_a_death_that_another_gateways_request_explains_is_not_held_against_a_neighbour():
    bed = Testbed(Shape(gateways=2, speculation=PLAIN, restart_s=0.1))
    callers = [bed.send(prompt(8, seed), 200) for seed in range(6)]
    run_until(bed, lambda: all(each.tokens for each in callers))
    bed.end(bed.targets[0], Loss.BROKEN)
    run_until(bed, lambda: bed.targets and bed.targets[0].alone and len(bed.targets[0].core.scheduler.resident) == 6)
    bed.clock.run(PASS_S / 2)
    suspect = bed.targets[0].alone
    bed.end(bed.targets[0], Loss.BROKEN)
    bed.clock.run(0.02)
    assert len({each.gateway for each in callers}) == 2
    assert {each.gateway.generations[each].deaths for each in callers if each.number != suspect} == {1}


@pytest.mark.parametrize("second", ["crash", "lost device", "error"])
def test_a_false_alarm_does_not_count_against_a_request(second):
    bed = Testbed(Shape(speculation=PLAIN, restart_s=0.1))
    caller, target = bed.send(prompt(8), 20), bed.targets[0]
    run_until(bed, lambda: caller.tokens)
    reset(target, bed.gateways[0])
    run_until(bed, lambda: target.alone)
    if second == "crash":
        bed.end(target, Loss.BROKEN)
    else:
        target.model.errors.append((RuntimeError if second == "error" else DeviceLostError)(INJECTED))
    bed.finish()
    assert caller.outcome == "completed"


def test_a_request_whose_steps_keep_raising_fails_alone():
    bed = Testbed(Shape(speculation=PLAIN))
    culprit, *others = (bed.send(prompt(8, seed), 20) for seed in range(4))
    model = bed.targets[0].model
    draw = model.sample

    def failing(segments):
        model.errors += [RuntimeError(INJECTED)] * any(s.row.sampler.params.seed == culprit.number for s in segments)
        return draw(segments)

    model.sample = failing
    bed.finish()
    assert [each.outcome for each in (culprit, *others)] == ["failed_alone", *["completed"] * 3]


def test_a_claim_that_was_lost_with_its_stream_is_made_again():
    bed = Testbed(Shape(speculation=PLAIN))
    bed.targets[0].streams[bed.gateways[0].id].lost_to = (bed.gateways[0].id,)
    caller = bed.send(prompt(8), 4)
    bed.finish()
    assert caller.outcome == "completed"


def test_a_target_does_not_claim_what_it_holds_when_redis_shows_that_again():
    bed = Testbed(Shape(speculation=PLAIN))
    caller, target = bed.send(prompt(8), 100), bed.targets[0]
    run_until(bed, lambda: bed.survey() == (1, 0))
    offers = bed.shards[0].poll(bed.clock.now_s, "onlooker", Poll([bed.gateways[0].id], 1))
    run_until(bed, lambda: len(caller.tokens) > 50)
    target.post(0, target.core.polled, offers)
    bed.finish()
    assert target.core.is_idle


def test_a_slow_reader_gives_up_its_place_until_it_has_caught_up():
    bed = Testbed(Shape(limits=BatchLimits(1, 64, 1), speculation=PLAIN))
    slow, waiting = bed.send(prompt(8), 400), bed.send(prompt(8, 1), 4)
    slow.is_slow = True
    bed.finish()
    assert waiting.times_s[-1] < slow.times_s[1]
    assert bed.outcomes == {"completed": 2}
