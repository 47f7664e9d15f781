"""From the flags that `bench`, `simulate` and `advise` share to schedules and requests."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from specpool.errors import StartupError
from specpool_loadgen import workloads
from specpool_loadgen.arrivals import Schedule
from specpool_loadgen.prompt_files import read_prompts
from specpool_loadgen.repeats import Repeats
from specpool_loadgen.workloads import Request


def schedules(args: Namespace, timeout_s: float = Schedule.timeout_s) -> list[Schedule]:
    """One for each load, lightest first."""
    arrivals = args.arrivals or ("bursty" if args.burstiness else "poisson" if args.rate else "closed")
    if args.burstiness and (arrivals != "bursty" or not 0.01 <= args.burstiness <= 100):
        raise StartupError("--burstiness is for bursty arrivals, and from 0.01 to 100")
    if (arrivals == "closed") == bool(args.rate):
        raise StartupError("--rate goes with poisson and bursty arrivals, and they need it")
    if args.rate and args.clients:
        raise StartupError("--clients is for a closed loop, and --rate for an open one; give one of them")
    return [
        Schedule(
            clients=None if args.rate else load,
            rate=load if args.rate else None,
            burstiness=(args.burstiness or 3.0) if arrivals == "bursty" else 1.0,
            requests=args.requests or (None if args.duration else 100 if args.rate else 8 * load),
            duration_s=args.duration,
            warmup_s=args.warmup or 0.0,
            timeout_s=timeout_s,
            seed=args.seed,
        )
        for load in sorted(args.rate or args.clients or [1])
    ]


def request_stream(args: Namespace) -> Iterator[Request]:
    """An endless stream, for a real server."""
    return _source(args, "chat")()


def request_source(args: Namespace) -> Callable[[], Iterator[Request]]:
    """For the simulator. Each call starts the same endless stream again."""
    source = _source(args, "paper")
    return lambda: _never_repeating(source())


def _source(args: Namespace, default_workload: str) -> Callable[[], Iterator[Request]]:
    if args.prompts:
        prompts = read_prompts(Path(args.prompts))
        return lambda: workloads.repeating(prompts)
    return lambda: workloads.BUILT_IN[args.workload or default_workload](args.seed)


def _never_repeating(requests: Iterator[Request]) -> Iterator[Request]:
    """Simulated requests have no salts. Shifting a group's tokens does the same, and keeps its common prefixes."""
    from specpool_loadgen.simulator.scripts import END, estimated_tokens  # `bench` runs without the engine

    repeats = Repeats()
    for request in requests:
        if shift := repeats.group_of(request):
            yield replace(request, prompt=[(token + shift) % END for token in estimated_tokens(request)], messages=None)
        else:
            yield request
