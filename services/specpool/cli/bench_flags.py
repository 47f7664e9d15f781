"""The flags of `specpool bench`, most of which `simulate` has too."""

from argparse import ArgumentParser
from collections.abc import Callable
from typing import Any, TypeVar

from specpool.cli import values

WORKLOADS = ("chat", "paper", "uneven", "shared-prefix")
PROMPTS_HELP = "JSON, JSON lines, CSV, or text with one prompt a line"
_count = values.whole_number(1)

Value = TypeVar("Value")
Add = Callable[..., Any]


def several(parse: Callable[[str], Value]) -> Callable[[str], list[Value]]:
    """For a list with commas."""
    return lambda text: list(dict.fromkeys(parse(part.strip()) for part in text.split(",")))


def bench_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("what to drive").add_argument
    add("--address", metavar="HOST:GRPC_PORT", help="a gateway (default 127.0.0.1:50051); with --url, only its status")
    add("--url", help="any OpenAI-compatible server, such as http://127.0.0.1:8000/v1; OPENAI_API_KEY is sent if set")
    add("--model", help="default: the first that the server lists")

    group = parser.add_argument_group("what to send")
    source, add = group.add_mutually_exclusive_group(), group.add_argument
    source.add_argument("--workload", choices=WORKLOADS, default="chat", help="built in (default chat)")
    source.add_argument("--prompts", metavar="FILE", help=PROMPTS_HELP)
    add("--max-tokens", type=_count, metavar="N", help="default: the workload's own, or 128")
    add("--ignore-eos", action="store_true", help="always generate --max-tokens")
    add("--temperature", type=float, default=0.0, metavar="X", help="default 0")
    add("--speculation", type=values.speculation, metavar="auto|off|K", help="specpool only")
    add("--seed", type=int, default=0, help="for prompts, arrivals and sampling (default 0)")

    add = schedule_flags(parser)
    add("--timeout", type=values.seconds, default=600.0, metavar="SECONDS", help="for each request (default 600)")
    report_flags(parser)


def schedule_flags(parser: ArgumentParser) -> Add:
    add = parser.add_argument_group("when to send it").add_argument
    add("--arrivals", choices=("closed", "poisson", "bursty"), help="default: closed, or poisson with --rate")
    add("--clients", type=several(_count), metavar="N[,N...]", help="of a closed loop (default 1); a run for each")
    add("--rate", type=several(values.positive), metavar="R[,R...]", help="mean requests a second; a run for each")
    add("--burstiness", type=values.positive, metavar="CV", help="the gaps' spread (default 3; Poisson is 1)")
    add("--requests", type=_count, metavar="N", help="stop after so many (default: 8 a client, or 100 with --rate)")
    add("--duration", type=values.seconds, metavar="SECONDS", help="stop sending after this, not counting the warm-up")
    add("--warmup", type=values.seconds, metavar="SECONDS", help="left out of every figure")
    return add


def report_flags(parser: ArgumentParser) -> Add:
    add = parser.add_argument_group("what to report").add_argument
    add("--ttft-objective", type=values.positive, metavar="MS", help="time to first token")
    add("--tpot-objective", type=values.positive, metavar="MS", help="time for each later token")
    add("--json", action="store_true", help="print JSON in place of the text")
    add("--output", "-o", metavar="FILE", help="also write the JSON here")
    add("--html", metavar="FILE", help="write a report with charts, which needs no other file")
    return add
