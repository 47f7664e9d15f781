"""For how long a pool has had no request, as scaling to zero needs to know."""

from specpool.v1.gateway_pb2 import PoolStatus


class Idleness:
    def __init__(self) -> None:
        self._since_s: float | None = None
        self._started: dict[str, int] = {}  # by worker, so that a request between two looks is noticed

    def seconds(self, now_s: float, status: PoolStatus | None) -> float:
        """Without a `status`, as while a target loads, the count starts again."""
        started = {worker.id: worker.started_requests for worker in status.workers} if status else {}
        has_served = any(count != self._started.get(worker, 0) for worker, count in started.items())
        if self._since_s is None or status is None or status.requests or has_served:
            self._since_s = now_s
        self._started = started
        return now_s - self._since_s
