"""Which targets can run a request that names a LoRA adapter.

Targets of one pool may differ in their adapters, as they do in a rolling upgrade. Until its first token a request takes
any version of the name, and from then on only the one that made that token.
"""

from collections.abc import Collection, Iterable, Mapping

from specpool.core.generation import Generation
from specpool.v1.common_pb2 import AdapterStatus


def adapter_key(name: str, digest: str = "") -> str:
    """Empty for the base model. Without a digest, it stands for every version."""
    return name and f"{name}@{digest}"


def needed_key(generation: Generation) -> str:
    spec = generation.spec
    return adapter_key(spec.adapter, spec.adapter_digest if generation.model_id else "")


def served_keys(adapters: Iterable[AdapterStatus]) -> frozenset[str]:
    """All that a target with these adapters can run."""
    return frozenset({"", *(adapter_key(each.name, digest) for each in adapters for digest in ("", each.digest))})


class AdapterDirectory:
    """What a gateway knows of each target's adapters. They never change, since a target that restarts has a new id."""

    def __init__(self) -> None:
        self._digests: dict[str, dict[str, str]] = {}  # by target, and then by name

    def update(self, listed: Mapping[str, Iterable[AdapterStatus]], kept: Collection[str]) -> None:
        """Forgets the targets that are neither listed nor kept."""
        known = {target: own for target, own in self._digests.items() if target in kept or target in listed}
        new = (target for target in listed if target not in known)
        self._digests = known | {target: {each.name: each.digest for each in listed[target]} for target in new}

    def digest(self, target: str, name: str) -> str:
        """Empty if the target has no such adapter."""
        return self._digests.get(target, {}).get(name, "")

    def serves(self, target: str, generation: Generation) -> bool:
        if not (name := generation.spec.adapter):
            return True
        digest = self.digest(target, name)
        return bool(digest) and needed_key(generation) in (adapter_key(name), adapter_key(name, digest))

    def first(self, targets: Iterable[str], generation: Generation) -> str | None:
        return next((target for target in targets if self.serves(target, generation)), None)
