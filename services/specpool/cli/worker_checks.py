"""What a worker refuses before it loads anything. None of it needs torch, so a dry run can ask too."""

from argparse import Namespace

from specpool.cli import speculative_config
from specpool.cli.learning_flags import learning_folder
from specpool.errors import StartupError
from specpool.host import secret
from specpool.models.drafts import may_be_head
from specpool.models.emulated import is_emulated


def check_worker_flags(args: Namespace) -> None:
    """It reads no file. A target's --speculative-config is turned into the flags that it stands for."""
    if not (secret.is_loopback(args.host) or secret.given_secret()):
        raise StartupError(f"to listen on {args.host}, set {secret.VARIABLE} to the same random text on every member")
    if args.command != "target":
        return
    speculative_config.apply(args, args.model)
    learning_folder(args, has_draft=bool(args.draft))
    if not args.draft:
        return
    if args.shared_device or args.tensor_parallel > 1:
        raise StartupError(
            "--draft does not go with --shared-device or --tensor-parallel; run `specpool draft` instead"
        )
    if not (args.draft_kv_cache_size or all(map(is_emulated, args.draft))):
        raise StartupError("--draft needs --draft-kv-cache-size, or the draft would take the target's memory")
    if len(args.draft_name or args.draft) != len(args.draft):
        raise StartupError("give --draft-name once for each --draft, or not at all")


def check_head(args: Namespace) -> None:
    if args.head and not may_be_head(args.head):
        raise StartupError(f"--head is {args.head}, which is no head. Other drafts need nothing of a target")
