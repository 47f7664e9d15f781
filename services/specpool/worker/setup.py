"""From a worker's settings to a loaded model with its KV."""

import logging
import os
import secrets
import time
from dataclasses import dataclass

from specpool.engine.loading import choose_kernels, load_model
from specpool.engine.model import Model
from specpool.errors import StartupError
from specpool.host.resources import free_memory_bytes, usable_cores
from specpool.models.checkpoint import Checkpoint, fetch_weights, open_checkpoint
from specpool.models.tokenizer import Tokenizer
from specpool.scheduling.batching import BatchLimits, Scheduler
from specpool.scheduling.blocks import BLOCK_TOKENS, BlockManager, blocks_for
from specpool.scheduling.memory import ACTIVATION_BYTES, format_size, kv_budget
from specpool.v1.common_pb2 import WorkerStatus

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineSettings:
    source: str  # a hub name or a folder
    name: str | None
    dtype: str
    quantization: str
    kernels: str
    threads: int | None
    max_model_len: int | None
    kv_cache_bytes: int | None
    limits: BatchLimits


@dataclass(frozen=True)
class Engine:
    checkpoint: Checkpoint
    model: Model
    scheduler: Scheduler
    status: WorkerStatus  # all but the address and the counters


def start_engine(role: str, settings: EngineSettings) -> Engine:
    started = time.monotonic()
    checkpoint = open_checkpoint(settings.source, settings.name)
    # A draft may have a shorter context than the pool: requests that outgrow it go on without drafts.
    required_length = settings.max_model_len if role == "target" else None
    checkpoint.check_length(required_length)
    tokenizer_id = Tokenizer(checkpoint).id
    fetch_weights(settings.source, checkpoint)

    path = choose_kernels(checkpoint, settings.kernels)
    weight_bytes = checkpoint.weight_bytes(settings.dtype, path.quantization(settings.quantization))
    fixed = {f"the weights of {checkpoint.name}": weight_bytes, "activations": ACTIVATION_BYTES}
    budget = kv_budget(free_memory_bytes(), fixed, 1, settings.kv_cache_bytes)
    threads = settings.threads or usable_cores()
    logger.info("loading %s (%s)", checkpoint.name, format_size(weight_bytes))
    model = load_model(checkpoint, path, dtype=settings.dtype, quantization=settings.quantization, threads=threads)

    length = min(settings.max_model_len or checkpoint.max_length, checkpoint.max_length)
    # Twice what a full batch can use leaves the prefix cache plenty, and keeps a tiny model's block lists short.
    blocks = min(budget // model.block_bytes, 2 * settings.limits.max_requests * blocks_for(length))
    if blocks * BLOCK_TOKENS < (required_length or 1):
        raise StartupError(
            f"too little memory for KV: {format_size(budget)} holds {blocks * BLOCK_TOKENS} tokens of "
            f"{checkpoint.name}, and one request may need {length}. "
            "Raise --kv-cache-size or lower --max-model-len"
        )
    if blocks * BLOCK_TOKENS < length:
        length = blocks * BLOCK_TOKENS
        logger.warning("the context is cut to %d tokens to fit the KV cache; --kv-cache-size raises it", length)
    model.allocate_kv(blocks)
    logger.info(
        "loaded in %.1f s: %s kernels, %d threads, %s weights, KV for %d tokens (%s)",
        time.monotonic() - started,
        model.kernels,
        threads,
        "int8" if model.quantization == "int8" else model.dtype,
        blocks * BLOCK_TOKENS,
        format_size(blocks * model.block_bytes),
    )
    status = WorkerStatus(
        id=f"{role}-{secrets.token_hex(4)}",
        role=role,
        pid=os.getpid(),
        model=checkpoint.name,
        tokenizer_id=tokenizer_id,
        vocab_size=model.vocab_size,
        max_model_len=length,
        dtype=model.dtype,
        quantization=model.quantization,
        kernels=model.kernels,
        kv_blocks=blocks,
    )
    return Engine(checkpoint, model, Scheduler(BlockManager(blocks), settings.limits), status)
