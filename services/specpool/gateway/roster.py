"""The workers that a gateway knows of, and whether its targets run the model that this gateway answers for."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Container

import grpc

from specpool.cluster.request_pool import Record
from specpool.core.registry import LOCAL_DRAFT, Page
from specpool.host.credentials import PoolCredentials
from specpool.host.secret import VARIABLE, is_loopback
from specpool.models.fingerprint import ExpectedModel
from specpool.models.tokenizer import Tokenizer, tokenizer_mismatch
from specpool.v1.common_pb2 import WorkerStatus
from specpool.v1.worker_pb2 import GetWorkerStatusRequest
from specpool.v1.worker_pb2_grpc import WorkerStub

logger = logging.getLogger(__name__)

_STATUS_TIMEOUT_S = 0.7
_MOST_ASKED = 64


class Roster:
    def __init__(
        self, secret_id: str, credentials: PoolCredentials, tokenizer: Tokenizer, expected: ExpectedModel
    ) -> None:
        self.workers: list[Record] = []  # in a large pool, only a sample and its own targets
        self.counts = Counter[str]()  # of the pool's members, by role
        self._secret_id = secret_id
        self._credentials = credentials
        self._tokenizer = tokenizer
        self._expected = expected
        self._mismatches: dict[str, str | None] = {}  # by worker
        self._useless_targets = 0
        self._channels: dict[str, grpc.aio.Channel] = {}

    @property
    def mismatch(self) -> str | None:
        """Why the live targets' answers are not this gateway's to give, if they are not."""
        return next(filter(None, self._mismatches.values()), None)

    @property
    def remote_drafts(self) -> int:
        return self.counts["draft"] - self.counts[LOCAL_DRAFT]

    @property
    def staying_targets(self) -> int:
        """Of the whole pool's, those that are not known to be leaving, or of no use to this gateway."""
        return 0 if self.mismatch else max(self.counts["target"] - self._useless_targets, 0)

    def update(self, page: Page[Record], dialed: Container[str]) -> list[Record]:
        """Returns the targets on the page that can be used."""
        shown = {each.status.id: each for sample in page.samples.values() for each in sample}
        is_whole = page.counts["target"] <= len(page.samples["target"])
        kept = {each.status.id: each for each in self.workers if each.status.id in dialed and not is_whole}
        known, workers = self._mismatches, list((kept | shown).values())
        self.workers, self.counts = workers, Counter(page.counts) + Counter(draft=page.counts[LOCAL_DRAFT])
        self._mismatches = {
            each.status.id: known[each.status.id] if each.status.id in known else self._examine(each)
            for each in workers
        }
        targets = (each for each in workers if each.status.role == "target")
        self._useless_targets = sum(
            not each.is_staying or each.identity.secret_id != self._secret_id for each in targets
        )
        ours = (each for each in page.samples["target"] if each.identity.secret_id == self._secret_id)
        return [each for each in ours if not self._mismatches[each.status.id]]

    async def statuses(self, listed: list[Record]) -> list[WorkerStatus]:
        """As they are now, from each worker that answers at once. For the others, or many, as the registry has them."""
        workers = [worker.status for worker in listed]
        if len(workers) > _MOST_ASKED:
            return workers
        for worker_id in self._channels.keys() - {status.id for status in workers}:
            if channel := self._channels.pop(worker_id, None):
                await channel.close(_STATUS_TIMEOUT_S)
        targets = {(each.instance, each.pid) for each in workers if each.role == "target"}
        local = {each.id for each in workers if each.role == "draft" and (each.instance, each.pid) in targets}
        return list(await asyncio.gather(*(self._ask(each, is_local_draft=each.id in local) for each in workers)))

    async def _ask(self, listed: WorkerStatus, *, is_local_draft: bool) -> WorkerStatus:
        host, _, _ = listed.stream_address.rpartition(":")
        if is_local_draft and not is_loopback(host.strip("[]")):  # its port is a random one, which a firewall may drop
            return listed
        if listed.id not in self._channels:
            self._channels[listed.id] = self._credentials.channel(listed.stream_address)
        with contextlib.suppress(grpc.RpcError):
            status: WorkerStatus = await WorkerStub(self._channels[listed.id]).GetWorkerStatus(
                GetWorkerStatusRequest(), metadata=self._credentials.metadata, timeout=_STATUS_TIMEOUT_S
            )
            if status.id == listed.id:
                return status
        return listed

    def _examine(self, worker: Record) -> str | None:
        status = worker.status
        if worker.identity.secret_id != self._secret_id:
            logger.error("%s has another %s than this gateway; give every member the same", status.id, VARIABLE)
        if status.role != "target":
            return None
        if status.tokenizer_id != self._tokenizer.id:
            mismatch = str(tokenizer_mismatch(self._tokenizer.name, status.model))
        elif difference := self._expected.difference(worker.identity.model, status.model):
            mismatch = (
                f"the gateway's --model, {self._expected.source}, and the targets', {status.model}, "
                f"cannot serve in one pool: {difference}"
            )
        else:
            return None
        logger.error("%s", mismatch)
        return mismatch
