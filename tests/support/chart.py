"""The chart, rendered without a cluster."""

from pathlib import Path

import yaml

from support.programs import HELM_3, conda, run

ROOT = Path(__file__).parents[2]


def monitored_release():
    """By kind, for the release llm in the namespace ns."""
    values = [f"--set=monitoring.{part}.enabled=true" for part in ("podMonitor", "alerts", "dashboard")]
    values += ["--set=target.model=a/b", "--namespace=ns", "--kube-version=1.34.0"]
    text = run(conda(*HELM_3) / "helm", "template", "llm", ROOT / "helm/specpool", *values)
    return {each["kind"]: each for each in yaml.safe_load_all(text) if each}
