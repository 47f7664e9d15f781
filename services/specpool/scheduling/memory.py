"""How much memory goes to KV."""

from collections.abc import Mapping

from specpool.errors import StartupError

PROCESS_BYTES = 400 << 20  # Python and torch
ACTIVATION_BYTES = 200 << 20
MOST_DEFAULT_KV_BYTES = 4 << 30
LEAST_DEFAULT_KV_BYTES = 32 << 20


def kv_budget(free_bytes: int, fixed_bytes: Mapping[str, int], workers: int, requested_bytes: int | None) -> int:
    """KV bytes for each of `workers`, once the named fixed costs are paid. The default takes half of the rest."""
    spare = free_bytes - sum(fixed_bytes.values())
    default = min(max(spare // 2 // workers, LEAST_DEFAULT_KV_BYTES), MOST_DEFAULT_KV_BYTES)
    budget = requested_bytes or default
    if budget * workers > spare:
        costs = {**fixed_bytes, "KV": budget * workers}
        needs = ", ".join(f"{format_size(size)} for {name}" for name, size in costs.items())
        raise StartupError(
            f"too little memory: {format_size(free_bytes)} is free, but this needs {needs}. "
            "Try --quantization int8, a smaller --kv-cache-size or a smaller model"
        )
    return budget


def format_size(size_bytes: int) -> str:
    unit, shift = ("GiB", 30) if size_bytes >= 1 << 30 else ("MiB", 20) if size_bytes >= 1 << 20 else ("KiB", 10)
    return f"{size_bytes / (1 << shift):.1f} {unit}"
