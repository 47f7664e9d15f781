"""The entry point: picks a command, and turns its errors into one line."""

import importlib
import os
import sys
from collections.abc import Sequence

from specpool.cli.parser import build_parser
from specpool.errors import SpecpoolError
from specpool.telemetry.logs import start_logging

# For each command: its module, which is imported only when it runs, and the extra that installs its dependencies.
_COMMANDS = {
    "serve": ("serve", "server"),
    "run-batch": ("run_batch", "server"),
    "gateway": ("gateway", "gateway"),
    "draft": ("workers", "server"),
    "target": ("workers", "server"),
    "dry-run": ("dry_run", "server"),
    "operator": ("operator", "operator"),
    "check": ("check", "gateway"),
    "download": ("download", "gateway"),
    "profile": ("profile", "server"),
    "train-draft": ("train_draft", "server"),
    "bench": ("bench", "bench"),
    "simulate": ("simulate", "bench"),
    "advise": ("advise", "bench"),
    "generate": ("clients", None),
    "chat": ("clients", None),
    "status": ("status", None),
}


def main(argv: Sequence[str] | None = None, **parts: object) -> int:
    """`parts` go to the command beside its flags. Experiments and tests give workers another policy or engine so."""
    words = list(sys.argv[1:] if argv is None else argv)
    args = build_parser().parse_args(words)
    module, extra = _COMMANDS[args.command]
    if args.command == "advise" and args.target:
        extra = "server"
    if args.command == "run-batch":  # which hands most of its words on to serve
        extra, parts = "bench" if args.url else extra, parts | {"words": words[words.index(args.command) + 1 :]}
    start_logging(args.command, args.log_format, args.log_level)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if args.command in ("serve", "gateway", "download", "dry-run"):
        # transformers would import torch if it could, at a cost of seconds and hundreds of megabytes.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        getattr(importlib.import_module(f"specpool.cli.{module}"), args.command.replace("-", "_"))(args, **parts)
    except ModuleNotFoundError as error:
        return _fail(args.command, f"{error.name} is missing; install specpool with its [{extra}] extra")
    except SpecpoolError as error:
        return _fail(args.command, str(error))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 141
    return 0


def _fail(command: str, message: str) -> int:
    print(f"specpool {command}: error: {message}", file=sys.stderr)
    return 1
