"""The performance model, and the choices that rest on it, against the simulator."""

from dataclasses import replace

import pytest

from specpool.core.node import Loss
from specpool.errors import StartupError
from specpool.perf.capacity import Split, predict
from specpool.perf.splits import Bounds, Budget, Objectives, Planner
from support.simulations import SLOW, demand, goodput, setup, simulated, simulation

LOCAL = {"local_drafts": True}
CASES = {
    "plain": (setup(0, 2), 40),
    "plain, on a host that is the limit": (setup(0, 1, host_speed=0.05), 16),
    "plain, out of KV beside a local draft": (setup(0, 1, k=0, **LOCAL), 100),
    "one client": (setup(1, 1, k=4), 1),
    "one client, with slow messages": (setup(1, 1, k=4, host_speed=0.25), 1),
    "a draft that five targets wait for": (setup(1, 5, k=4), 50),
    "a draft for each target": (setup(4, 4, k=4), 20),
    "more drafts than targets": (setup(3, 2, 0.7, k=3), 20),
    "full batches": (setup(1, 1, 0.7, k=2, batch_size=16), 64),
    "a slow draft, in two groups": (setup(2, 1, k=2, profile=SLOW), 8),
    "local": (setup(0, 1, k=3, **LOCAL), 10),
    "local, on a slow host": (setup(0, 1, k=3, host_speed=0.25, **LOCAL), 10),
    "auto": (setup(2, 3, 0.8), 30),
    "auto, with both kinds": (setup(1, 2, 0.8, **LOCAL), 20),
}


@pytest.mark.parametrize(("own", "clients"), CASES.values(), ids=CASES)
def test_goodput_is_predicted_within_a_tenth(own, clients):
    predicted = predict(own.hardware(), demand(clients), own.split)
    assert predicted.goodput == pytest.approx(simulated(own, clients), rel=0.1)


@pytest.mark.parametrize(("devices", "acceptance", "clients"), [(5, 0.9, 30), (5, 0.5, 60), (6, 0.9, 12)])
def test_the_planners_split_is_within_a_twentieth_of_the_best(devices, acceptance, clients):
    hardware, budget = setup(0, 1, acceptance).hardware(), Budget(devices, Bounds(0, 5), Bounds(1, 6))
    plan = Planner(hardware, demand(clients), Objectives(), budget).plan()
    goodputs = {Split(m, devices - m): simulated(setup(m, devices - m, acceptance), clients) for m in range(4)}
    assert goodputs[plan.split] >= 0.95 * max(goodputs.values()) > min(goodputs.values())


def rounds_by_kind(run):
    drafts = [worker for worker in run.workers if worker.role == "draft"]
    return [sum(each.core.status.rounds for each in drafts if bool(each.housemate) == local) for local in (False, True)]


@pytest.mark.parametrize(
    ("own", "clients", "best"),
    [
        (setup(1, 3), 24, "local"),  # they would queue for the one draft
        (setup(1, 1, batch_size=16), 48, "remote"),  # which drafts while the target verifies
        (setup(1, 1, 0.05), 8, "none"),
    ],
)
def test_a_target_with_both_kinds_of_draft_does_as_well_as_with_the_better(own, clients, best):
    alone = Split(0, own.split.targets)
    setups = {"remote": own, "local": replace(own, split=alone, **LOCAL), "none": replace(own, split=alone)}
    goodputs = {name: simulated(each, clients) for name, each in setups.items()}
    both = simulation(replace(own, **LOCAL), clients)
    assert goodput(both) >= 0.95 * max(goodputs.values())
    remote, local = rounds_by_kind(both)
    verified = sum(worker.core.status.rounds for worker in both.workers if worker.role == "target")
    assert {"remote": remote, "local": local, "none": verified - remote - local}[best] > 0.7 * verified


@pytest.mark.parametrize("k", [None, 3])
def test_the_local_draft_takes_over_when_the_last_remote_one_is_lost(k):
    run, before = simulation(setup(1, 1, k=k, batch_size=16, **LOCAL), 48), []

    def crash(share, detail):
        if share > 0.5 and not before:
            before.extend(rounds_by_kind(run))
            run.workers[0].exit(Loss.BROKEN)

    goodput(run, crash)
    assert before[0] > 3 * before[1]
    assert rounds_by_kind(run)[1] - before[1] > before[0] / 3


def test_a_local_draft_takes_its_weights_and_its_kv_from_the_targets():
    own = setup(1, 1, local_kv_ratio=0.5, **LOCAL)
    statuses = own.status("target", "t"), own.status("draft", "d", partner="t")
    taken = sum(status.kv_blocks * status.kv_block_bytes for status in statuses)
    assert taken == pytest.approx(5.2e9 - 1.2e9, rel=0.002)
    assert statuses[1].kv_blocks == pytest.approx(statuses[0].kv_blocks / 2, abs=1)
    assert own.status("draft", "remote").kv_blocks == setup(1, 1).status("draft", "remote").kv_blocks

    heavy = own.profile.draft.model_copy(update={"weight_bytes": 6 * 10**9})
    with pytest.raises(StartupError, match="no memory for KV"):
        replace(own, profile=own.profile.model_copy(update={"draft": heavy})).status("target", "t")


def test_requests_leave_a_remote_draft_that_has_turned_slow_for_the_local_one():
    run, rounds = simulation(setup(1, 1, batch_size=16, local_drafts=True), 48, 7), {}
    remote, _, local = run.workers

    def tell(share, words):
        second = int(remote.core.snapshot().uptime_s)
        if second == 6 and second not in rounds:
            remote.model.cost = remote.model.cost._replace(seconds=tuple(20 * s for s in remote.model.cost.seconds))
        rounds.setdefault(second, (remote.core.status.rounds, local.core.status.rounds))

    goodput(run, tell)
    assert rounds[6][0] > rounds[5][0], "the remote draft was in use"
    assert rounds[11][0] - rounds[10][0] < 10 < 100 < rounds[11][1] - rounds[10][1]
