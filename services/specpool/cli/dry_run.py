"""`specpool dry-run`: whether a member would start, as far as that shows without its device or its weights.

The chart runs it before an upgrade. So it refuses only what the member would, and passes whatever it cannot tell.
"""

import logging
from argparse import Namespace
from importlib.metadata import version
from pathlib import Path

from jinja2 import TemplateSyntaxError

from specpool.cli.gateway import defaults_of, read_files
from specpool.cli.parser import build_parser
from specpool.cli.pool_address import pool_address
from specpool.cli.preflight import check_runnable, open_beside, require_torch
from specpool.cli.worker_checks import check_head, check_worker_flags
from specpool.cluster.address import check_redis
from specpool.errors import InvalidRequestError, StartupError
from specpool.gateway.admission import Admission
from specpool.models.checkpoint import Checkpoint, fetch_weights, locate, open_checkpoint
from specpool.models.drafts import MTP, draft_form, may_be_head, open_draft, the_head
from specpool.models.emulated import Emulation, is_emulated
from specpool.models.learnable import check_learnable
from specpool.models.sources import remote
from specpool.models.tokenizer import Tokenizer, tokenizer_mismatch

logger = logging.getLogger(__name__)


def dry_run(args: Namespace) -> None:
    own = build_parser().parse_args([args.role, *args.words])
    if args.role != "gateway":
        check_worker_flags(own)
        _check_torch(own)
    if args.flags_only:
        print(f"the {args.role}'s flags are in order; no file was read")
        return
    address = pool_address(own)
    if args.check_redis:
        check_redis(address)
    if args.role == "gateway":
        _try_gateway(own)
    elif args.role == "target":
        _try_target(own)
    else:
        _try_draft(own, args.pool_model)
    print(f"found nothing that would stop the {args.role}")


def _check_torch(args: Namespace) -> None:
    require_torch()
    if args.device.startswith("cuda") and not is_emulated(args.model) and version("torch").endswith("+cpu"):
        raise StartupError(f"--device {args.device} needs a CUDA build of torch, and this is {version('torch')}")


def _try_gateway(args: Namespace) -> None:
    chat = read_files(args)[2]
    checkpoint = open_checkpoint(args.model, args.served_model_name)
    tokenizer = Admission(checkpoint, chat, defaults_of(args, checkpoint)).tokenizer
    try:
        if chat.template:
            tokenizer.render(chat.template, [{"role": "user", "content": "Hello"}], {})
    except InvalidRequestError as error:
        # A gateway would start, and then refuse every chat. But a sound template may well refuse this one.
        if isinstance(cause := error.__context__, TemplateSyntaxError):
            raise StartupError(f"--chat-template is no template: {cause.message} (line {cause.lineno})") from error


def _try_target(args: Namespace) -> None:
    check_head(args)
    target = open_checkpoint(args.model, args.served_model_name)
    target.check_length(args.max_model_len)
    Tokenizer(target)
    _try_model(args, args.model, target, args.quantization, args.tensor_parallel)
    drafts, _ = open_beside(args, args.model, target, [each for each in args.draft or () if _opens(each, target)])
    heads = [open_draft(args.head, target)] if args.head and _opens(args.head, target) else []
    the_head([*heads, *drafts.values()])
    for source, draft in drafts.items():
        _try_model(args, source, draft, draft_form(draft, args.draft_quantization))


def _try_draft(args: Namespace, pool_model: str | None) -> None:
    target = open_checkpoint(args.target) if args.target and not is_emulated(args.target) else None
    if target and not _opens(args.model, target):
        return
    draft = open_draft(args.model, target, args.served_model_name, args.vocabulary)
    if is_emulated(args.model):
        Emulation(args.model).stage("draft")
    if args.learn:
        check_learnable(args.model, draft)
    _try_model(args, args.model, draft, draft_form(draft, args.quantization))
    ours = Tokenizer(draft.tokenizer_source)
    try:
        theirs = Tokenizer(open_checkpoint(pool_model)) if pool_model else ours
    except StartupError as error:  # a draft need not be able to read its targets' files
        logger.warning("cannot tell whether the draft has its targets' tokenizer: %s", error)
        return
    if ours.id != theirs.id:
        raise StartupError(f"{tokenizer_mismatch(draft.name, theirs.name)}, unless the draft has --target")


def _try_model(args: Namespace, source: str, model: Checkpoint, quantization: str, ranks: int = 1) -> None:
    if is_emulated(source):
        return
    check_runnable(model, quantization, ranks, is_plain=args.kernels == "torch")
    if not remote(model.source):
        fetch_weights(model.source, model)  # which for a folder only looks


def _opens(draft: str, target: Checkpoint) -> bool:
    """Whether it opens without a download of weights. A head needs its own, and some of its target's."""
    if not may_be_head(draft):
        return True
    if _has_weights(target.source, target.folder) and (draft == MTP or _has_weights(draft, locate(draft)[0])):
        return True
    logger.warning("cannot tell whether %s fits %s, without downloading their weights", draft, target.name)
    return False


def _has_weights(source: str, folder: Path) -> bool:
    return is_emulated(source) or not remote(source) or any(folder.glob("*.safetensors"))
