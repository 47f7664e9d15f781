"""The chart and the operator on a real cluster, which comes from tests/cluster."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests"))
