"""What is simulated."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from specpool.core.kv_cache import BLOCK_TOKENS
from specpool.core.placement import Policy, Pooled
from specpool.errors import StartupError
from specpool.models.profile import Profile, StageProfile
from specpool.perf.batch_limits import BatchLimits
from specpool.perf.capacity import Device, Hardware, Split
from specpool.perf.host_cost import HostCost
from specpool.spec_decode.speculation import SpeculativeConfig
from specpool.v1.common_pb2 import WorkerStatus
from specpool_loadgen.simulator.overheads import Overheads
from specpool_loadgen.simulator.scripts import END, Script

_TARGETS_PER_GATEWAY = 2


@dataclass(frozen=True)
class Setup:
    profile: Profile
    split: Split
    target_limits: BatchLimits
    draft_limits: BatchLimits
    speculation: SpeculativeConfig = field(default_factory=lambda: SpeculativeConfig(lookup=False))
    shared_device: bool = False  # all workers take turns on one, as under `serve` on a CPU
    local_drafts: bool = False  # each target has a draft in its own process, beside any that `split` counts
    local_kv_ratio: float = 1.0  # tokens of KV that such a draft has for each of its target's
    is_memory_spare: bool = False  # as on a CPU, where such a draft takes none of its target's
    link_bytes_per_s: float | None = None  # None takes the profile's
    overheads: Overheads = field(default_factory=Overheads)
    host_speed: float = 1.0  # an emulated device's slowdown makes the host this much faster beside it
    policy: Policy = field(default_factory=Pooled)
    gateways: int | None = None  # None grows with the targets
    redis_masters: int = 1  # more make it a Cluster

    def stage(self, role: str) -> StageProfile:
        if stage := self.profile.target if role == "target" else self.profile.draft:
            return stage
        raise StartupError("the profile has no draft, so it can be simulated only with --drafts 0")

    def device(self, role: str, *, is_local: bool = False) -> Device:
        stage = self.stage(role)
        tokens = stage.kv_cache_bytes / stage.kv_bytes_per_token
        if self.local_drafts and not self.is_memory_spare and (is_local or role == "target"):
            tokens = self.tokens_beside_draft() * (self.local_kv_ratio if is_local else 1)
            if tokens < BLOCK_TOKENS:
                raise StartupError("the draft's weights leave the target no memory for KV, so it cannot be local")
        limits = self.target_limits if role == "target" else self.draft_limits
        return Device(stage.cost, limits, int(tokens) // BLOCK_TOKENS * BLOCK_TOKENS)

    def tokens_beside_draft(self) -> float:
        """The KV that a target would have with a local draft."""
        target, draft = self.stage("target"), self.stage("draft")
        if self.is_memory_spare:
            return target.kv_cache_bytes / target.kv_bytes_per_token
        both = target.kv_bytes_per_token + self.local_kv_ratio * draft.kv_bytes_per_token
        return (target.kv_cache_bytes - (draft.weight_bytes or 0)) / both

    def gateway_count(self) -> int:
        return self.gateways or math.ceil(self.split.targets / _TARGETS_PER_GATEWAY)

    def status(self, role: str, worker_id: str, partner: str = "") -> WorkerStatus:
        """What a worker's core starts from. A local draft has a `partner`."""
        device = self.device(role, is_local=bool(partner))
        return WorkerStatus(
            id=worker_id,
            role=role,
            instance=partner or worker_id,
            kv_id=role,
            vocab_size=END + 1,
            max_model_len=device.kv_tokens,
            max_batch_size=device.limits.batch_size,
            max_batch_tokens=device.limits.max_tokens,
            max_active_requests=device.limits.max_requests,
            kv_blocks=device.kv_tokens // BLOCK_TOKENS,
            kv_block_bytes=self.stage(role).kv_bytes_per_token * BLOCK_TOKENS,
        )

    def hardware(self) -> Hardware:
        """For the planner."""
        draft = self.device("draft") if self.profile.draft else None
        local, costs = self.device("draft", is_local=True) if self.local_drafts else None, self.overheads
        host = HostCost(*(s / self.host_speed for s in (costs.host_step_s, costs.host_request_s, costs.message_s)))
        return Hardware(self.device("target"), draft, self.profile.acceptance, self.speculation.k, local, host)


@dataclass(frozen=True)
class Subject:
    """A pair of models on a kind of device, with requests for them."""

    target: str
    draft: str
    setup: Setup
    scripts: Callable[[], Iterator[Script]]  # each call starts the same stream again
    profile_name: str = ""  # only to tell apart two profiles of one draft
    repeats: tuple["Subject", ...] = ()  # the same but for chance: other timings, prompts and luck

    @property
    def name(self) -> str:
        return f"{self.draft} ({self.profile_name})" if self.profile_name else self.draft
