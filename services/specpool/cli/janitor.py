"""Cleans up after `specpool serve`, however it ends.

Run as a script, it leads the process group of serve's children and waits for its standard input to close, which
happens even when serve is killed outright. It imports nothing of specpool, to stay small.
"""

import os
import shutil
import signal
import sys
import time

_GRACE_S = 1.0


def main(folder: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    children_are_gone = sys.stdin.buffer.read()  # serve says so after an orderly stop
    if not children_are_gone:
        os.killpg(0, signal.SIGTERM)
        time.sleep(_GRACE_S)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1])
