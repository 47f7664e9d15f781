"""From the engine's flags to its settings."""

from argparse import Namespace

from specpool.cli.parser import BATCH_DEFAULTS
from specpool.scheduling.batching import BatchLimits
from specpool.worker.setup import EngineSettings

_BATCHES_HELD = 8


def engine_settings(args: Namespace, role: str, source: str, name: str | None = None) -> EngineSettings:
    default_size, default_tokens = BATCH_DEFAULTS[role]
    size = args.max_batch_size or default_size
    return EngineSettings(
        source=source,
        name=name,
        dtype=args.dtype,
        quantization=args.quantization,
        kernels=args.kernels,
        threads=args.threads,
        max_model_len=args.max_model_len,
        kv_cache_bytes=args.kv_cache_size,
        host_cache_bytes=args.host_cache_size,
        limits=BatchLimits(
            batch_size=size,
            max_tokens=args.max_batch_tokens or default_tokens,
            max_requests=args.max_active_requests or _BATCHES_HELD * size,
        ),
    )
