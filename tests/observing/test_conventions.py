"""A gateway's span, beside OpenTelemetry's own list of the GenAI attributes."""

import asyncio

from opentelemetry.context import Context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as conventions

from specpool.core.waits import Cause, Wait
from specpool.gateway.context import CHAT, COMPLETION, RequestContext
from specpool.v1.common_pb2 import FINISH_REASON_LENGTH, SamplingParams
from specpool.v1.gateway_pb2 import Summary
from specpool.v1.pool_pb2 import RequestSpec


def spans_of(operation, serve, error_type=None):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    async def call():
        serve(context := RequestContext(operation, "base", {}, provider.get_tracer("test"), Context()))
        context.end(error_type, 1)

    asyncio.run(call())
    return exporter.get_finished_spans()


def test_a_stream_that_is_cut_short_is_described_by_the_conventions():
    def serve(context):
        context.operation = CHAT
        context.admitted(RequestSpec(adapter="sql", sampling=SamplingParams(top_k=5, seed=1)), [0, 1], 2, 0)
        context.is_streamed, context.first_token_s = True, 0.25
        context.summaries[1] = Summary(finish_reason=FINISH_REASON_LENGTH, reasoning_tokens=3)

    span = spans_of(COMPLETION, serve, "cancelled")[-1]
    assert span.name == "chat sql"
    assert (
        dict(span.attributes).items()
        >= {
            conventions.GEN_AI_OPERATION_NAME: "chat",
            conventions.GEN_AI_REQUEST_MODEL: "sql",
            conventions.GEN_AI_REQUEST_CHOICE_COUNT: 2,
            conventions.GEN_AI_REQUEST_STREAM: True,
            conventions.GEN_AI_RESPONSE_TIME_TO_FIRST_CHUNK: 0.25,
            conventions.GEN_AI_RESPONSE_FINISH_REASONS: ("error", "length"),
            conventions.GEN_AI_USAGE_REASONING_OUTPUT_TOKENS: 3,
        }.items()
    )
    known = {value for name, value in vars(conventions).items() if name.startswith("GEN_AI_")}
    assert {name for name in span.attributes if name.startswith("gen_ai.")} <= known


def test_tokenizing_is_not_taken_for_inference():
    (span,) = spans_of("tokenize", lambda context: None)
    assert set(span.attributes) == {"specpool.request_id", "specpool.response_id"}


def test_many_answers_waits_make_few_spans_but_the_longest_is_among_them():
    def serve(context):
        for seconds in [1] * 500 + [9]:
            context.note(Wait(Cause.NO_SLOT, 0, seconds))

    seconds = [round((span.end_time - span.start_time) / 1e9) for span in spans_of(CHAT, serve) if span.name == "queue"]
    assert seconds == [1] * 64 + [9]
