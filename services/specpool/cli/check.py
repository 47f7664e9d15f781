"""`specpool check`, which `helm test` runs."""

import os
import random
import time
from argparse import Namespace

import grpc

from specpool.cli.clients import client_for
from specpool.client.connection import specpool_errors
from specpool.client.sync import Client
from specpool.core.kv_cache import BLOCK_TOKENS
from specpool.errors import DeadlineExceededError, SpecpoolError, UnavailableError
from specpool.host.secret import VARIABLE, caller_key, given_secret, pool_secret
from specpool.v1.common_pb2 import SamplingParams, WorkerStatus
from specpool.v1.worker_pb2 import Context, VerifyRequest, VerifyResponse
from specpool.v1.worker_pb2_grpc import TargetStub

_BLOCKS = 4
_RETRY_S = 1.0
_MISMATCH = "cannot serve in one pool"  # the one reason for not being ready that waiting will not cure


def check(args: Namespace) -> None:
    args.api_key = args.api_key or os.environ.get("SPECPOOL_API_KEY") or caller_key()
    with client_for(args) as client:
        _wait_until_ready(client, args.timeout)
        answer = client.generate("The sky is", max_tokens=8, ignore_eos=True, temperature=0, timeout_s=args.timeout)
        print(f"generated {answer.usage.completion_tokens} tokens: {answer.text!r}", flush=True)
        targets = [worker for worker in client.status().workers if worker.role == "target" and not worker.draining]
    if len(targets) < 2:
        if targets and given_secret():  # a target that started first may have another
            context = Context(token_ids=[0], sampling=SamplingParams(max_tokens=1))
            _verify(targets[0], VerifyRequest(context=context), args.timeout)
        print("there is one target, so KV has nowhere to move")
        return
    for sender, receiver in zip(targets, targets[1:] + targets[:1], strict=True):
        _move_kv(sender, receiver, args.timeout)
        print(f"KV moved from {sender.instance} ({sender.id}) to {receiver.instance} ({receiver.id})", flush=True)


def _wait_until_ready(client: Client, timeout_s: float) -> None:
    deadline_s, cause = time.monotonic() + timeout_s, ""
    while (left_s := deadline_s - time.monotonic()) > 0:
        try:
            if client.status().ready:
                return
            # A waiting request wakes a pool that has scaled to zero, and a refused one gives the gateway's reason.
            client.generate([0], max_tokens=1, timeout_s=left_s)
        except DeadlineExceededError:
            break
        except UnavailableError as error:
            if _MISMATCH in str(error):
                raise
            cause = f": {error}"
        time.sleep(_RETRY_S)
    raise UnavailableError(f"no target has taken a request within {timeout_s:g} s (--timeout){cause}")


def _move_kv(sender: WorkerStatus, receiver: WorkerStatus, timeout_s: float) -> None:
    """The prompt is new, so the receiver can have KV for it only from the sender."""
    failure = f"KV cannot move from {sender.instance} ({sender.address}) to {receiver.instance} ({receiver.address})"
    if sender.kv_id != receiver.kv_id:
        raise SpecpoolError(f"{failure}: their kernels, dtype or quantization differ")
    length = min(_BLOCKS, (min(sender.max_model_len, receiver.max_model_len) - 2) // BLOCK_TOKENS) * BLOCK_TOKENS
    tokens = random.choices(range(sender.vocab_size), k=length + 1)
    context = Context(token_ids=tokens, sampling=SamplingParams(max_tokens=1))
    _verify(sender, VerifyRequest(context=context), timeout_s)
    cached = _verify(receiver, VerifyRequest(context=context, pull_from=sender.id), timeout_s).cached_tokens
    if cached < length:
        raise SpecpoolError(
            f"{failure}: {cached} of {length} tokens arrived. Targets must reach each other on every TCP port; "
            "the second one's log has the cause"
        )


def _verify(worker: WorkerStatus, request: VerifyRequest, timeout_s: float) -> VerifyResponse:
    # Only a member of the pool can complete the handshake, so the secret reaches no other, whatever the address.
    # The import is late, since the SDK alone does without cryptography.
    from specpool.host.credentials import OPTIONS, PoolCredentials

    credentials = PoolCredentials(pool_secret())
    try:
        with (
            grpc.secure_channel(worker.stream_address, credentials.for_client, OPTIONS) as channel,
            specpool_errors(worker.stream_address),
        ):
            return TargetStub(channel).Verify(request, timeout=timeout_s, metadata=credentials.metadata)
    except UnavailableError as error:
        raise UnavailableError(
            f"cannot test the target {worker.id}; is {VARIABLE} the pool's secret? {error}"
        ) from error
