"""The parser of one command."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from typing import Any

from specpool.cli.vllm.rewriting import rewrite


def take_vllm_flags(parser: ArgumentParser) -> None:
    """Lets a command take vLLM's flags. `vllm_notes`, in what it parses, then says which of them are ignored."""
    parser.set_defaults(vllm_notes=())


class CommandParser(ArgumentParser):
    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> tuple[Any, list[str]]:
        if args is None or self.get_default("vllm_notes") is None:
            return super().parse_known_args(args, namespace)
        words, namespace = list(args), namespace or Namespace()
        if any(word.partition("=")[0] in ("-h", "--help") for word in words):
            return super().parse_known_args(["--help"], namespace)
        try:
            words, namespace.vllm_notes = rewrite(words, self._option_string_actions)
        except ArgumentTypeError as error:
            self.exit(2, f"{self.prog}: error: {error}\n")
        return super().parse_known_args(words, namespace)
