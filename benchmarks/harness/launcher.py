"""Runs a worker under a baseline's policy: python launcher.py POLICY draft|target [FLAGS...]"""

import multiprocessing
import os
import sys
import threading

from specpool.cli.main import main as run_command
from specpool_loadgen.baselines import policy_named


def main(argv: list[str]) -> int:
    if argv[1:2] not in (["draft"], ["target"]):
        raise SystemExit(__doc__)
    return run_command(argv[1:], policy=policy_named(argv[0]))


def run_forked(argv: list[str]) -> None:
    """It ends with the benchmark, even if that is killed."""

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    sys.exit(main(argv))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
