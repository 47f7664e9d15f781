"""What the SDK sends, and sends again, to gateways that follow a script."""

import asyncio
import contextlib
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry.sdk.trace import TracerProvider

import specpool
from specpool.host.ports import free_port
from specpool.v1 import gateway_pb2 as wire
from specpool.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Logprob, TokenLogprobs
from specpool.v1.gateway_pb2_grpc import GatewayServicer, add_GatewayServicer_to_server
from support.sdk import either_client
from support.waiting import wait_until

TRACEPARENT = f"00-{'1a' * 16}-{'2b' * 8}-01"
FIRST = wire.GenerateResponse(text="a", token_ids=[1], start=wire.Start(prompt_token_ids=[9]))
LAST = wire.GenerateResponse(text="b", token_ids=[2], summary=wire.Summary(finish_reason=FINISH_REASON_LENGTH))
WHOLE = [FIRST, LAST]
either_call = pytest.mark.parametrize("method", ["generate", "tokenize"])


def overload(pushback_ms=1):
    def refuse(context):
        context.set_trailing_metadata([("grpc-retry-pushback-ms", str(pushback_ms))])
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "full")

    return refuse


def silence(context):
    ended = threading.Event()
    if context.add_callback(ended.set):
        ended.wait()


def taken(request_id):
    return lambda context: context.send_initial_metadata([("x-request-id", request_id)])


class Scripted(GatewayServicer):
    """Each call plays the next script, a list of responses to send and of things to do. The last script repeats."""

    def __init__(self, scripts):
        self.calls, self._scripts = [], scripts

    def Generate(self, request, context):
        script = self._scripts[min(len(self.calls), len(self._scripts) - 1)]
        facts = {"metadata": dict(context.invocation_metadata()), "timeout_s": context.time_remaining()}
        self.calls.append(SimpleNamespace(request=request, at_s=time.monotonic(), **facts))
        for step in script:
            if callable(step):
                step(context)
            else:
                yield step

    def Tokenize(self, request, context):
        return wire.TokenizeResponse(token_ids=[each.token_ids[0] for each in self.Generate(request, context)])


@pytest.fixture
def scripted():
    with contextlib.ExitStack() as stack:

        def start(*scripts):
            gateway, server = Scripted(scripts), grpc.server(ThreadPoolExecutor(4))
            add_GatewayServicer_to_server(gateway, server)
            gateway.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
            server.start()
            stack.callback(server.stop, 0)
            return gateway

        yield start


def tokens(reply):
    return list(getattr(reply, "token_ids", reply))


@either_client
@either_call
def test_overload_is_tried_again_under_one_id_and_no_sooner_than_the_server_asks(ask, method, scripted):
    gateway = scripted([overload(800)], WHOLE)
    assert tokens(ask(gateway.address, method, "x")) == [1, 2]
    first, second = gateway.calls
    assert second.at_s - first.at_s >= 0.8
    assert (second.request, second.metadata) == (first.request, first.metadata)


def test_pauses_grow_until_the_retries_are_spent(scripted):
    gateway = scripted([overload()])
    with specpool.Client(gateway.address) as client, pytest.raises(specpool.OverloadedError, match="full") as caught:
        client.generate("x")
    first, second, third = gateway.calls
    assert (second.at_s - first.at_s >= 0.5, third.at_s - second.at_s >= 1) == (True, True)
    assert caught.value.request_id == first.metadata["x-request-id"]


@either_client
@either_call
@pytest.mark.parametrize(
    ("script", "settings"),
    [
        ([overload()], {"max_retries": 0}),
        ([taken("queued"), overload()], {"max_retries": 0}),
        ([overload(50_000)], {"timeout_s": 40}),
        ([overload(-1)], {}),
        ([overload(3_600_000)], {}),
    ],
    ids=["no retries", "no retries, once taken", "past the deadline", "never", "in an hour"],
)
def test_overload_that_is_not_to_be_waited_for_is_raised_after_one_call(ask, method, script, settings, scripted):
    gateway = scripted(script, WHOLE)
    with pytest.raises(specpool.OverloadedError):
        ask(gateway.address, method, "x", client=settings)
    assert len(gateway.calls) == 1


@either_call
def test_a_retry_goes_to_the_next_gateway_that_is_there(method, scripted, monkeypatch):
    monkeypatch.setattr("specpool.client.query._PATIENCE_S", 60)  # or a slow answer would bring a further call too
    full, free = scripted([overload()]), scripted(WHOLE)
    addresses = f"{full.address},127.0.0.1:{free_port()},{free.address}"
    with specpool.Client(addresses, max_retries=1, timeout_s=600) as client:
        assert [tokens(getattr(client, method)("x")) for _ in range(2)] == [[1, 2]] * 2
    assert (len(full.calls), len(free.calls)) == (1, 2)


@either_client
def test_overload_in_mid_answer_goes_on_from_the_tokens_or_fails_but_never_starts_anew(ask, scripted):
    gateway = scripted([FIRST, overload(300)], [LAST])
    chunks, _ = ask(gateway.address, "generate_stream", "x")
    assert [(chunk.text, chunk.finish_reason) for chunk in chunks] == [("a", None), ("b", "length")]
    first, second = gateway.calls
    assert (list(second.request.resume[0].token_ids), second.at_s - first.at_s >= 0.3) == ([1], True)

    gateway = scripted([FIRST, overload()], WHOLE)
    with pytest.raises(specpool.OverloadedError):
        ask(gateway.address, "generate", "x", client={"resume_s": 0})
    assert len(gateway.calls) == 1


def test_cancelling_ends_the_wait_for_a_retry(scripted):
    gateway = scripted([overload(60_000)])

    async def run():
        async with specpool.AsyncClient(gateway.address) as client:
            reading = asyncio.create_task((stream := client.generate_stream("x")).result())
            await asyncio.to_thread(wait_until, lambda: len(gateway.calls) == 2)
            await asyncio.wait([reading], timeout=0.2)
            stream.cancel()
            await asyncio.wait_for(reading, 30)

    with specpool.Client(gateway.address) as client, ThreadPoolExecutor() as threads:
        reading = threads.submit((stream := client.generate_stream("x")).result)
        wait_until(lambda: gateway.calls)
        with pytest.raises(specpool.RequestCancelledError):
            asyncio.run(run())
        stream.cancel()
        assert isinstance(reading.exception(30), specpool.RequestCancelledError)
        assert reading.exception().request_id == stream.request_id
    assert len(gateway.calls) == 2


@either_client
@either_call
def test_the_clients_timeout_holds_unless_a_call_has_its_own(ask, method, scripted):
    gateway = scripted(WHOLE)
    for own in (None, 5000, math.inf, 1e300):
        ask(gateway.address, method, "x", client={"timeout_s": 500}, timeout_s=own)
    assert [min(call.timeout_s, 1e6) for call in gateway.calls] == pytest.approx([500, 5000, 1e6, 1e6], rel=0.2)
    with pytest.raises(specpool.DeadlineExceededError) as caught:
        ask(scripted([silence]).address, method, "x", client={"timeout_s": 0.1}, metadata={"x-request-id": "late"})
    assert caught.value.request_id == "late"


def test_a_name_whose_first_gateway_is_silent_is_asked_again(scripted):
    with specpool.Client(scripted([silence], WHOLE).address) as client:
        assert client.tokenize("x") == [1, 2]


@either_client
@either_call
def test_a_calls_metadata_is_laid_over_the_clients(ask, method, scripted):
    gateway = scripted(WHOLE)
    settings = {"api_key": "k", "metadata": {"Team": "search", "stage": "test"}}
    own = {"STAGE": "live", "X-Request-Id": "order-7", "traceparent": TRACEPARENT, "blob-bin": b"\0\xff"}
    with TracerProvider().get_tracer(__name__).start_as_current_span("caller") as span:
        ask(gateway.address, method, "x", client=settings, metadata=own)
        ask(gateway.address, method, "x", client=settings)
    first, second = (call.metadata for call in gateway.calls)
    shared = {"authorization": "Bearer k", "team": "search"}
    assert first.items() >= (shared | {name.lower(): value for name, value in own.items()}).items()
    assert second.items() >= (shared | {"stage": "test"}).items()
    assert f"{span.get_span_context().trace_id:032x}" in second["traceparent"]


@either_client
def test_an_id_that_a_proxy_has_replaced_is_reported_as_the_gateway_knows_it(ask, scripted):
    assert ask(scripted([taken("replaced"), *WHOLE]).address, "generate", "x").request_id == "replaced"


def test_each_answer_has_its_own_prompt_and_what_has_stopped_it(scripted):
    ranked = TokenLogprobs(chosen=Logprob(token_id=5, rank=3))
    script = [
        wire.GenerateResponse(prompt_token_ids=[4, 5], prompt_logprobs=[ranked]),
        wire.GenerateResponse(index=1, summary=wire.Summary(finish_reason=FINISH_REASON_STOP, stop_token_id=0)),
        wire.GenerateResponse(summary=wire.Summary(finish_reason=FINISH_REASON_STOP, stop_string="END")),
    ]
    with specpool.Client(scripted(script).address) as client:
        answer = client.generate(["x", "y"])
    facts = [(each.prompt_token_ids, each.stop_string, each.stop_token_id) for each in answer.choices]
    assert (facts, answer.prompt_logprobs[0].chosen.rank) == ([((4, 5), "END", None), ((), None, 0)], 3)


@either_client
@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ([("a", "b")], "a mapping, not list"),
        ({"two words": "x"}, "'two words' needs a name"),
        ({":path": "x"}, "needs a name"),
        ({1: "x"}, "needs a name"),
        ({"grpc-timeout": "1S"}, "reserved"),
        ({"Content-Type": "x"}, "reserved"),
        ({"token": "secret\n"}, "printable ASCII"),
        ({"token": "secret é"}, "printable ASCII"),
        ({"count": 3}, "printable ASCII text"),
        ({"token-bin": "secret"}, "must be bytes"),
        ({"x-request-id": "x" * 129}, "1 to 128"),
        ({"x-request-id": "a b"}, "no space"),
        ({"traceparent": TRACEPARENT.upper()}, "lower-case hex"),
        ({"traceparent": f"00-{'0' * 32}-{'2b' * 8}-01"}, "neither id zero"),
        ({"big": "x" * 7000}, "the limit is 6144"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_metadata_is_refused_by_name_before_anything_is_sent(ask, metadata, cause):
    for given in ({"metadata": metadata}, {"client": {"metadata": metadata}}):
        with pytest.raises(specpool.InvalidRequestError, match=cause) as caught:
            ask(f"127.0.0.1:{free_port()}", "generate", "x", **given)
        assert (caught.value.param, caught.value.request_id, "secret" in str(caught.value)) == ("metadata", None, False)


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_retries", -1), ("max_retries", None), ("timeout_s", "5"), ("timeout_s", math.nan), ("resume_s", None)],
)
def test_bad_settings_are_named(name, value):
    for kind in (specpool.Client, specpool.AsyncClient):
        with pytest.raises(specpool.InvalidRequestError, match=name):
            kind(**{name: value})
