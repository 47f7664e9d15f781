"""The operator process.

Every pass reads afresh all that it needs. Decisions rest on metrics that have to be polled anyway, and with no watch
or cache there is nothing to go stale when the API server restarts or a connection drops.
"""

import contextlib
import logging
import secrets
import signal
import socket
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from opentelemetry.trace import NoOpTracer, Tracer

from specpool.telemetry.endpoint import Endpoint
from specpool.telemetry.pulse import Pulse
from specpool_operator.kube import Json, Kube, KubeError
from specpool_operator.lease import Lease
from specpool_operator.metrics import OperatorMetrics
from specpool_operator.reconciler import Reconciler

logger = logging.getLogger(__name__)

_STALL_S = 120.0


@dataclass(frozen=True)
class OperatorSettings:
    deployment: str | None  # None serves every autoscaler in the namespace
    interval_s: float
    lease_s: int


class Operator:
    def __init__(self, kube: Kube, settings: OperatorSettings, tracer: Tracer | None) -> None:
        self._tracer = tracer or NoOpTracer()
        self._kube = kube
        self._settings = settings
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._reconcilers: dict[tuple[str, ...], Reconciler] = {}  # replaced, never changed, for the metrics thread
        self._pulse = Pulse("the operator's loop", _STALL_S)
        self._obstacle: str | None = "the autoscalers have not been listed yet"
        self._complaints: dict[str, str] = {}
        self._failures = 0

    def run(self, endpoint: Endpoint) -> None:
        """Until SIGTERM or SIGINT."""
        stopping = threading.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stopping.set())
        metrics = OperatorMetrics(
            lambda: {key[0]: each for key, each in self._reconcilers.items()}, lambda: self._failures
        )
        endpoint.started(metrics, self._pulse, lambda: self._obstacle)
        logger.info("serving namespace %s as %s", self._kube.namespace, self._identity)
        while not stopping.is_set():
            with self._surviving("listing autoscalers"):
                self._pass()
            self._pulse.beat(self._settings.interval_s)
            stopping.wait(self._settings.interval_s)
        for reconciler in self._reconcilers.values():
            with contextlib.suppress(KubeError):
                reconciler.lease.release()

    def _pass(self) -> None:
        rivals: dict[str, list[Json]] = defaultdict(list)  # by target Deployment, oldest first
        for resource in sorted(self._kube.autoscalers(), key=lambda each: each["metadata"]["creationTimestamp"]):
            deployment = resource["spec"]["target"]["deployment"]
            if self._settings.deployment in (None, deployment) and "deletionTimestamp" not in resource["metadata"]:
                rivals[deployment].append(resource)
        self._obstacle = None
        keys = {
            name: (first["metadata"]["name"], first["metadata"]["uid"], name) for name, (first, *_) in rivals.items()
        }
        self._reconcilers = {key: self._reconcilers.get(key) or self._begin(name) for name, key in keys.items()}
        for name, (resource, *duplicates) in rivals.items():
            self._pulse.beat()
            with self._surviving(resource["metadata"]["name"]), self._tracer.start_as_current_span("reconcile") as span:
                span.set_attribute("specpool.autoscaler", resource["metadata"]["name"])
                self._reconcilers[keys[name]].reconcile(resource, duplicates)

    def _begin(self, deployment: str) -> Reconciler:
        return Reconciler(self._kube, Lease(self._kube, deployment, self._identity, self._settings.lease_s))

    @contextlib.contextmanager
    def _surviving(self, task: str) -> Iterator[None]:
        """Logs a complaint once, however many passes it lasts."""
        try:
            yield
        except KubeError as error:
            if error.status == 409:  # someone else wrote first, and the next pass will see what
                return
            self._failures += 1
            if self._complaints.get(task) != str(error):
                logger.warning("%s: %s; trying again", task, error)
            self._complaints[task] = str(error)
        else:
            if self._complaints.pop(task, None):
                logger.info("%s works again", task)
