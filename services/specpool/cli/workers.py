"""`specpool draft` and `specpool target`."""

import gc
import os
import socket
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import uvloop
from opentelemetry.trace import Tracer

from specpool.cli.engine_settings import engine_settings
from specpool.cli.learning_flags import learning_folder, sample_tokens
from specpool.cli.parser import TECHNIQUES
from specpool.cli.pool_address import pool_address
from specpool.cli.values import fixed_k
from specpool.cli.worker_checks import check_head, check_worker_flags
from specpool.core.placement import Policy, Pooled
from specpool.core.worker import WorkerSettings
from specpool.host import secret
from specpool.host.ports import advertised_host, listen
from specpool.models.emulated import pace_of
from specpool.models.learnable import learning_bytes
from specpool.runner.model_thread import ModelThread
from specpool.spec_decode.speculation import SpeculativeConfig
from specpool.telemetry.endpoint import Endpoint
from specpool.telemetry.pulse import Pulse
from specpool.telemetry.tracing import tracing
from specpool.worker.server import Site, WorkerServer
from specpool.worker.setup import Engine, start_engine

_YOUNG_OBJECTS = 50_000  # before a collection. A step makes thousands, and nearly all are gone by the next
_DRAFT_FLAGS = ("quantization", "max_batch_size", "max_batch_tokens", "kv_cache_size")


def work(args: Namespace, policy: Policy | None = None, start: Callable[..., Engine] = start_engine) -> None:
    async def serve(engine: Engine, drafts: list[Engine], site: Site) -> None:
        model_thread = ModelThread(Pulse("the model loop", args.stall_timeout))
        device, timeout_s = args.shared_device or "", args.transfer_timeout * pace_of(engine.status)
        settings = WorkerSettings(
            device or engine.status.id * bool(drafts), timeout_s, policy or Pooled(), bool(device)
        )
        speculation = _speculation(args, engine) if args.command == "target" else None
        settings = replace(settings, sample_tokens=sample_tokens(args) if speculation else 0)

        def local(draft: Engine) -> WorkerServer:
            own_site = replace(site, port=0, stream_port=0, endpoint=Endpoint(args.host, 0))
            own_settings = replace(settings, policy=Pooled())
            own_settings.policy.partner = engine.status.id
            return WorkerServer(draft, own_site, own_settings, None, model_thread)

        await WorkerServer(engine, site, settings, speculation, model_thread).serve(list(map(local, drafts)))

    check_worker_flags(args)
    with tracing(args.command, args.instance) as tracer:
        site, drafts = _site(args, tracer), []
        settings = engine_settings(args, args.command, args.model, args.served_model_name)
        if args.command == "draft":
            settings = replace(
                settings, target=args.target, trim=args.vocabulary, learn=learning_folder(args, has_draft=True)
            )
        else:
            check_head(args)
            settings = replace(settings, drafts=tuple(filter(None, [args.head, *(args.draft or ())])))
            learn = learning_folder(args, has_draft=bool(args.draft))
            drafts = _local_drafts(args, start, learn) if args.draft else []
            spared = (learning_bytes(each.checkpoint, on_gpu=settings.devices.is_cuda) for each in drafts if learn)
            settings = replace(settings, learning_bytes=sum(spared))
        engine = start(args.command, settings, shares_device=bool(args.shared_device))
        gc.freeze()  # a full collection over torch's and transformers' objects would stall a round
        gc.set_threshold(_YOUNG_OBJECTS)
        uvloop.run(serve(engine, drafts, site))


draft = target = work


def _speculation(args: Namespace, engine: Engine) -> SpeculativeConfig:
    return SpeculativeConfig(
        k=fixed_k(args.speculation),
        most_k=args.max_speculation,
        draft_wait_s=args.draft_wait * pace_of(engine.status),
        sentence_ends=engine.sentence_ends,
        lookup_history_tokens=args.lookup_history,
        **{name: getattr(args, name) == "on" for name in TECHNIQUES},
    )


def _local_drafts(args: Namespace, start: Callable[..., Engine], learn: Path | None) -> list[Engine]:
    """They load first, so that the target can take all the memory that is left."""
    flags = {name: getattr(args, f"draft_{name}") for name in _DRAFT_FLAGS} | {
        "dtype": "auto",
        "max_active_requests": None,
    }
    names = args.draft_name or [None] * len(args.draft)
    own = (
        engine_settings(Namespace(**vars(args) | flags), "draft", *each) for each in zip(args.draft, names, strict=True)
    )
    return [start("draft", replace(each, target=args.model, trim=args.draft_vocabulary, learn=learn)) for each in own]


def _site(args: Namespace, tracer: Tracer | None) -> Site:
    if secret.is_loopback(args.host):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # NCCL would listen on the first outside interface
    site = Site(
        pool=pool_address(args),
        host=args.host,
        port=args.grpc_port,
        stream_port=args.stream_port,
        advertised_host=args.advertise_host or advertised_host(args.host),
        instance=args.instance or socket.gethostname(),
        endpoint=Endpoint(args.host, args.metrics_port),
        drain_timeout_s=args.drain_timeout,
        tracer=tracer,
        secret=secret.pool_secret(),
    )
    listen(args.host, args.grpc_port, "--grpc-port").close()
    listen(args.host, args.stream_port, "--stream-port").close()
    listen(site.advertised_host, 0, "--advertise-host").close()
    return site
