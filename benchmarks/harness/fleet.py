"""Emulated workers that start and drain like pods, and share a profile that can be edited under load."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from importlib.resources import files
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.forked_rig import ForkedRig
from harness.trials import GPU_FLAGS

Flags = Mapping[str, Mapping[str, object]]  # by role

# Assumed: a card that costs half as much, and is bound by compute from a few tokens on.
CHEAP_DRAFT_MS = {"1": 4.0, "8": 5.0, "32": 11.0, "128": 35.0, "1024": 130.0}


class Fleet:
    def __init__(self, rig: ForkedRig, path: Path, flags: Flags) -> None:
        self.rig = rig
        self.processes: dict[str, BaseProcess] = {}  # by instance, whose name starts with its role
        self._path = path
        self._flags = flags

    def start(self, role: str) -> str:
        instance = f"{role}-{len(self.processes)}"
        flags: dict[str, object] = {**GPU_FLAGS, "instance": instance, "drain_timeout": None}
        flags |= {"lookup": "off"} if role == "target" else {}  # on random letters, n-grams are right by luck
        flags |= self._flags.get(role, {})
        self.rig.add(role, "pooled", **flags)
        self.processes[instance] = self.rig.processes[-1]
        return instance

    def set_acceptance(self, acceptance: float) -> None:
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps(json.loads(self._path.read_text()) | {"acceptance": acceptance}))
        partial.replace(self._path)


@contextlib.contextmanager
def fleet(
    drafts: int, targets: int, slowdown: float, *, cheap_drafts: bool = False, flags: Flags | None = None
) -> Iterator[Fleet]:
    profile = json.loads(files("specpool.models").joinpath("profiles/rtx4090-qwen3-assumed-3ms-draft.json").read_text())
    if cheap_drafts:
        profile["draft"]["pass_ms_by_tokens"] = CHEAP_DRAFT_MS
    with TemporaryDirectory() as folder:
        path = Path(folder, "profile.json")
        path.write_text(json.dumps(profile))
        with ForkedRig(f"emulated:{path},slowdown={slowdown}") as rig:
            workers = Fleet(rig, path, flags or {})
            for role in ["draft"] * drafts + ["target"] * targets:
                workers.start(role)
            rig.workers("target")
            yield workers
