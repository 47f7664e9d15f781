"""A request that makes workers fail ends with an error, and takes neither its neighbours nor the pool with it."""

import openai
import pytest

import specpool
from support import patches
from support.patches import POISON
from support.waiting import wait_until
from support.web import openai_client

OPTIONS = {"max_tokens": 200, "ignore_eos": True, "logit_bias": {POISON: -100}}
IN_THE_PROMPT = ([8, POISON, 9] * 4, {})
IN_THE_ANSWER = ([8, 9], {"logit_bias": {POISON: 3}, "ignore_eos": True, "seed": 2})


def nan_embedding(model):
    model.model.embed_tokens.weight[POISON] = float("nan")


def neighbours_of(pool, count=6):
    streams = [pool.client.generate_stream([8, 9], seed=seed, **OPTIONS) for seed in range(count)]
    for stream in streams:
        next(stream)
    return streams


def assert_unharmed(streams, pool):
    for seed, stream in enumerate(streams):
        assert stream.result().token_ids == pool.client.generate([8, 9], seed=seed, **OPTIONS).token_ids


def test_logits_that_are_not_finite_fail_only_their_own_request(tiny, deploy):
    pool = deploy(tiny(edit=nan_embedding))
    pool.add_target(patch=patches.slow_passes)
    pool.add_draft(tiny(edit=nan_embedding))
    neighbours = neighbours_of(pool.ready(), 1)
    with pytest.raises(specpool.SpecpoolError, match="not finite"):
        pool.client.generate(IN_THE_PROMPT[0])
    assert_unharmed(neighbours, pool)  # whose twin reuses the blocks that the failed request filled with NaN


@pytest.mark.parametrize(
    ("how", "request_", "deaths", "cause"),
    [
        ("raises", IN_THE_PROMPT, 0, "out of memory"),
        ("raises", IN_THE_ANSWER, 0, "out of memory"),
        ("loses the device", IN_THE_PROMPT, 2, "illegal access"),
        ("dies", IN_THE_PROMPT, 3, "targets keep dying"),
    ],
)
def test_only_the_request_at_fault_fails(how, request_, deaths, cause, tiny, deploy, pool):
    own = deploy(tiny())
    targets = [
        own.add_target(patch=patches.all_of(patches.slow_passes, patches.poisoned(how))) for _ in range(deaths + 1)
    ]
    neighbours = neighbours_of(own.ready())
    with pytest.raises(specpool.SpecpoolError, match=cause):
        own.client.generate(request_[0], **request_[1])
    assert_unharmed(neighbours, pool)
    wait_until(lambda: sum(not target.process.is_alive() for target in targets) == deaths)
    wait_until(own.is_idle)


def test_openais_client_does_not_send_it_again(tiny, deploy):
    pool = deploy(tiny())
    pool.add_target(patch=patches.poisoned("raises"))
    with openai_client(pool.ready()) as api, pytest.raises(openai.InternalServerError):
        api.with_options(max_retries=2).completions.create(model="tiny", prompt=IN_THE_PROMPT[0])
    assert pool.total("failed_batches") == 2


def test_a_request_that_kills_drafts_goes_on_without_them(tiny, deploy, pool):
    own = deploy(tiny())
    own.add_target("--draft-wait=0.2", patch=patches.all_of(patches.slow_passes, patches.slow_passes))
    drafts = [own.add_draft(tiny.draft(), patch=patches.poisoned("dies")) for _ in range(3)]
    options = {"max_tokens": 600, "ignore_eos": True, "seed": 1}
    assert (
        own.ready().client.generate(IN_THE_PROMPT[0], **options).text
        == pool.client.generate(IN_THE_PROMPT[0], **options).text
    )
    assert sum(draft.process.is_alive() for draft in drafts) == 1


def test_a_worker_that_fails_every_pass_ends_and_blames_no_request(tiny, deploy, pool, tmp_path):
    own = deploy(tiny())
    broken = own.add_target(patch=patches.all_of(patches.slow_passes, patches.broken_while(tmp_path / "broken")))
    neighbours = neighbours_of(own.ready())
    (tmp_path / "broken").touch()
    assert broken.wait() == 1
    assert "even a harmless pass fails" in broken.log
    own.add_target()
    assert_unharmed(neighbours, pool)


def test_an_innocent_request_outlives_one_target_after_another(tiny, deploy, pool):
    own = deploy(tiny())
    for _ in range(5):
        own.add_target(patch=patches.slow_passes)
    (stream,) = neighbours_of(own.ready(), 1)
    for _ in range(4):
        (victim,) = wait_until(lambda: [worker for worker in own.workers() if worker.rounds > 5])
        own.command_of(victim).kill()
        own.redis.client.zadd(f"{own.prefix}leases:all", {victim.id: 0})
    assert_unharmed([stream], pool)
