"""How a trace's context travels: from a caller as OTEL_PROPAGATORS says, and within the pool always in W3C's form."""

import contextlib
import logging
from collections.abc import Mapping
from importlib.metadata import entry_points

from opentelemetry.context import Context
from opentelemetry.propagators.textmap import Getter, TextMapPropagator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from specpool.telemetry.variables import choices

logger = logging.getLogger(__name__)

_W3C = TraceContextTextMapPropagator()
_GROUP = "opentelemetry_propagator"
# These quote a malformed header in a warning, and so would let a caller write to the log.
_QUOTING_LOGGERS = ("opentelemetry.trace.span", "opentelemetry.propagators")


class Propagators:
    """Stands in for `opentelemetry.propagate`, which raises on import at a name that it does not know."""

    def __init__(self) -> None:
        installed = {each.name: each for each in entry_points(group=_GROUP)}
        advice = "; a package such as opentelemetry-propagator-b3 adds others"
        names = choices("OTEL_PROPAGATORS", [*installed, "none"], advice) or ["tracecontext"]
        self._propagators: list[TextMapPropagator] = []
        # A gateway calls nobody that baggage could be for.
        for name in (each for each in names if "none" not in names and each != "baggage"):
            try:
                self._propagators.append(installed[name].load()())
            except Exception as error:
                logger.warning("OTEL_PROPAGATORS: ignoring %s, which cannot be loaded: %s", name, error)
        for name in _QUOTING_LOGGERS:
            logging.getLogger(name).setLevel(logging.CRITICAL)

    def parent_in(self, headers: Mapping[str, str]) -> Context:
        """Where a caller sends several forms, the last that is named wins."""
        context = Context()
        for propagator in self._propagators:
            with contextlib.suppress(Exception):  # a header that cannot be read only begins a new trace
                context = propagator.extract(headers, context, _HeaderGetter())
        return context


class _HeaderGetter(Getter[Mapping[str, str]]):
    """gRPC's names are all in lower case, and some propagators ask for others."""

    def get(self, carrier: Mapping[str, str], key: str) -> list[str] | None:
        return None if (value := carrier.get(key.lower())) is None else [value]

    def keys(self, carrier: Mapping[str, str]) -> list[str]:
        return [key.lower() for key in carrier]


def parent_of(carrier: Mapping[str, str]) -> Context:
    return _W3C.extract(carrier, Context())


def carrier_of(context: Context) -> dict[str, str]:
    carrier: dict[str, str] = {}
    _W3C.inject(carrier, context)
    return carrier
