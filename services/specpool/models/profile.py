"""The profile file: what a device's passes cost. `specpool profile` writes one, and an emulated device reads one."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from specpool.errors import StartupError
from specpool.models.stored import read_stored
from specpool.perf.cost import CostModel

VERSION = 1

_Positive = Annotated[float, Field(gt=0)]
_Price = Annotated[float, Field(ge=0)]
_Count = Annotated[int, Field(gt=0)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)


class StageProfile(_Section):
    model: str
    kv_bytes_per_token: _Count
    kv_cache_bytes: _Count
    weight_bytes: _Count | None = None  # what a local draft takes from its target's KV, beside its own
    pass_ms_by_tokens: Annotated[dict[_Count, _Positive], Field(min_length=1)]
    logit_row_ms: _Price = 0
    context_token_ms: _Price = 0
    attention_pair_ms: _Price = 0

    @classmethod
    def of(cls, model: str, kv_bytes_per_token: int, kv_cache_bytes: int, cost: CostModel) -> Self:
        return cls(
            model=model,
            kv_bytes_per_token=kv_bytes_per_token,
            kv_cache_bytes=kv_cache_bytes,
            pass_ms_by_tokens={tokens: _ms(seconds) for tokens, seconds in zip(cost.tokens, cost.seconds, strict=True)},
            logit_row_ms=_ms(cost.logit_row_s),
            context_token_ms=_ms(cost.context_token_s),
            attention_pair_ms=_ms(cost.attention_pair_s),
        )

    @cached_property
    def cost(self) -> CostModel:
        tokens = tuple(sorted(self.pass_ms_by_tokens))
        prices = (self.logit_row_ms, self.context_token_ms, self.attention_pair_ms)
        seconds = tuple(self.pass_ms_by_tokens[count] / 1000 for count in tokens)
        return CostModel(tokens, seconds, *(price / 1000 for price in prices))


class Profile(_Section):
    format: Literal["specpool-profile"]
    version: Literal[1]
    device: str
    basis: Literal["measured", "extrapolated", "assumed"]
    notes: list[str] = []
    acceptance: Annotated[float, Field(ge=0, le=1)] = 0.73
    link_bytes_per_s: _Positive = 25e9 / 8
    host_bytes_per_s: _Positive = 26e9
    host_cache_bytes: Annotated[int, Field(ge=0)] = 0
    target: StageProfile
    draft: StageProfile | None = None


def profile_path(name: str) -> Path:
    """`name` is that of a built-in profile, or the path of a file."""
    shipped = {path.stem: path for path in Path(__file__).with_name("profiles").glob("*.json")}
    if not (path := shipped.get(name) or Path(name).expanduser()).is_file():
        raise StartupError(f"unknown profile {name!r}: give a file, or one of {', '.join(sorted(shipped))}")
    return path


def read_profile(path: Path) -> Profile:
    return read_stored(path, Profile, VERSION, "profile")


def _ms(seconds: float) -> float:
    return float(f"{seconds * 1000:.4g}")
