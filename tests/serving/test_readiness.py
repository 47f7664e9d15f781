"""What load balancers and kubelets are told, on every port that tells it."""

import contextlib
import json
import os
import signal

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from specpool.host.ports import free_port
from support.waiting import wait_until
from support.web import fetch, metrics

DEVICE = "emulated:rtx4090-qwen3"
READY, UNREADY = {True}, {False}


def verdicts(address, *urls):
    """Of gRPC's health service, and of each URL."""
    with grpc.insecure_channel(address) as channel:
        status = HealthStub(channel).Check(HealthCheckRequest(), timeout=60).status
    return {status == HealthCheckResponse.SERVING, *({200: True, 503: False}[fetch(url)[0]] for url in urls)}


def has_started(port):
    with contextlib.suppress(OSError):
        return fetch(f"http://127.0.0.1:{port}/startupz")[0] == 200


def test_all_probes_follow_readiness_through_a_start_the_loss_of_redis_and_a_drain(deploy, own_redis):
    port, flags = free_port(), ("--api-key=k", "--drain-delay=600", "--drain-timeout=600", "--outage-timeout=600")
    pool = deploy(DEVICE, *flags, f"--metrics-port={port}", redis=own_redis, api_key="k").ready()
    gateway = (pool.address, f"{pool.url}/", f"{pool.url}/health", f"http://127.0.0.1:{port}/readyz")
    assert verdicts(*gateway) == UNREADY

    pool.add_target()
    (target,) = wait_until(pool.ready().workers)
    worker = (target.address, f"http://{target.metrics_address}/readyz")

    def registered():
        return [metrics(address)["registered"] for address in (pool.url, target.metrics_address)]

    wait_until(lambda: verdicts(*gateway) == verdicts(*worker) == READY and registered() == [1, 1])
    own_redis.kill()
    wait_until(lambda: registered() == [0, 0])
    assert not pool.client.status().ready

    # This one has never joined. By the time that it has started, the others have long had time to turn unready.
    pool.add_target(f"--metrics-port={(late_port := free_port())}")
    wait_until(lambda: has_started(late_port), 240)
    assert fetch(f"http://127.0.0.1:{late_port}/readyz")[0] == 503
    assert verdicts(*gateway) == verdicts(*worker) == READY

    own_redis.start()
    wait_until(lambda: registered() == [1, 1] and fetch(f"http://127.0.0.1:{late_port}/readyz")[0] == 200)
    os.kill(pool.gateway.pid, signal.SIGTERM)
    wait_until(lambda: verdicts(*gateway) == UNREADY)
    assert "draining" in fetch(f"{pool.url}/health")[1]
    assert pool.client.generate("a", max_tokens=2).usage.completion_tokens == 2


def test_a_gateway_turns_unready_once_it_gives_up_and_tells_only_its_tenants_why(deploy):
    pool = deploy(DEVICE, "--host=0.0.0.0", "--api-key=k", "--outage-timeout=0.1", api_key="k")
    target = pool.add_target()
    wait_until(lambda: pool.ready().client.status().ready)
    target.kill()
    wait_until(lambda: verdicts(pool.address, f"{pool.url}/", f"{pool.url}/health") == UNREADY)
    stranger, tenant = (
        json.loads(fetch(f"{pool.url}/", None, headers)[1])["error"]["message"] for headers in ({}, {"x-api-key": "k"})
    )
    assert stranger == "the gateway is not ready"
    assert tenant.startswith("gave up after 0.1 s")
