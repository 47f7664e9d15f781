"""A request as the event loop knows it: serialized, as parsing a large one would hold up every stream."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from google.protobuf.message import DecodeError, Message

from specpool.errors import InvalidRequestError
from specpool.gateway.admission import Admission, Admitted, ModelLimits, count_answers
from specpool.gateway.grammars import may_need_grammar
from specpool.gateway.offload import Lane, lane_for
from specpool.v1.gateway_pb2 import GenerateRequest

AnyMessage = TypeVar("AnyMessage", bound=Message)

READ_ON_THE_LOOP_BYTES = 1 << 14  # of a body
# Of a request that has only its prompts to tokenize. Tokenizing this much takes about a millisecond.
_ADMITTED_ON_THE_LOOP_BYTES, _ADMITTED_ON_THE_LOOP_ANSWERS = 1 << 11, 4
_MOST_NAMED = 4096  # characters, which no real name or hash has


class Outline(NamedTuple):
    packed: bytes
    is_chat: bool
    n: int
    answers: int
    priority: int
    lane: Lane  # for its admission
    model: str
    model_id: str | None  # of the weights that began an answer that it resumes

    @classmethod
    def of(cls, admission: Admission, request: GenerateRequest, adapters: Sequence[str] | None) -> "Outline":
        if adapters is not None:  # or only admission can tell, once there is a target
            admission.check_model(request.model, adapters)
        answers, packed, is_chat = count_answers(request), request.SerializeToString(), request.HasField("chat")
        if may_need_grammar(request):
            lane: Lane = "grammar"
        elif (
            is_chat
            or request.bad_words
            or request.HasField("thinking_token_budget")
            or answers > _ADMITTED_ON_THE_LOOP_ANSWERS
        ):
            lane = lane_for(len(packed))
        else:
            lane = lane_for(len(packed), _ADMITTED_ON_THE_LOOP_BYTES)
        model_id = next(filter(None, (each.start.model_id[:_MOST_NAMED] for each in request.resume)), None)
        n, model = max(request.n, 1), request.model[:_MOST_NAMED]
        return cls(packed, is_chat, n, answers, request.priority, lane, model, model_id)


def admit_packed(admission: Admission, packed: bytes, bounds: ModelLimits) -> list[Admitted]:
    return admission.admit(GenerateRequest.FromString(packed), bounds)


def unpack(kind: type[AnyMessage], packed: bytes) -> AnyMessage:
    """For what a client has sent."""
    try:
        message = kind.FromString(packed)
    except DecodeError:
        raise InvalidRequestError(f"the request is not a valid {kind.__name__}") from None
    message.DiscardUnknownFields()  # or every answer would carry a copy to its workers
    return message
