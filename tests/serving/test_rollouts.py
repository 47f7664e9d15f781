"""One pool replaces another under the same service, in the order in which Kubernetes would."""

import json
import os
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

import specpool
from faults.streams import OPTIONS, PROMPT, under_way
from specpool.cluster.cards import Card, holdup, predecessor
from specpool.host.ports import free_port
from specpool.v1.common_pb2 import WorkerStatus
from support.pausing import pausable, paused
from support.tiny import CORPUS
from support.waiting import wait_until
from support.web import fetch, metrics, openai_client

ASK = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
PATIENTLY = "--drain-timeout=600"
CHAT = [{"role": "user", "content": "the fox"}]


@pytest.fixture
def start(deploy):
    """A pool of the test's service, with so many targets."""
    service = f"--service={secrets.token_hex(4)}"

    def add_target(pool):
        pool.targets.append(pool.add_target(service, PATIENTLY, "--speculation=off", using=pausable(pool)))
        return pool.ready()

    def start_pool(model, targets, *flags):
        pool = deploy(model, service, "--api-key", "red", "blue", PATIENTLY, *flags, api_key="red")
        pool.service, pool.targets, pool.grow = service, [], lambda: add_target(pool)
        for _ in range(targets):
            pool.grow()
        return pool.ready()

    return start_pool


def other_model(tiny):
    """With other weights, and another tokenizer."""
    return tiny(blur=1.0, corpus=CORPUS[::-1])


def is_ready(pool):
    return fetch(f"{pool.url}/health")[0] == 200


def text_of(pool, model=""):
    with specpool.Client(pool.address, api_key="red", model=model, max_retries=0) as client:
        return client.generate("the fox", **ASK).text


def end(command):
    os.kill(command.pid, signal.SIGTERM)


def test_requests_shift_to_the_new_pool_as_its_targets_come_and_the_old_ones_go(tiny, start):
    old = start(tiny(), 1)
    wait_until(lambda: is_ready(old))
    before, expected = text_of(old), old.client.generate(PROMPT, **OPTIONS)
    new = start(other_model(tiny), 0, "--model-alias=next")
    assert {text_of(old) for _ in range(20)} == {before}

    with under_way(old) as stream:
        new.grow()
        after = wait_until(lambda: (text := text_of(old)) != before and text)
        assert after == text_of(new, model="next") == text_of(old, model="next")
        texts = [text_of(old) for _ in range(80)]
        assert set(texts) == {before, after}
        assert 12 < texts.count(after) < 72  # about 44, since the old pool has the long answer too
        assert not is_ready(new)

        end(old.targets[0])
        wait_until(lambda: is_ready(new))
        assert {text_of(old) for _ in range(20)} == {after}
        end(old.gateway)
    assert stream.result().token_ids == expected.token_ids
    assert (old.targets[0].wait(), old.gateway.wait()) == (0, 0)


def test_a_relayed_request_gets_what_the_other_pool_gives_its_own_callers(tiny, start):
    old, new = start(tiny(), 0, "--ready-without-targets"), start(other_model(tiny), 1)
    wait_until(lambda: is_ready(new))

    def answers(pool):
        client, options = openai_client(pool, "blue"), {"model": "tiny", "temperature": 0}
        chunks = list(client.chat.completions.create(messages=CHAT, stream=True, max_tokens=6, n=2, **options))
        whole = client.completions.create(prompt="a b " * 150, echo=True, logprobs=5, max_tokens=2, **options)
        message = {"model": "tiny", "messages": CHAT, "max_tokens": 9, "temperature": 0}
        too_long = {"prompt": "a", "max_tokens": 10**6}
        (_, reply), (status, refusal) = (
            fetch(pool.url + path, body, {"x-api-key": "blue"})
            for path, body in (("/v1/messages", message), ("/v1/completions", too_long))
        )
        deltas = [(each.index, each.delta.content or "") for chunk in chunks for each in chunk.choices]
        texts = ["".join(text for index, text in deltas if index == wanted) for wanted in (0, 1)]
        error = json.loads(refusal)["error"]
        return texts, whole.choices, json.loads(reply)["content"], status, error["code"], error["message"]

    assert answers(old) == answers(new)
    assert fetch(f"{old.url}/v1/completions", {"prompt": "a"})[0] == 401
    wait_until(lambda: new.gateway.log.count("tenant=key-2") == 8)
    own = {"Authorization": "Bearer red"}
    wait_until(lambda: metrics(new.url)["requests_total"] == 6)
    assert (metrics(old.url)["requests_total"], metrics(old.url)["relayed_requests_total"]) == (0, 3)

    with paused(new), specpool.Client(old.address, api_key="red", resume_s=0) as client:
        stream = client.generate_stream(PROMPT, **OPTIONS)
        next(stream)
        stream.cancel()
        wait_until(new.is_idle)
        stream = client.generate_stream(PROMPT, **OPTIONS)
        next(stream)
        new.gateway.kill()
        with pytest.raises(specpool.UnavailableError):
            stream.result()
    assert fetch(f"{old.url}/health", None, own)[0] == 200


def test_with_no_spare_device_the_last_target_finishes_the_queue_and_new_requests_wait_for_the_new_pool(tiny, start):
    old = start(tiny(), 0)
    last = old.add_target(old.service, "--max-active-requests=1", PATIENTLY, using=pausable(old))
    wait_until(lambda: is_ready(old.ready()))
    before = text_of(old)
    with ThreadPoolExecutor() as threads:
        with under_way(old) as stream:
            queued = threads.submit(text_of, old)
            wait_until(lambda: old.client.status().waiting_requests == 1)
            end(last)
            wait_until(lambda: any(each.draining for each in gateways_of(old)))
            held = threads.submit(text_of, old)
            wait_until(lambda: old.client.status().waiting_requests == 2)
        assert (stream.result().finish_reason, queued.result(), last.wait()) == ("length", before, 0)
        new = start(other_model(tiny), 1)
        assert held.result() == text_of(new) != before


def gateways_of(pool):
    records = pool.redis.client.hvals(f"{pool.prefix}members:gateway")
    return [WorkerStatus.FromString(msgpack.unpackb(each, raw=True)[b"status"]) for each in records]


def test_a_target_whose_gateways_do_not_start_lets_no_further_old_one_go(tiny, start):
    old, new = start(tiny(), 1), start(other_model(tiny), 0)
    wait_until(lambda: is_ready(old))
    new.gateway.kill()
    target = new.start(
        "target", new.model, new.service, "--kv-cache-size=64MiB", f"--metrics-port={(port := free_port())}"
    )
    wait_until(lambda: "no gateway of its own" in target.log)
    assert fetch(f"http://127.0.0.1:{port}/readyz")[0] == 503
    new.add_gateway(new.service)
    wait_until(lambda: fetch(f"http://127.0.0.1:{port}/readyz")[0] == 200)


def test_a_pool_without_targets_stays_ready_and_counts_the_requests_that_it_holds(tiny, start):
    impatient = start(tiny(), 0, "--ready-without-targets", "--outage-timeout=0.5")
    wait_until(lambda: is_ready(impatient))
    for _ in range(2):
        with pytest.raises(specpool.UnavailableError, match=r"gave up after 0\.5 s: no target"):
            text_of(impatient)
        wait_until(lambda: is_ready(impatient))
    assert impatient.gateway.log.count("ended: unavailable") == 2, "a request that was given up was sent again"

    patient = impatient.add_gateway(impatient.service, "--ready-without-targets", "--outage-timeout=600")
    wait_until(lambda: "listening" in patient.log)
    with ThreadPoolExecutor() as threads, specpool.Client(patient.address) as client:
        held = threads.submit(client.generate, "the fox", n=2, **ASK)
        wait_until(lambda: (status := impatient.client.status()).requests == status.waiting_requests == 2)
        impatient.grow()
        assert held.result().finish_reason == "length"


@pytest.mark.parametrize(
    ("role", "old", "new", "is_ready"),
    [
        ("target", (2, 3), None, False),
        ("target", (2, 3), (0, 1), True),
        ("target", (2, 0), None, True),
        ("draft", (1, 3), (0, 0), False),
        ("draft", (1, 2), (0, 1), False),
        ("draft", (1, 2), (1, 2), True),
        ("draft", (0, 1), (2, 2), False),
        ("draft", (0, 0), (2, 0), True),
    ],
)
def test_drafts_change_over_in_step_with_the_targets(role, old, new, is_ready):
    cards = [Card(name, drafts=own[0], targets=own[1]) for name, own in (("old", old), ("new", new)) if own]
    assert (holdup(role, "new", cards) is None) == is_ready


def test_only_a_pool_that_clients_call_comes_first():
    cards = [Card("old", targets=1, is_open=True), Card("new", targets=3)]
    assert (predecessor("new", cards), predecessor("old", cards)) == ("old", None)


def test_a_pools_share_goes_by_its_targets_and_falls_with_its_backlog():
    assert Card(targets=3, requests=30).weight == pytest.approx(3 * Card(targets=1, requests=10).weight)
    assert Card(targets=1, requests=100).weight < Card(targets=1, requests=10).weight / 5


def test_a_card_of_a_later_release_is_read():
    assert Card.unpack(b'{"pool": "a/9", "targets": 2, "colour": "red"}') == Card("a/9", targets=2)
