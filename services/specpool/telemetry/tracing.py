"""OpenTelemetry traces, set up by the standard OTEL_* variables."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from importlib.metadata import version

from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.trace import Tracer, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from specpool.errors import StartupError

_W3C = TraceContextTextMapPropagator()
_FLUSH_S = 1.0  # at exit, which a dead collector must not hold up


@contextlib.contextmanager
def tracing(role: str, instance: str | None = None) -> Iterator[Tracer | None]:
    """None unless an endpoint or an exporter is named. Spans leave from a thread of their own, through a bounded
    queue that drops what it cannot hold."""
    if not (exporter := _exporter()):
        yield None
        return
    own = {"service.name": f"specpool-{role}", "service.version": version("specpool")}
    own["service.instance.id"] = instance or f"{socket.gethostname()}-{os.getpid()}"
    provider = TracerProvider(
        resource=Resource.create(own).merge(OTELResourceDetector().detect()), shutdown_on_exit=False
    )
    provider.add_span_processor(BatchSpanProcessor(exporter))
    try:
        yield provider.get_tracer("specpool")
    finally:
        flusher = threading.Thread(target=provider.shutdown, daemon=True)
        flusher.start()
        flusher.join(_FLUSH_S)


def parent_of(carrier: Mapping[str, str]) -> Context:
    return _W3C.extract(carrier, Context())


def carrier_of(context: Context) -> dict[str, str]:
    carrier: dict[str, str] = {}
    _W3C.inject(carrier, context)
    return carrier


def is_sampled(context: Context) -> bool:
    return get_current_span(context).get_span_context().trace_flags.sampled


def record_span(
    tracer: Tracer, name: str, parent: Context, started_s: float, ended_s: float, attributes: Mapping[str, str | float]
) -> None:
    """For what has happened already. The times are `time.perf_counter`'s."""
    offset_ns = time.time_ns() - time.perf_counter_ns()
    span = tracer.start_span(name, parent, attributes=attributes, start_time=offset_ns + int(started_s * 1e9))
    span.end(offset_ns + int(ended_s * 1e9))


def _exporter() -> SpanExporter | None:
    def setting(name: str) -> str:
        return (
            os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
        ).strip()

    kind = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() or ("otlp" if setting("ENDPOINT") else "none")
    if kind == "none" or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    if kind == "console":
        return ConsoleSpanExporter()
    if kind != "otlp":
        raise StartupError(f"OTEL_TRACES_EXPORTER must be otlp, console or none, not {kind!r}")
    # Imported here, as each costs start-up time that a process without traces can spare.
    if (protocol := setting("PROTOCOL") or "grpc") == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    raise StartupError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf, not {protocol!r}")
