"""A gateway's core: the one record of each request's tokens, and of which target may add to them."""

import itertools
from collections.abc import Iterable, Mapping

from specpool.core.blame import FATAL, Blame, Fate
from specpool.core.commands import Deliver, Found
from specpool.core.epochs import Epochs
from specpool.core.generation import Generation
from specpool.core.granter import Granter
from specpool.core.known_targets import KnownTargets
from specpool.core.node import Clock, Loss, Node
from specpool.core.placement import Load
from specpool.core.pool_writer import AUDIT_S, PoolWriter, Synced
from specpool.core.prefix import RunningHash, prefix_hashes, salt_of
from specpool.core.prefix_finder import PrefixFinder
from specpool.core.queue_waits import QueueWaits, Waited
from specpool.core.subset import Listing
from specpool.core.waits import Cause
from specpool.errors import AbandonedError, InvalidRequestError, OverloadedError, SpecpoolError
from specpool.v1.common_pb2 import AdapterStatus
from specpool.v1.pool_pb2 import Commit, Envelope, Release, RequestSpec

MOST_UNREAD = 256  # commits. A request whose client is this far behind leaves the pool until it has caught up
MIXED_MODELS = "the pool's model has changed, and no answer mixes two"

_SWEEP_S = 1.0
_STALL_S = 3600.0  # the last resort for a request whose target lives but never serves it
_TOLD_AT_ONCE = 2  # targets that hear straight away that the backlog has grown. The others do at the next beat


class GatewayCore(Node):
    def __init__(self, gateway_id: str, clock: Clock, waited: Waited | None = None) -> None:
        """`waited` hears of each wait for a target, as that ends."""
        super().__init__(clock)
        self.resubmissions = 0
        self.generations: dict[int, Generation] = {}
        self._id = gateway_id
        self._numbers = itertools.count(1)
        self._blame = Blame(self.fail, self._end_hold, self._dial)
        self._targets = targets = KnownTargets(gateway_id, self._streams, self._is_open)
        self.subset, self._placer = targets.subset, targets.placer
        self._epochs = epochs = Epochs(gateway_id, targets, clock, self._to)
        self._writer = writer = PoolWriter(self.generations, clock)
        self._finder = finder = PrefixFinder(self.generations, self.subset.chosen, clock)
        self._waits = waits = QueueWaits(clock, self._placer.rooms, waited)
        self._granter = Granter(
            self.generations, targets, epochs, writer, finder, waits, clock, self._to, self._outlived_model
        )
        self.stranded = self._granter.stranded
        self._told: set[str] = set()  # of the backlog, since the last beat
        self._swept_s = clock()

    @property
    def wake_s(self) -> float:
        if self._granter.claims or self._granter.unplaced:
            return self._clock()
        return min(super().wake_s, self._writer.wake_s, self._finder.wake_s)

    def discover(
        self,
        listing: Listing,
        model_ids: Mapping[str, str],
        adapters: Mapping[str, Iterable[AdapterStatus]] | None = None,
    ) -> None:
        """Takes targets that run the right model, the hash of each one's weights, and its adapters."""
        requests = len(self.generations)
        for generation in self._targets.update(listing, model_ids, adapters or {}, requests, self.stranded):
            del self.stranded[generation]
            self._granter.enqueue(generation)
        self.keep_dialing(self.subset.chosen)

    def submit(self, spec: RequestSpec, tokens: list[int], model_id: str = "") -> Generation:
        """The core owns `tokens` from now on. They may go beyond the prompt, if `model_id` has made the rest."""
        now_s, is_new = self._clock(), len(tokens) == spec.prompt_length
        hashes = RunningHash(tokens), prefix_hashes(tokens, salt_of(spec))
        generation = Generation(next(self._numbers), spec, tokens, model_id, *hashes, now_s, now_s, is_new)
        self.generations[generation.id] = generation
        self._waits.begin(generation, Cause.REDIS)
        self._finder.ask(generation)
        self._granter.enqueue(generation)
        return generation

    def cancel(self, generation: Generation) -> None:
        if self.generations.pop(generation.id, None):
            self.stranded.pop(generation, None)
            self._waits.end(generation)
            self._granter.withdraw(generation)

    def read(self, generation: Generation) -> None:
        """The client has taken one of the request's commits."""
        generation.unread -= 1
        if generation.is_paused and generation.unread <= MOST_UNREAD // 4 and generation.id in self.generations:
            generation.is_paused, generation.advanced_s = False, self._clock()
            self._granter.enqueue(generation)

    def waiting(self) -> list[Generation]:
        """Those in the queue."""
        return [each for each in self.generations.values() if each.key and not each.holder]

    def fail(self, generations: Iterable[Generation], kind: type[SpecpoolError], message: str) -> None:
        for generation in list(generations):
            if generation.id in self.generations:
                self._commands.append(Deliver(generation.id, kind(message)))
                self.cancel(generation)

    def synced(self, outcome: Synced) -> None:
        self._granter.has_grown |= self._writer.is_requeuing  # those tickets were not there when the targets were told
        new = self._writer.end(outcome)
        if outcome is Synced.FULL:
            self.fail(new, OverloadedError, "Redis is out of memory")
        else:
            self._granter.consider(new)

    def found(self, found: Found) -> None:
        self._granter.consider(self._finder.end(found))

    def _received(self, peer: str, envelope: Envelope) -> None:
        if envelope.load:
            self._heard(Load.unpack(envelope.load), envelope.heard_assignments)
        for commit in envelope.commits:
            if generation := self._held(commit.key, peer):
                self._append(generation, commit)
        for release in envelope.releases:
            self._released(peer, release)
        for key in envelope.landed:
            self._epochs.landed(key)
        if claims := envelope.claims:
            self._granter.claimed(peer, claims)
        if envelope.HasField("alone"):
            self._blame.alone[peer] = envelope.alone
            if gateway_of(envelope.alone) == self._id:
                self._to(peer).knows_alone = envelope.alone

    def _held(self, key: str, peer: str) -> Generation | None:
        generation = self._epochs.by_key.get(key)
        return generation if generation and generation.key == key and generation.holder == peer else None

    def _append(self, generation: Generation, commit: Commit) -> None:
        """Compare-and-append: the key has vouched for the epoch, and the length and the hash do for the tokens."""
        if commit.length != len(generation.tokens) or commit.hash != generation.hash.digest():
            self._waits.failed_over(generation)
            self._resubmit(generation)
            return
        if commit.error:
            self.fail([generation], InvalidRequestError if commit.is_invalid else SpecpoolError, commit.error)
            return
        tokens = commit.token_ids[:]
        generation.tokens += tokens
        generation.hash.extend(tokens)
        generation.model_id, generation.draft_id = self._targets.model_ids[generation.holder], commit.draft_id
        generation.advanced_s, generation.unread = self._clock(), generation.unread + 1
        generation.probation -= 1
        if generation.probation == 0:
            generation.crashes = generation.deaths = generation.silences = 0
        self._commands.append(Deliver(generation.id, commit))
        if commit.finish_reason:
            generation.holder = ""  # the target has removed it already, so it is sent no cancel
            self.cancel(generation)
        elif generation.unread >= MOST_UNREAD:
            generation.is_paused = True
            self._waits.begin(generation, Cause.SLOW_CLIENT)
            self._granter.withdraw(generation)
        elif generation.standby and generation.standby.has_landed:
            self._promote(generation)

    def _heard(self, load: Load, assignments: int) -> None:
        was = self.subset.chosen.get(load.id)
        self.subset.heard(load)
        self._placer.heard(load, assignments)
        if load.draining and not (was and was.draining):
            self._move_requests()
        elif self._granter.backlog and self._placer.has_room(load.id) and load.id not in self._told:
            self._greet(load.id)

    def _move_requests(self) -> None:
        for generation, heir in self._placer.moves(self.generations.values()):
            if self._targets.can_take(heir, generation):
                self._epochs.add_standby(generation, heir)

    def _released(self, peer: str, release: Release) -> None:
        generation = self._epochs.by_key.get(release.key)
        if generation and generation.standby and generation.standby.key == release.key:
            self._epochs.drop_standby(generation)
        elif generation := self._held(release.key, peer):
            if release.suspicion and self._blame.suspected(peer, generation, release.key):
                self.fail([generation], SpecpoolError, f"{FATAL}: {release.suspicion}")
            elif release.is_refusal:
                generation.holder = ""  # the target never took it, so it has no KV and is sent no cancel
                self._granter.enqueue(generation)
            elif release.moves_on and self._targets.can_take(heir := self._placer.after(peer), generation):
                self._epochs.begin(generation)
                self._epochs.assign(generation, heir)
                self._writer.note(generation, AUDIT_S)
            elif release.is_preempted:
                self._waits.begin(generation, Cause.FAIR_SHARE if release.is_for_fair_share else Cause.PREEMPTED)
                self._resubmit(generation)
            else:
                self._waits.failed_over(generation)
                self._resubmit(generation)

    def _greet(self, peer: str) -> None:
        self._to(peer).digest.CopyFrom(self._placer.digest(peer, has_backlog=bool(self._granter.backlog)))
        if self._granter.backlog:
            self._told.add(peer)

    def _beat(self) -> None:
        super()._beat()
        self._told.clear()
        self._placer.review()
        if retired := [peer for peer in self.peers if peer not in self.subset.chosen]:
            used = {each.holder for each in self.generations.values()}
            used |= {each.standby.target for each in self.generations.values() if each.standby}
            for peer in (each for each in retired if each not in used):
                self._hang_up(peer)
        self._move_requests()

    def _opened(self, peer: str) -> None:
        self._blame.opened(peer)

    def _lost(self, peer: str, loss: Loss, *, was_open: bool) -> None:
        self._targets.lost(peer)
        self._granter.lost(peer)
        alone = self._blame.lost(peer, loss)
        for generation in list(self.generations.values()) if was_open else ():
            if generation.standby and generation.standby.target == peer:
                self._epochs.drop_standby(generation)
            if generation.holder != peer:
                continue
            self._waits.failed_over(generation)
            if (fate := self._blame.judge(generation, loss, alone)) is Fate.HOLD:
                self._waits.begin(generation, Cause.QUARANTINE)
                self._granter.withdraw(generation)
            elif fate is Fate.FAIL:
                self.fail([generation], SpecpoolError, FATAL)
            else:
                self._resubmit(generation)

    def _end_hold(self, generation: Generation) -> None:
        if generation.id in self.generations:
            self._resubmit(generation)

    def _advance(self, now_s: float) -> None:
        self._granter.end_turn()
        if self._granter.has_grown:
            self._granter.has_grown = False
            for target in self._placer.some(_TOLD_AT_ONCE) if self._granter.backlog else ():
                self._greet(target)
        if lookup := self._finder.begin():
            self._commands.append(lookup)
        if now_s - self._swept_s > _SWEEP_S:
            self._swept_s = now_s
            queued = [each for each in self.waiting() if not self._granter.strands(each)]
            self._waits.review(each for each in queued if not (each.is_new or each.awaits_lookup))
            stalled = (each for each in self.generations.values() if each.key and now_s - each.advanced_s > _STALL_S)
            self.fail(stalled, AbandonedError, f"the request made no progress for {_STALL_S:g} s")
        if now_s >= self._writer.wake_s:
            self._commands.append(self._writer.begin())

    def _outlived_model(self, generation: Generation) -> None:
        self.fail([generation], AbandonedError, MIXED_MODELS)

    def _promote(self, generation: Generation) -> None:
        self._epochs.promote(generation)
        self._waits.placed(generation)
        self._writer.note(generation, AUDIT_S)  # a move does not wait on Redis

    def _resubmit(self, generation: Generation) -> None:
        self.resubmissions += 1
        generation.resubmissions += 1
        if generation.standby:
            self._promote(generation)
        else:
            self._granter.enqueue(generation)


def gateway_of(key: str) -> str:
    return key.partition("/")[0]
