"""What `specpool serve` checks and fetches before it starts anything, cheapest first. A dry run shares the checks."""

import importlib.machinery
import logging
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace

from specpool.cli import speculative_config
from specpool.cli.gateway import defaults_of, read_files
from specpool.cli.learning_flags import learning_folder
from specpool.cli.pool_address import pool_address
from specpool.cluster.address import check_redis
from specpool.errors import StartupError
from specpool.host.apart import in_new_process
from specpool.host.gpus import free_gpu_bytes
from specpool.host.memory_share import host_bytes_within, within
from specpool.host.ports import free_port, listen
from specpool.host.resources import free_memory_bytes
from specpool.models.checkpoint import Checkpoint, fetch_weights, on_the_hub, open_checkpoint
from specpool.models.drafts import draft_form, open_draft, the_head
from specpool.models.emulated import Emulation, is_emulated
from specpool.models.learnable import check_learnable, learning_bytes
from specpool.models.lora import Adapter, adapter_bytes, open_adapters
from specpool.models.lora_module import LoraModule
from specpool.perf.device_layout import WorkerDevice, WorkerGroup, assign_devices

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    target: Checkpoint
    drafts: dict[str, Checkpoint]  # by --draft. The draft workers' assignments are in the same order
    assignments: list[WorkerDevice]
    http_port: int
    grpc_port: int
    lora_modules: Sequence[LoraModule] = ()  # as folders, so that every target loads the same revision


def preflight(args: Namespace) -> Launch:
    require_torch()
    args.target = _model(args)
    speculative_config.apply(args, args.target)
    if args.learn and args.prefix_caching == "off":
        raise StartupError("--learn needs --prefix-caching on, since requests that share nothing teach nothing")
    if args.drafts and not args.draft:
        raise StartupError("--drafts needs --draft")
    workers = 1 if args.drafts is None else args.drafts
    with (
        listen(args.host, args.http_port or free_port(), "--http-port") as http,
        listen(args.host, args.grpc_port or free_port(), "--grpc-port") as rpc,
    ):
        ports = http.getsockname()[1], rpc.getsockname()[1]
    read_files(args)
    address = pool_address(args)
    if args.redis_url:
        check_redis(address)

    target = open_checkpoint(args.target, args.served_model_name)
    target.check_length(args.max_model_len)
    defaults_of(args, target)
    modules = args.lora_modules or []
    for name in (module.name for module in modules if module.name in args.model_alias):
        raise StartupError(f"{name} names both the model and an adapter; rename one")
    drafts, adapters = open_beside(args, args.target, target, args.draft if args.draft and workers else [])
    target = replace(target, head=the_head(list(drafts.values())))
    modules = [module._replace(path=str(each.path.parent)) for module, each in zip(modules, adapters, strict=True)]

    if is_emulated(args.target):
        roles = ["target"] * args.targets + ["draft"] * workers * len(drafts)
        return Launch(target, drafts, [WorkerDevice(role, "cpu", None, args.kv_cache_size) for role in roles], *ports)

    draft_device = args.draft_device or args.device
    gpu_bytes = [] if args.device == draft_device == "cpu" else free_gpu_bytes()
    if not gpu_bytes and "cuda" in args.device + draft_device:
        raise StartupError("torch sees no GPU: it needs NVIDIA's driver and a CUDA build of torch")

    def group(
        role: str, model: Checkpoint, count: int, device: str, dtype: str, form: str, ranks: int = 1
    ) -> WorkerGroup:
        check_runnable(model, form, ranks, is_plain=args.kernels == "torch" and role == "target")
        fetch_weights(model.source, model)
        dtype = model.resolve_dtype(dtype, on_gpu=(on_gpu := bool(gpu_bytes) and device != "cpu"))
        lora_bytes = adapter_bytes(adapters, dtype, on_gpu=on_gpu) if role == "target" else 0
        trainer_bytes = learning_bytes(model, on_gpu=on_gpu) // count if role == "draft" and args.learn else 0
        sizes = model.weight_bytes(dtype, form) + lora_bytes + trainer_bytes, model.kv_token_bytes(dtype, ranks)
        return WorkerGroup(role, model.name + " and its trainer" * bool(trainer_bytes), count, device, *sizes, ranks)

    groups = [group("target", target, args.targets, args.device, args.dtype, args.quantization, args.tensor_parallel)]
    for draft in drafts.values():
        # "auto" is counted as unquantized, since only the worker knows whether the tuned kernels will run.
        groups.append(group("draft", draft, workers, draft_device, "auto", draft_form(draft, args.draft_quantization)))
    share = None if args.kv_cache_size else args.gpu_memory_utilization
    if share and gpu_bytes:
        gpu_bytes = [within(*sizes, share) for sizes in zip(gpu_bytes, in_new_process(_gpu_sizes), strict=True)]
    host_bytes = host_bytes_within(free_memory_bytes(), None if gpu_bytes else share)
    assignments = assign_devices(groups, host_bytes, gpu_bytes, args.kv_cache_size, args.host_cache_size or 0)
    return Launch(target, drafts, assignments, *ports, modules)


def require_torch() -> None:
    """Without importing it."""
    if importlib.machinery.PathFinder.find_spec("torch") is None:
        raise ModuleNotFoundError(name="torch")


def open_beside(
    args: Namespace, source: str, target: Checkpoint, draft_sources: Sequence[str]
) -> tuple[dict[str, Checkpoint], list[Adapter]]:
    """The drafts, by their sources, and the adapters. Each must fit the target, which is from `source`."""
    if any(is_emulated(each) != is_emulated(source) for each in draft_sources):
        raise StartupError("an emulated device and a real model cannot serve in one pool")
    for each in (source, *draft_sources) if is_emulated(source) else ():
        Emulation(each).stage("draft" if each in draft_sources else "target")
    drafts = {each: open_draft(each, target, trim=args.draft_vocabulary) for each in draft_sources}
    for each, draft in drafts.items() if learning_folder(args, has_draft=bool(drafts)) else ():
        check_learnable(each, draft)
    return drafts, open_adapters(args.lora_modules or [], source, target)


def check_runnable(model: Checkpoint, quantization: str, ranks: int, *, is_plain: bool) -> None:
    """Before any weights download. It needs torch, which takes seconds, so the usual case does without."""
    if ranks > 1 or model.obstacle() or is_plain:
        in_new_process(_refuse_early, model, quantization, ranks)


def _model(args: Namespace) -> str:
    """With its --revision."""
    if not (source := str(args.target or "")):
        raise StartupError("name a model, as in `specpool serve MODEL`; put it before any flag that takes a list")
    if not args.revision:
        return source
    if is_emulated(source) or not (model := on_the_hub(source)):
        logger.warning("ignoring --revision: %s is not on the hub, and has no other", source)
        return source
    if model.revision not in (None, args.revision):
        raise StartupError(f"{source} and --revision {args.revision} name different revisions; keep one")
    return str(replace(model, revision=args.revision))


def _gpu_sizes() -> list[int]:
    from specpool.runner.loading import gpu_sizes_bytes

    return gpu_sizes_bytes()


def _refuse_early(model: Checkpoint, quantization: str, ranks: int) -> None:
    if ranks > 1:
        from specpool.runner.backends.cuda import weights

        if reason := weights.obstacle(model, ranks):
            raise model.refuse(f"the kernels for --tensor-parallel cannot run it: {reason}")
    else:
        from specpool.runner.backends.reference import model as plain

        if reason := plain.obstacle(model, quantization):
            raise model.refuse(reason)
