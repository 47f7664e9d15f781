"""The workers' own gRPC services."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from specpool.v1.common_pb2 import FINISH_REASON_LENGTH, SamplingParams
from specpool.v1.worker_pb2 import Context, GetWorkerStatusRequest, ProposeRequest, VerifyRequest
from specpool.v1.worker_pb2_grpc import DraftStub, TargetStub, WorkerStub
from support.deployment import worker_channel
from support.tiny import VOCAB, prompt
from support.waiting import wait_until


@pytest.fixture(scope="module")
def channels(pool):
    addresses = {"gateway": pool.address} | {worker.role: worker.address for worker in pool.workers()}
    opened = {role: worker_channel(address) for role, address in addresses.items()}
    yield opened
    for channel in opened.values():
        channel.close()


@pytest.mark.parametrize("role", ["gateway", "draft", "target"])
def test_every_server_has_health_and_reflection(role, channels):
    service = f"specpool.v1.{role.title()}"
    check = health_pb2_grpc.HealthStub(channels[role]).Check
    for name in ("", service):
        request = health_pb2.HealthCheckRequest(service=name)
        wait_until(lambda: check(request).status == health_pb2.HealthCheckResponse.SERVING)
    database = ProtoReflectionDescriptorDatabase(channels[role])
    assert service in database.get_services()
    assert database.FindFileContainingSymbol(service).package == "specpool.v1"


def test_a_worker_reports_its_status(pool, channels):
    status = WorkerStub(channels["draft"]).GetWorkerStatus(GetWorkerStatusRequest())
    assert (status.role, status.pid) == ("draft", pool.workers("draft")[0].pid)


def test_another_engine_can_speculate_with_propose_and_verify(pool, channels):
    options = {"seed": 4, "max_tokens": 50, "temperature": 0.7, "frequency_penalty": 0.4, "ignore_eos": True}
    context = Context(token_ids=prompt(20), prompt_length=20, sampling=SamplingParams(**options))
    accepted, finish_reason = 0, None
    while not finish_reason:
        proposal = DraftStub(channels["draft"]).Propose(ProposeRequest(context=context, k=3))
        assert proposal.start == len(context.token_ids)
        assert len(proposal.confidences) == len(proposal.token_ids) > 0
        assert all(0 < confidence <= 1 for confidence in proposal.confidences)
        reply = TargetStub(channels["target"]).Verify(
            VerifyRequest(context=context, draft_token_ids=proposal.token_ids)
        )
        context.token_ids.extend(reply.token_ids)
        accepted, finish_reason = accepted + reply.accepted_tokens, reply.finish_reason

    assert tuple(context.token_ids[20:]) == pool.client.generate(prompt(20), **options).token_ids
    assert finish_reason == FINISH_REASON_LENGTH
    assert accepted > 0
    wait_until(pool.is_idle)


def test_direct_calls_share_batches(pool, channels):
    batches = pool.total("batches", "target")
    requests = [VerifyRequest(context=Context(token_ids=prompt(3, seed))) for seed in range(200)]
    calls = [TargetStub(channels["target"]).Verify.future(request) for request in requests]
    assert all(len(call.result().token_ids) == 1 for call in calls)
    wait_until(pool.is_idle)
    assert pool.total("batches", "target") - batches < 200


def test_a_nonsense_draft_is_only_a_hint(channels):
    context = Context(token_ids=prompt(5), sampling=SamplingParams(temperature=0))
    verify = TargetStub(channels["target"]).Verify
    assert verify(VerifyRequest(context=context, draft_token_ids=[-1, 10**9])) == verify(VerifyRequest(context=context))


@pytest.mark.parametrize(
    ("context", "cause"),
    [
        (Context(), "empty"),
        (Context(token_ids=[VOCAB]), f"token id {VOCAB}"),
        (Context(token_ids=[1] * 2000), "too long"),
        (Context(token_ids=[1], prompt_length=2), "prompt_length"),
        (Context(token_ids=[1], sampling=SamplingParams(stop=["x"])), "stop strings"),
        (Context(token_ids=[1, 2], prompt_length=1, sampling=SamplingParams(max_tokens=1)), "max_tokens"),
    ],
)
def test_a_bad_context_is_refused(context, cause, channels):
    with pytest.raises(grpc.RpcError) as caught:
        TargetStub(channels["target"]).Verify(VerifyRequest(context=context))
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert cause in caught.value.details()


def test_steady_direct_calls_do_not_keep_pooled_requests_out(deploy):
    pool = deploy("emulated:rtx4090-qwen3")
    pool.add_target()
    (target,) = pool.ready().workers()
    stop = threading.Event()

    def call_again_and_again():
        with worker_channel(target.address) as channel:
            while not stop.wait(0.003):
                TargetStub(channel).Verify(VerifyRequest(context=Context(token_ids=[1, 2])))

    with ThreadPoolExecutor() as callers:
        try:
            for _ in range(4):
                callers.submit(call_again_and_again)
                time.sleep(0.013)  # out of step with each other
            wait_until(lambda: pool.total("rounds") > 40)
            assert len(pool.client.generate([1], max_tokens=3, timeout_s=20).token_ids) == 3
        finally:
            stop.set()
