"""What Responses and Messages share: bodies of any form, answers cut anywhere, reasoning, keys and broken streams."""

import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from api.templates import HERMES, QUESTION
from specpool.client.results import joined
from specpool.errors import InvalidRequestError
from specpool.gateway.chat.markers import END_THINK, MARKERS, THINK
from specpool.gateway.http.messages_reply import MessageOptions, MessageWriter
from specpool.gateway.http.messages_request import MessagesBody
from specpool.gateway.http.requests import parse
from specpool.gateway.http.responses_request import ResponsesBody
from specpool.limits import MAX_BODY_BYTES
from specpool.v1.common_pb2 import FINISH_REASON_LENGTH
from specpool.v1.gateway_pb2 import GenerateResponse, Summary, ToolCall
from support import doubles
from support.deployment import Deployment
from support.examples import seeded
from support.tiny import EOS, VOCAB
from support.web import fetch, openai_client

TEXT, SCHEMA = {"type": "text", "text": "a"}, {"type": "json_schema", "name": "n", "schema": {}}
RESPONSE = {
    "input": [
        {"role": "user", "content": [TEXT]},
        {"type": "reasoning", "summary": [TEXT]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "a"},
    ],
    "tools": [{"type": "function", "name": "f", "parameters": {}, "strict": True}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "f"}]},
    "text": {"format": SCHEMA},
    "reasoning": {"effort": "low"},
    "include": ["a"],
    "metadata": {"a": "b"},
    "seed": 1,
}
MESSAGE = {
    "max_tokens": 1,
    "system": [TEXT],
    "messages": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}, TEXT]},
    ],
    "tools": [{"name": "f", "input_schema": {}}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "output_config": {"format": SCHEMA, "effort": "low"},
    "stop_sequences": ["a"],
}
ROUTES = {"responses": {"input": "x"}, "messages": {"messages": QUESTION, "max_tokens": 900}}
COUNT = {"messages/count_tokens": {"messages": QUESTION}}
KEY = {"x-api-key": "red"}


def spoilt(value):
    """Every copy that has one part replaced."""
    yield from (None, True, -1, 10**30, float("nan"), "", "x" * 2000, [], [[]], {}, {"type": {}})
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for other in spoilt(value[key]):
            (copy := value.copy())[key] = other
            yield copy


@pytest.mark.parametrize(("kind", "sound"), [(ResponsesBody, RESPONSE), (MessagesBody, MESSAGE)], ids=["r", "m"])
def test_any_body_is_read_or_briefly_refused(kind, sound):
    def refusal(value):
        try:
            body = parse(kind, json.dumps(value).encode())
            body.chat().request()
            return body.settings() and "" if kind is ResponsesBody else ""
        except InvalidRequestError as error:
            return str(error)

    assert refusal(sound) == ""
    refusals = [text for text in map(refusal, spoilt(sound)) if text]
    assert len(refusals) > 200
    assert max(map(len, refusals)) < 400


PIECES = [
    *(GenerateResponse(reasoning=letter) for letter in "hm"),
    *(GenerateResponse(text=letter) for letter in "so"),
    GenerateResponse(tool_calls=[ToolCall(id="1", name="f", arguments="{")]),
    GenerateResponse(tool_calls=[ToolCall(arguments="}")]),
    GenerateResponse(text="!"),
    GenerateResponse(tool_calls=[ToolCall(index=1, id="2", name="g", arguments='{"a": 1, ')]),
    GenerateResponse(tool_calls=[ToolCall(index=1, arguments='"b": "cu')]),
    GenerateResponse(summary=Summary(finish_reason=FINISH_REASON_LENGTH)),
]


@seeded
@given(st.sets(st.integers(1, len(PIECES) - 1)))
def test_blocks_never_overlap_and_lose_nothing_however_the_rounds_fall(cuts):
    writer, edges = MessageWriter(MessageOptions([], shows_thinking=True), "id", "model"), sorted(cuts)
    stream = "".join(writer.events(joined(PIECES[a:b])) for a, b in zip([0, *edges], [*edges, None], strict=True))
    events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: ")][1:-2]
    texts, current = {}, None
    for event in events:
        if event["type"] == "content_block_start":
            assert current is None
            current, name = event["index"], event["content_block"].get("name", event["content_block"]["type"])
        assert event["index"] == current
        if event["type"] == "content_block_delta":
            texts[name] = texts.get(name, "") + list(event["delta"].values())[1]
        current = None if event["type"] == "content_block_stop" else current
    assert current is None
    assert texts == {"thinking": "hmunsigned", "text": "so!", "f": "{}", "g": '{"a": 1, "b": "cu'}


def test_a_call_that_is_cut_short_keeps_its_whole_arguments():
    message = json.loads(MessageWriter(MessageOptions([], shows_thinking=False), "id", "model").whole([joined(PIECES)]))
    assert [block.get("input", block.get("text")) for block in message["content"]] == ["so!", {}, {"a": 1}]
    assert message["stop_reason"] == "max_tokens"


@pytest.mark.parametrize("ending", ["}", ', "c": "cu'], ids=["whole", "cut short"])
def test_a_number_too_large_for_a_float_leaves_a_message_json(ending):
    call = ToolCall(id="1", name="f", arguments='{"a": -1e999, "b": 0.5' + ending)
    answer = GenerateResponse(tool_calls=[call], summary=Summary(finish_reason=FINISH_REASON_LENGTH))
    message = json.loads(MessageWriter(MessageOptions([], shows_thinking=False), "id", "model").whole([answer]))
    assert message["content"][0]["input"] == {"a": "-Infinity", "b": 0.5}


@pytest.fixture(scope="module")
def thinker(tiny, redis_server, tmp_path_factory):
    """It reasons, is slow, and has two tenants."""
    model, folder = tiny(template=HERMES, markers="plain"), tmp_path_factory.mktemp("thinker")
    with Deployment(redis_server, folder, model, "--api-key", "red", "blue", api_key="red") as pool:
        pool.add_target(using=doubles.SLOW_PASSES)
        yield pool.ready()


def test_reasoning_is_an_item_or_a_block_of_its_own(thinker):
    think, end = (VOCAB + list(MARKERS).index(marker) for marker in (THINK, END_THINK))
    options = {"seed": 1, "chat_template_kwargs": {"eager": True}, "logit_bias": {think: -100, end: -100, EOS: -100}}
    expected = thinker.client.chat(QUESTION, **options, thinking_token_budget=5, max_tokens=14)
    assert expected.reasoning and expected.text

    request = {"model": "tiny", "input": QUESTION, "extra_body": options | {"thinking_token_budget": 5}}
    with openai_client(thinker, "red") as api:
        *events, last = api.responses.create(**request, max_output_tokens=14, stream=True)
    assert [item.content[0].text for item in last.response.output] == [expected.reasoning, expected.text]
    assert "".join(each.delta for each in events if each.type == "response.reasoning_text.delta") == expected.reasoning
    assert last.response.usage.output_tokens_details.reasoning_tokens == expected.usage.reasoning_tokens

    def message(**more):
        body = {"messages": QUESTION, "max_tokens": 14} | options | more
        return json.loads(fetch(f"{thinker.url}/v1/messages", body, KEY)[1])

    thought, said = message(thinking={"type": "enabled", "budget_tokens": 5})["content"]
    assert (thought["thinking"], said["text"]) == (expected.reasoning, expected.text)
    unasked = message()
    assert [block["type"] for block in unasked["content"]] == ["text"]
    assert unasked["usage"]["output_tokens_details"] == {"thinking_tokens": 0}


def test_either_header_carries_a_key_and_tenants_share_no_cache(thinker):
    for route, body in (ROUTES | COUNT).items():
        for headers in ({}, {"x-api-key": "wrong"}, {"Authorization": "Bearer wrong"} | KEY):
            status, text = fetch(f"{thinker.url}/v1/{route}", body, headers)
            assert (status, json.loads(text)["error"]["type"]) == (401, "authentication_error")
    for route in ("version", "openapi.json", "v1/models"):
        assert [fetch(f"{thinker.url}/{route}", None, headers)[0] for headers in ({}, KEY)] == [401, 200]

    def is_cached(headers):
        body = {"messages": [{"role": "user", "content": "a secret " * 20}], "max_tokens": 1}
        return json.loads(fetch(f"{thinker.url}/v1/messages", body, headers)[1])["usage"]["cache_read_input_tokens"] > 0

    callers = (KEY, {"x-api-key": "blue"}, {"Authorization": "Bearer red"})
    assert [is_cached(headers) for headers in callers] == [False, False, True]
    assert "--urgent-tenant" in fetch(f"{thinker.url}/v1/responses", {"input": "x", "priority": -1}, KEY)[1]


def test_a_stream_that_breaks_ends_with_its_apis_error(tiny, deploy):
    pool = deploy(tiny(), "--outage-timeout=1")
    target = pool.add_target(using=doubles.SLOW_PASSES)
    with openai_client(pool.ready()) as api:
        options = {"body": ROUTES["messages"] | {"stream": True, "ignore_eos": True}, "cast_to": object}
        messages = api.post("/messages", **options, stream=True, stream_cls=openai.Stream[object])
        responses = api.responses.create(model="tiny", input="x", stream=True, extra_body={"ignore_eos": True})
        target.kill()
        for stream, kind in ((messages, "overloaded_error"), (responses, "server_error")):
            with pytest.raises(openai.APIError) as caught:
                list(stream)
            assert caught.value.body["type"] == kind


@pytest.mark.parametrize("route", ROUTES | COUNT)
def test_a_body_past_the_limits_is_refused(route, pool):
    status, text = fetch(f"{pool.url}/v1/{route}", b"{}", {"Content-Length": str(MAX_BODY_BYTES + 1)})
    assert (status, str(MAX_BODY_BYTES) in text) == (400, True)
    status, text = fetch(f"{pool.url}/v1/{route}", b'{"tools": ' + b"[" * 5000 + b"]" * 5000 + b"}")
    assert (status, "nested" in text) == (400, True)
