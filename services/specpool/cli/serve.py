"""`specpool serve`: Redis, a gateway and the workers, as the same processes that pods run."""

import contextlib
import logging
import os
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial

from specpool.cli import local_redis, watchdog
from specpool.cli.gateway import KEY_VARIABLE, KEYS_VARIABLE, VLLM_KEY_VARIABLE, given_keys
from specpool.cli.pool_address import PASSWORDS
from specpool.cli.preflight import Launch, preflight
from specpool.cli.serve_commands import Command, gateway_command, worker_commands
from specpool.cli.supervisor import Supervisor
from specpool.host.ports import free_port, join_address, reachable_host

logger = logging.getLogger(__name__)

_CHECK_S = 0.2
_WORKERS_START_S = 3600
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def serve(args: Namespace) -> None:
    # Until there are children, the signals' default actions are a clean stop, even in the middle of a download.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for note in args.vllm_notes:
        logger.warning("%s", note)
    launch = preflight(args)
    redis_program = None if args.redis_url else local_redis.find_server()
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup stays in force
            signal.signal(number, _interrupt)
    with contextlib.suppress(KeyboardInterrupt), Supervisor() as supervisor:
        redis_url = args.redis_url
        if redis_program:
            redis_url = supervisor.start_redis(redis_program, args.stall_timeout)
        supervisor.wait_for("the workers to load", _WORKERS_START_S, _start_pool(supervisor, args, launch, redis_url))

        web, rpc = (join_address(reachable_host(args.host), port) for port in (launch.http_port, launch.grpc_port))
        web, rpc = (f"https://{web}", f"grpcs://{rpc}") if args.tls_cert else (f"http://{web}", rpc)
        logger.info("ready: OpenAI API at %s/v1, gRPC at %s; Ctrl-C stops", web, rpc)
        while True:
            time.sleep(_CHECK_S)
            supervisor.restart_the_failed()
    logger.info("stopped")


def _start_pool(supervisor: Supervisor, args: Namespace, launch: Launch, redis_url: str) -> Callable[[], bool]:
    """Returns how to tell that the pool is ready."""
    # Passwords and keys must not show in the process list. The private server has no password, and would refuse one.
    environment = {name: value for name, value in os.environ.items() if args.redis_url or name not in PASSWORDS}
    environment |= {"SPECPOOL_REDIS_URL": redis_url, KEY_VARIABLE: "", VLLM_KEY_VARIABLE: ""}

    def start(command: Command, keys: str = "") -> Callable[[], bool]:
        host, port = reachable_host(str(command.flags.get("host", "127.0.0.1"))), free_port()
        words = [sys.executable, "-P", "-m", "specpool", *command.words(drain_timeout=0, metrics_port=port)]
        is_ready = partial(watchdog.is_ready, host, port)
        liveness = watchdog.Liveness(partial(watchdog.ask_probes, host, port), args.stall_timeout)
        supervisor.start(command.name, words, environment | {KEYS_VARIABLE: keys}, is_ready, liveness)
        return is_ready

    is_ready = start(gateway_command(args, launch), " ".join(given_keys(args)))
    for command in worker_commands(args, launch):
        start(command)
    return is_ready


def _interrupt(number: int, frame: object) -> None:
    for other in _STOP_SIGNALS:  # a second signal must not cut the stop short
        signal.signal(other, signal.SIG_IGN)
    raise KeyboardInterrupt
