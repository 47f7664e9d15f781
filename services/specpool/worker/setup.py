"""From a worker's settings to a loaded model with its KV and its cost model."""

import contextlib
import logging
import os
import secrets
import time
from dataclasses import dataclass, replace
from typing import cast

from specpool.core.kv_cache import BLOCK_TOKENS, blocks_for
from specpool.core.kv_groups import LEAST_STATES, STATES_PER_REQUEST, places_for
from specpool.errors import StartupError
from specpool.host.quiet import using_the_cores
from specpool.models import identity
from specpool.models.checkpoint import Checkpoint, fetch_weights, open_checkpoint
from specpool.models.drafts import draft_form, may_be_head, open_draft, the_head
from specpool.models.drafts.heads import Head
from specpool.models.emulated import is_emulated
from specpool.models.grammar import Grammars
from specpool.models.learnable import check_learnable, learning_bytes
from specpool.models.lora import open_adapters
from specpool.models.tokenizer import Tokenizer
from specpool.perf.batch_limits import BatchLimits
from specpool.perf.memory import format_size
from specpool.runner.kv_layout import KvSpace
from specpool.runner.model import Model, Swappable
from specpool.runner.ranks import Ranks
from specpool.runner.timing import TimedModel, measure
from specpool.v1.common_pb2 import AdapterStatus, WorkerStatus
from specpool.worker.learning.folder import prepare
from specpool.worker.learning.learner import Learning
from specpool.worker.loaders import EngineSettings, Loaded, load

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Engine:
    checkpoint: Checkpoint
    eos_ids: frozenset[int]
    grammars: Grammars
    sentence_ends: frozenset[int]
    model: TimedModel
    ranks: Ranks  # whose "store" parts hold the KV
    status: WorkerStatus  # all but the addresses and the counters
    learning: Learning | None = None


def start_engine(
    role: str, settings: EngineSettings, *, shares_device: bool = False, measure_thoroughly: bool = False
) -> Engine:
    def cores(*, alone: bool) -> contextlib.AbstractContextManager[None]:
        real = shares_device and not is_emulated(settings.source)
        return using_the_cores(alone=alone) if real else contextlib.nullcontext()

    started = time.monotonic()
    checkpoint = _open(role, settings)
    head = checkpoint if isinstance(checkpoint, Head) else None
    block = head.spec.block if head else None
    settings = replace(settings, quantization=draft_form(checkpoint, settings.quantization))
    if settings.learn:
        check_learnable(settings.source, checkpoint)
        prepare(settings.learn)
        fetch_weights(checkpoint.source, checkpoint)
        settings = replace(settings, learning_bytes=learning_bytes(checkpoint, on_gpu=settings.devices.is_cuda))
    if block:
        settings = replace(settings, limits=_for_blocks(settings.limits, block.size))
    checkpoint, length = _with_context(role, checkpoint, settings.max_model_len)
    adapters = open_adapters(settings.lora_modules, settings.source, checkpoint)
    listed = [AdapterStatus(name=each.name, digest=each.digest()) for each in adapters]
    with cores(alone=False):
        tokenizer = Tokenizer(checkpoint.tokenizer_source)
        grammars = Grammars(tokenizer, checkpoint.tokenizer_source.vocab_size, tokenizer.eos_ids)
        sentence_ends = tokenizer.sentence_ends() if role == "target" else frozenset()
        loaded = load(role, checkpoint, settings, length, adapters)
    model = loaded.model

    space = _kv_space(model, loaded.kv_bytes, settings.limits.max_requests, length)
    # A draft may have a shorter context than the pool: requests that outgrow it go on without drafts.
    required_length = settings.max_model_len if role == "target" else None
    if (tokens := space.runs * BLOCK_TOKENS) < (required_length or 1):
        raise _too_little_kv(checkpoint, loaded, space, length)
    if tokens < length:
        length = tokens
        logger.warning("the context is cut to %d tokens to fit the KV cache; --kv-cache-size raises it", length)
    host_blocks = loaded.host_bytes // model.block_bytes
    loaded.ranks.own.parts["store"] = model.allocate_kv(space.blocks, host_blocks, space.states)
    with cores(alone=True):
        cost = measure(
            model, settings.limits.max_tokens, length, space.runs, loaded.least_prices, thorough=measure_thoroughly
        )
    logger.info(
        "loaded in %.1f s: %s kernels, %s weights, KV for %d tokens (%s), %.1f ms a pass",
        time.monotonic() - started,
        model.kernels,
        model.dtype if model.quantization == "none" else model.quantization,
        tokens,
        format_size(space.end * model.block_bytes),
        1000 * (cost.seconds[0] + cost.logit_row_s),
    )
    form = {"kernels": model.kernels, "dtype": model.dtype, "quantization": model.quantization}
    features_id = checkpoint.features_id
    status = WorkerStatus(
        id=f"{role}-{secrets.token_hex(4)}",
        role=role,
        pid=os.getpid(),
        model=checkpoint.name,
        model_id=loaded.digest[:32],
        adapters=listed,
        tokenizer_id=tokenizer.id,
        vocab_size=model.vocab_size,
        max_model_len=length,
        dtype=model.dtype,
        quantization=model.quantization,
        kernels=model.kernels,
        method=checkpoint.method if role == "draft" else "",
        features_id=features_id,
        block_tokens=block.size if block else 0,
        most_draft_tokens=model.chain_steps if head else 0,
        kv_id=identity.kv_id(
            loaded.digest + features_id, block_bytes=model.block_bytes, devices=settings.devices.kind, **form
        ),
        kv_blocks=space.blocks,
        kv_windows=space.groups.windows,
        kv_states=space.states,
        kv_state_size=space.groups.state_size,
        kv_block_bytes=model.block_bytes * loaded.ranks.own.count,
        devices=",".join(settings.devices.names),
        host_blocks=host_blocks,
        max_batch_size=settings.limits.batch_size,
        max_batch_tokens=settings.limits.max_tokens,
        max_active_requests=places_for(settings.limits.max_requests, space.states),
        emulated_slowdown=loaded.slowdown,
    )
    timed = TimedModel(
        model, cost, loaded.least_prices, head.text_config.hidden_size if head else 0, status.block_tokens
    )
    place = settings.devices.names[0], loaded.threads
    learning = Learning(settings.learn, checkpoint, cast(Swappable, model), *place) if settings.learn else None
    return Engine(checkpoint, tokenizer.eos_ids, grammars, sentence_ends, timed, loaded.ranks, status, learning)


def _open(role: str, settings: EngineSettings) -> Checkpoint:
    if role == "draft":
        target = open_checkpoint(settings.target) if settings.target and not is_emulated(settings.target) else None
        return open_draft(settings.source, target, settings.name, settings.trim)
    target = open_checkpoint(settings.source, settings.name)
    drafts = [open_draft(each, target) for each in settings.drafts if may_be_head(each)]
    return replace(target, head=the_head(drafts))


def _with_context(role: str, checkpoint: Checkpoint, max_model_len: int | None) -> tuple[Checkpoint, int]:
    """Returns the checkpoint with the rope frequencies for its context, and that context's length."""
    if role == "target":
        checkpoint.check_length(max_model_len)
    checkpoint = checkpoint.for_length(max_model_len)
    length = min(max_model_len or checkpoint.max_length, checkpoint.max_length)
    if not max_model_len and length < checkpoint.longest_length:
        logger.warning(
            "the context is %d tokens. --max-model-len can raise it to %d, with other rope frequencies for all texts",
            length,
            checkpoint.longest_length,
        )
    return checkpoint, length


def _too_little_kv(checkpoint: Checkpoint, loaded: Loaded, space: KvSpace, length: int) -> StartupError:
    state_bytes = (space.end - space.blocks) * loaded.model.block_bytes
    states = f", after {format_size(state_bytes)} of recurrent state," if space.states else ""
    return StartupError(
        f"too little memory for KV: {format_size(loaded.kv_bytes)}{states} holds {space.runs * BLOCK_TOKENS} tokens "
        f"of {checkpoint.name}, and one request may need {length}. Raise --kv-cache-size or lower --max-model-len"
    )


def _for_blocks(limits: BatchLimits, size: int) -> BatchLimits:
    """A pass has room for each request's new tokens and its block, and leaves prompts their part."""
    if limits.max_tokens < 3 * size:
        raise StartupError(f"a head with blocks of {size} needs --max-batch-tokens of at least {3 * size}")
    return replace(limits, batch_size=min(limits.batch_size, limits.max_tokens // (3 * size)))


def _kv_space(model: Model, budget_bytes: int, requests: int, length: int) -> KvSpace:
    """What the most requests can use leaves the prefix cache plenty, and keeps a tiny model's block lists short.

    Recurrent states get up to half of the memory.
    """
    groups, blocks, states = model.kv_space.groups, budget_bytes // model.block_bytes, 0
    if groups.state_size:
        states = max(min(blocks // 2 // groups.state_size, 2 * STATES_PER_REQUEST * (requests + 1)), LEAST_STATES)
    most = (requests + 1) * blocks_for(length) * len(groups.windows)
    return KvSpace(min(max(blocks - states * groups.state_size, 0), most), states, groups)
