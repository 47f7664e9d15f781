"""Runs one benchmark: python -m benchmarks NAME [FLAGS...]. Without a name, it lists them."""

import argparse
import importlib
import sys
from pathlib import Path

# By folder, then by name. A name's module has underscores in place of its hyphens, and a function `main`.
BENCHMARKS = {
    "versions": {"release": "the working tree against a release: Redis, faults, tenants and speed"},
    "comparison": {"race": "specpool against llama.cpp and vLLM"},
    "speculation": {
        "floors": "`auto` against plain decoding and the best fixed k, on real models",
        "emulated-floors": "the same on emulated GPUs",
        "chart": "draws the results of those two",
        "steps": "how soon k settles after a change in load or acceptance",
        "techniques": "what each technique adds to one client's speed",
        "structured": "decoding speed with a JSON schema",
        "foreal": "the speed and accuracy of FoReaL-Decoding, on GSM8K",
        "learning": "what online learning adds to acceptance, and to the slowest requests",
        "training-prompts": "writes prompts for `train-draft` that no benchmark uses",
    },
    "engine": {
        "passes": "one forward pass, native against PyTorch",
        "perplexity": "what rounded weights cost in quality",
        "forms": "a model's memory and passes with rounded weights, or with adapters",
        "memory": "a worker's memory beyond its weights and KV",
    },
    "pooling": {
        "overhead": "what the pool adds to a round and to a request",
        "side-channel": "moving a request's KV against recomputing it",
        "paper": "NebulaSD's experiment",
        "bursts": "pooled against pinned placement, under a burst",
        "telemetry": "what metrics, logs and traces cost",
        "endurance": "many open streams, and memory over many requests",
        "batch": "`run-batch` against the saturated server, and its memory along 100,000 lines",
    },
    "fault_injection": {"simulated-faults": "a million simulated requests through 10,000 faults"},
    "production": {
        "rollouts": "time to first token through an upgrade, a new model and lost devices, on a real cluster",
        "sharing": "two models on one budget as their loads cross, beside a fixed split, on a real cluster",
    },
    "planning": {
        "splits": "the planner's split of devices against all others",
        "layouts": "the chosen layout against pooled, co-located and plain",
        "shifting-load": "the operator against fixed splits and scaling by utilization",
        "accuracy": "the simulator against running pools",
        "pool-costs": "the overheads that the simulator charges",
        "scaling": "capacity from 2 to 1,024 devices, simulated and live",
    },
}


def listing() -> str:
    lines = []
    for folder, benchmarks in BENCHMARKS.items():
        lines += [f"{folder}:", *(f"  {name:<17}{summary}" for name, summary in benchmarks.items())]
    return "\n".join(lines)


def main() -> None:
    folders = {name: folder for folder, benchmarks in BENCHMARKS.items() for name in benchmarks}
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        usage="%(prog)s NAME [FLAGS...]",
        epilog=listing(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", nargs="?", choices=folders, metavar="NAME", help="NAME --help lists its flags")
    name = parser.parse_args(sys.argv[1:2]).name
    if name is None:
        parser.print_help()
        return
    # This folder is an import root and not a package, so that gpu.py can run from it with nothing installed.
    sys.path.insert(0, str(Path(__file__).parent))
    sys.argv[:2] = [f"{parser.prog} {name}"]
    importlib.import_module(f"{folders[name]}.{name.replace('-', '_')}").main()


if __name__ == "__main__":
    main()
