"""The flags of `specpool simulate`."""

from argparse import ArgumentParser

from specpool.cli import values
from specpool.cli.bench_flags import PROMPTS_HELP, WORKLOADS, Add, report_flags, schedule_flags

_MOST_WORKERS = 4096


def simulate_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("what to simulate")
    source, add = group.add_mutually_exclusive_group(required=True), group.add_argument
    source.add_argument("--profile", help="a file from `specpool profile`, or a built-in name such as rtx4090-qwen3")
    source.add_argument("--measurements", metavar="FILE", help="from `advise --save`: real costs, prompts and drafts")
    add("--draft", metavar="MODEL", help="which of the measured drafts (default: the first)")
    drafts, targets = (values.several(values.whole_number(least, _MOST_WORKERS)) for least in (0, 1))
    add("--drafts", type=drafts, metavar="M[,M...]", help="default 1, if the profile has a draft and it is not local")
    add("--targets", type=targets, metavar="N[,N...]", help="default 1; a run for each with each M")
    budget = values.whole_number(1, _MOST_WORKERS)
    add("--budget", type=budget, metavar="DEVICES", help="in place of M and N: the planner picks them for each load")
    add("--shared-device", action="store_true", help="all workers take turns on one device, as under `serve` on a CPU")
    add("--local-drafts", action="store_true", help="each target has a draft of its own, as with `target --draft`")
    add("--acceptance", type=values.share, metavar="SHARE", help="default: the profile's")
    add("--speculation", type=values.speculation, default="auto", metavar="auto|off|K")
    for name, unit in (("batch-size", "REQUESTS"), ("batch-tokens", "TOKENS"), ("active-requests", "N")):
        add(f"--max-{name}", type=values.count, metavar=unit, help="of a target (default: as on the profile's device)")
    draft_limit_flags(add)

    add = parser.add_argument_group("what the pool costs").add_argument
    add("--link-gbps", type=values.positive, metavar="GBIT_PER_S", help="of each worker (default: the profile's)")
    add("--ideal", nargs="?", const="both", choices=("links", "pool", "both"), help="what takes no time (default both)")
    host_speed_flag(add)
    summary = "pinned never moves a request, and restless moves each one every round"
    add("--placement", choices=("pooled", "pinned", "restless"), default="pooled", help=summary)

    group = parser.add_argument_group("what to send")
    source, add = group.add_mutually_exclusive_group(), group.add_argument
    source.add_argument("--workload", choices=WORKLOADS, help="built in (default paper)")
    source.add_argument("--prompts", metavar="FILE", help=f"{PROMPTS_HELP}; four bytes count as a token")
    add("--max-tokens", type=values.count, metavar="N", help="of every answer (default: the workload's own, or 128)")
    add("--seed", type=int, default=0, help="the same seed gives the same result (default 0)")
    schedule_flags(parser)
    report_flags(parser)


def draft_limit_flags(add: Add) -> None:
    for name, unit in (("max-batch-size", "REQUESTS"), ("max-batch-tokens", "TOKENS")):
        add(f"--draft-{name}", type=values.count, metavar=unit, help=f"as --{name} of `specpool draft`")


def host_speed_flag(add: Add) -> None:
    summary = "of Redis's and the workers' cores, over an AMD EPYC core's; to match an emulated pool, its slowdown"
    add("--host-speed", type=values.positive, default=1.0, metavar="X", help=summary)
