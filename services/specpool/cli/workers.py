"""`specpool draft` and `specpool target`."""

import asyncio
import gc
from argparse import Namespace

from specpool.draft.service import serve_draft
from specpool.host.ports import listen
from specpool.pool.scripts import PoolAddress
from specpool.scheduling.batching import BatchLimits
from specpool.scheduling.speculation import DEFAULT_K
from specpool.target.service import serve_target
from specpool.worker.server import Placement
from specpool.worker.setup import Engine, EngineSettings, start_engine


def draft(args: Namespace) -> None:
    asyncio.run(serve_draft(*_start(args)))


def target(args: Namespace) -> None:
    pool_k = {"auto": DEFAULT_K, "off": 0}.get(args.speculation, args.speculation)
    asyncio.run(serve_target(*_start(args), pool_k, args.draft_wait))


def _start(args: Namespace) -> tuple[Engine, Placement]:
    placement = Placement(PoolAddress(args.redis_url, args.pool), args.host, args.grpc_port, args.shared_device)
    listen(args.host, args.grpc_port, "--grpc-port").close()
    settings = EngineSettings(
        source=args.model,
        name=args.served_model_name,
        dtype=args.dtype,
        quantization=args.quantization,
        kernels=args.kernels,
        threads=args.threads,
        max_model_len=args.max_model_len,
        kv_cache_bytes=args.kv_cache_size,
        limits=BatchLimits(args.max_batch_size, args.max_batch_tokens),
    )
    engine = start_engine(args.command, settings)
    gc.freeze()  # a full collection over torch's and transformers' objects would stall a round
    return engine, placement
