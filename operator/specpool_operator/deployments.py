"""Reads a Deployment and its pods into a Pool, and scales it."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime

from specpool_operator.kube import Json, Kube, KubeError
from specpool_operator.pods import Pod, Pool

GATE = "specpool.io/budget"
_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
_CRASH_LOOP = 3  # restarts
_CANNOT_START, _START_S = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "CreateContainerConfigError"), 120
_LOST_S = 60  # past its grace. Such a pod is on a node that has died, and stays listed until the node is removed
_SCHEDULED_BY = (
    *("nodeSelector", "affinity", "tolerations", "topologySpreadConstraints"),
    *("resourceClaims", "schedulerName", "runtimeClassName", "priorityClassName"),
)
_OPERATORS = {"In": "{} in ({})", "NotIn": "{} notin ({})", "Exists": "{}", "DoesNotExist": "!{}"}


class Deployment:
    """As it was when it was read."""

    def __init__(self, kube: Kube, name: str) -> None:
        self.name = name
        self._kube = kube
        self._object = kube.deployment(name)
        spec, status = self._object["spec"], self._object.get("status", {})
        self.selector = _selector(spec["selector"])
        self._pods = live_pods(kube, self.selector)
        conditions, template = _conditions(status), spec["template"]["spec"]
        failure = conditions.get("ReplicaFailure", {})
        self.pool = Pool(
            replicas=spec["replicas"],
            pods=tuple(_pod(pod, sum(_devices(template).values())) for pod in self._pods),
            rolling=status.get("updatedReplicas", 0) < status.get("replicas", 0),
            is_overdue=conditions.get("Progressing", {}).get("reason") == "ProgressDeadlineExceeded",
            refused_s=_age_s(failure["lastTransitionTime"]) if failure.get("status") == "True" else 0,
            device=_kind_of_device(template),
        )

    def scale(self, replicas: int, work: Mapping[str, tuple[int, float]]) -> None:
        surplus = sum(not pod.terminating for pod in self.pool.pods) - replicas
        if replicas and surplus > 0:
            self._mark_for_deletion(self.pool.least_busy(surplus, work))
        self._kube.scale(self._object, replicas)

    def lift_gate(self, pod: str) -> None:
        self._patch(pod, {"spec": {"schedulingGates": [{"name": GATE, "$patch": "delete"}]}})

    def _mark_for_deletion(self, names: list[str]) -> None:
        for metadata in (pod["metadata"] for pod in self._pods):
            cost = "-1" if metadata["name"] in names else None  # a mark may be left from a refused attempt
            if metadata.get("annotations", {}).get(_DELETION_COST) != cost:
                self._patch(metadata["name"], {"metadata": {"annotations": {_DELETION_COST: cost}}})

    def _patch(self, pod: str, changes: Json) -> None:
        try:
            self._kube.patch_pod(pod, changes)
        except KubeError as error:
            if error.status != 404:
                raise


def live_pods(kube: Kube, selector: str) -> list[Json]:
    def is_live(pod: Json) -> bool:
        killed = pod["metadata"].get("deletionTimestamp")
        return pod["status"].get("phase") not in ("Succeeded", "Failed") and not (killed and _age_s(killed) > _LOST_S)

    return list(filter(is_live, kube.pods(selector)))


def _selector(selector: Json) -> str:
    terms = [f"{key}={value}" for key, value in selector.get("matchLabels", {}).items()]
    for term in selector.get("matchExpressions", []):
        terms.append(_OPERATORS[term["operator"]].format(term["key"], ",".join(term.get("values", []))))
    return ",".join(terms)


def _pod(pod: Json, devices: int) -> Pod:
    """`devices` is how many a new pod of its Deployment asks for."""
    spec, conditions, age_s = pod["spec"], _conditions(pod["status"]), _age_s(pod["metadata"]["creationTimestamp"])
    containers = pod["status"].get("initContainerStatuses", []) + pod["status"].get("containerStatuses", [])
    restarts = sum(container["restartCount"] for container in containers)
    cannot_start = any(each["state"].get("waiting", {}).get("reason") in _CANNOT_START for each in containers)
    is_ready, is_gated = (
        conditions.get("Ready", {}).get("status") == "True",
        {"name": GATE} in spec.get("schedulingGates", []),
    )
    return Pod(
        name=pod["metadata"]["name"],
        ready=is_ready,
        terminating="deletionTimestamp" in pod["metadata"],
        unschedulable=conditions.get("PodScheduled", {}).get("reason") == "Unschedulable",
        crashing=not is_ready and (restarts >= _CRASH_LOOP or (cannot_start and age_s > _START_S)),
        age_s=age_s,
        gated=is_gated,
        needs=_needs(spec),
        size=sum(_devices(spec).values()) / devices if devices else 1,
    )


def _needs(spec: Json) -> str:
    """All that the scheduler goes by."""
    claims = [each for each in spec.get("volumes", []) if "persistentVolumeClaim" in each or "ephemeral" in each]
    containers = [
        (each["resources"], each.get("ports")) for each in spec.get("initContainers", []) + spec["containers"]
    ]
    return json.dumps([claims, containers, *map(spec.get, _SCHEDULED_BY)], sort_keys=True)


def _devices(spec: Json) -> dict[str, int]:
    """Extended resources, which are whole numbers."""
    limits = (each["resources"].get("limits", {}) for each in spec["containers"])
    return {name: int(count) for own in limits for name, count in own.items() if "/" in name and count.isdecimal()}


def _kind_of_device(spec: Json) -> str:
    nodes = spec.get("nodeSelector"), spec.get("affinity", {}).get("nodeAffinity")
    return json.dumps([nodes, sorted(_devices(spec)), spec.get("resourceClaims")], sort_keys=True)


def _conditions(status: Json) -> dict[str, Json]:
    return {condition["type"]: condition for condition in status.get("conditions", [])}


def _age_s(timestamp: str) -> float:
    return (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds()
