"""The metadata that a caller adds to its calls. gRPC's own complaints about it name neither the entry nor the rule."""

import re
import sys
from collections.abc import Mapping

from specpool.errors import REQUEST_ID_KEY, InvalidRequestError

Metadata = Mapping[str, str | bytes]

REQUEST_ID_FORM = re.compile(r"[!-~]{1,128}")  # which can neither split a header nor forge a field of a log's line
_NAME = re.compile(r"[0-9A-Za-z_.-]+")
_RESERVED = re.compile(
    r"grpc-.*|connection|content-(length|type)|host|keep-alive|te|transfer-encoding|upgrade|user-agent"
)
_TEXT = re.compile(r"(?! )[ -~]*(?<! )"), "printable ASCII text, with no space at either end"
# A gateway would ignore other values of these, in silence.
_FORMS = {
    REQUEST_ID_KEY: (REQUEST_ID_FORM, "1 to 128 printable ASCII characters, with no space"),
    "traceparent": (
        re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"),
        "00-TRACE-SPAN-FLAGS, with 32, 16 and 2 lower-case hex digits, and neither id zero",
    ),
}
# Past 8 KiB, with its own entries, gRPC refuses some calls as RESOURCE_EXHAUSTED, which would pass for overload.
_MOST_BYTES, _ENTRY_BYTES = 6 << 10, 32


def merged(*layers: Metadata | None) -> dict[str, str | bytes]:
    """Checks the entries, and puts their names in lower case. A later layer's entry replaces an earlier one's."""
    entries: dict[str, str | bytes] = {}
    for layer in layers:
        if not isinstance(layer, Mapping | None):
            raise InvalidRequestError(f"metadata is a mapping, not {type(layer).__name__}", "metadata")
        for name, value in (layer or {}).items():
            if fault := _fault(name, value):  # which never quotes the value, since that may be a secret
                raise InvalidRequestError(f"metadata {name!r:.80} {fault}", "metadata")
            entries[name.lower()] = value
    if (size := sum(len(name) + len(value) + _ENTRY_BYTES for name, value in entries.items())) > _MOST_BYTES:
        rule = f"counting {_ENTRY_BYTES} for each entry, and the limit is {_MOST_BYTES}"
        raise InvalidRequestError(f"metadata has {size} bytes, {rule}", "metadata")
    return entries


def current_trace() -> dict[str, str]:
    """The current span's context, if the program uses OpenTelemetry."""
    carrier: dict[str, str] = {}
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(carrier)
    return carrier


def _fault(name: object, value: object) -> str | None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        return "needs a name of ASCII letters, digits, '-', '_' and '.'"
    if _RESERVED.fullmatch(name := name.lower()):
        return "is reserved for gRPC"
    if name.endswith("-bin"):
        return None if isinstance(value, bytes) else "must be bytes, since its name ends in -bin"
    form, rule = _FORMS.get(name, _TEXT)
    return None if isinstance(value, str) and form.fullmatch(value) else f"must be {rule}"
