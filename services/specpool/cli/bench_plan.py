"""From the flags that `bench`, `simulate` and `advise` share to schedules, requests and output files."""

import json
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from specpool.cli.values import writable
from specpool.errors import StartupError
from specpool_loadgen import workloads
from specpool_loadgen.arrivals import Schedule
from specpool_loadgen.prompt_files import read_prompts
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


def request_source(args: Namespace, default_workload: str = "chat") -> Callable[[], Iterator[Request]]:
    """Each call starts the same endless stream again."""
    if args.prompts:
        prompts = read_prompts(Path(args.prompts))
        return lambda: workloads.repeating(prompts)
    return lambda: workloads.BUILT_IN[args.workload or default_workload](args.seed)


class Outputs:
    """Made before a long run, so that its results are not lost to a wrong path."""

    def __init__(self, args: Namespace, *flags: str) -> None:
        self._as_json = args.json
        self._paths = {flag: writable(text) for flag in ("output", "html", *flags) if (text := getattr(args, flag))}
        given = [getattr(args, flag, None) for flag in ("prompts", "measurements")]
        taken = {Path(text).resolve() for text in given if text}
        for path in self._paths.values():
            if path.resolve() in taken:
                raise StartupError(f"{path} is named twice, so it would be overwritten")
            taken.add(path.resolve())

    def report(self, result: Mapping[str, object], text: str) -> None:
        as_json = json.dumps(result, indent=2)
        self.write("output", lambda: as_json + "\n")
        print(as_json if self._as_json else text)

    def write(self, flag: str, content: Callable[[], str]) -> None:
        if path := self._paths.get(flag):
            try:
                path.write_text(content(), encoding="utf-8", errors="replace")
            except OSError as error:
                raise StartupError(f"cannot write {path}: {error.strerror}") from error
