"""`specpool bench`."""

import asyncio
import json
from argparse import Namespace
from pathlib import Path

from specpool.cli.values import writable
from specpool.client.connection import DEFAULT_ADDRESS
from specpool.errors import SpecpoolError, StartupError
from specpool_loadgen import workloads
from specpool_loadgen.arrivals import Schedule
from specpool_loadgen.drivers import Driver, GrpcDriver, OpenAiDriver
from specpool_loadgen.prompt_files import read_prompts
from specpool_loadgen.report import Objectives, summarize, table
from specpool_loadgen.runner import run

_RECORDED = ("workload", "prompts", "max_tokens", "ignore_eos", "temperature", "speculation", "seed")


def bench(args: Namespace) -> None:
    schedule = _schedule(args)
    output = writable(args.output) if args.output else None
    if args.prompts:
        requests = workloads.repeating(read_prompts(Path(args.prompts)))
    else:
        requests = workloads.BUILT_IN[args.workload](args.seed)
    options = {"temperature": args.temperature, "speculation": args.speculation}
    requests = workloads.with_options(requests, args.seed, args.max_tokens, args.ignore_eos, options)

    address = args.address or (None if args.url else DEFAULT_ADDRESS)
    driver: Driver = OpenAiDriver(args.url, args.model) if args.url else GrpcDriver(str(address), args.model)
    record = asyncio.run(run(driver, requests, schedule, status_address=address))
    result = summarize(record, Objectives(args.ttft_objective, args.tpot_objective))
    result["settings"] |= {name: getattr(args, name) for name in _RECORDED} | (
        {"workload": None} if args.prompts else {}
    )

    text = json.dumps(result, indent=2)
    print(text if args.json else table(result))
    if output:
        output.write_text(text + "\n")
    if result["errors"] and not result["completed"]:
        raise SpecpoolError(f"every request failed: {next(iter(result['error_messages']))}")


def _schedule(args: Namespace) -> Schedule:
    arrivals = args.arrivals or ("bursty" if args.burstiness else "poisson" if args.rate else "closed")
    if args.burstiness and (arrivals != "bursty" or not 0.01 <= args.burstiness <= 100):
        raise StartupError("--burstiness is for bursty arrivals, and from 0.01 to 100")
    if (arrivals == "closed") == bool(args.rate):
        raise StartupError("--rate goes with poisson and bursty arrivals, and they need it")
    if args.rate and args.clients:
        raise StartupError("--clients is for a closed loop, and --rate for an open one; give one of them")
    clients = None if args.rate else args.clients or 1
    return Schedule(
        clients=clients,
        rate=args.rate,
        burstiness=(args.burstiness or 3.0) if arrivals == "bursty" else 1.0,
        requests=args.requests or (None if args.duration else 8 * clients if clients else 100),
        duration_s=args.duration,
        warmup_s=args.warmup or 0.0,
        timeout_s=args.timeout,
        seed=args.seed,
    )
