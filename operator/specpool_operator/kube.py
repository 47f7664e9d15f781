"""The Kubernetes API, for one namespace. Objects are plain JSON, and every call has a deadline."""

import json
import os
import secrets
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import urllib3
from kubernetes import client, config

from specpool.errors import SpecpoolError, StartupError

GROUP, VERSION, KIND = "specpool.io", "v1alpha1", "SpeculativeAutoscaler"
TIMEOUT_S = 5
_MANAGER = "specpool-operator"
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")

Json = dict[str, Any]


class KubeError(SpecpoolError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status  # 0 if the API server did not answer


class Kube:
    def __init__(self, namespace: str | None) -> None:
        settings = client.Configuration()
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
                config.load_incluster_config(client_configuration=settings)
                self.namespace: str = namespace or _OWN_NAMESPACE.read_text().strip()
            else:
                config.load_kube_config(client_configuration=settings)
                self.namespace = namespace or config.list_kube_config_contexts()[1]["context"].get(
                    "namespace", "default"
                )
        except config.ConfigException as error:
            raise StartupError(f"cannot find a Kubernetes cluster: {error}") from error
        settings.retries = False  # the next pass is the retry
        api = client.ApiClient(settings)
        self._core, self._apps = client.CoreV1Api(api), client.AppsV1Api(api)
        self._custom, self._leases = client.CustomObjectsApi(api), client.CoordinationV1Api(api)

    def autoscalers(self) -> list[Json]:
        return list(self._call(self._custom.list_namespaced_custom_object, **_names(KIND))["items"])

    def budget(self, name: str) -> Json:
        return self._call(self._custom.get_namespaced_custom_object, name=name, **_names("GPUBudget"))

    def write_status(self, resource: Json, status: Json) -> None:
        """Refused if the resource has changed since it was read."""
        names = _names(resource["kind"]) | {"name": resource["metadata"]["name"], "field_manager": _MANAGER}
        self._call(self._custom.replace_namespaced_custom_object_status, body=resource | {"status": status}, **names)

    def deployment(self, name: str) -> Json:
        return self._call(self._apps.read_namespaced_deployment, name=name)

    def scale(self, deployment: Json, replicas: int) -> None:
        """Refused if the Deployment has changed since it was read."""
        metadata = {field: deployment["metadata"][field] for field in ("name", "resourceVersion")}
        body = {"apiVersion": "autoscaling/v1", "kind": "Scale", "metadata": metadata, "spec": {"replicas": replicas}}
        call = self._apps.replace_namespaced_deployment_scale
        self._call(call, name=metadata["name"], body=body, field_manager=_MANAGER)

    def patch_deployment(self, name: str, spec: Mapping[str, object]) -> None:
        """A field that is None is removed."""
        body, kind = {"spec": dict(spec)}, "application/merge-patch+json"
        self._call(self._apps.patch_namespaced_deployment, name=name, body=body, _content_type=kind)

    def pods(self, selector: str) -> list[Json]:
        return list(self._call(self._core.list_namespaced_pod, label_selector=selector)["items"])

    def patch_pod(self, name: str, changes: Json) -> None:
        kind = "application/strategic-merge-patch+json"
        self._call(self._core.patch_namespaced_pod, name=name, body=changes, _content_type=kind, field_manager=_MANAGER)

    def lease(self, name: str) -> Json | None:
        return self._find(self._leases.read_namespaced_lease, name)

    def write_lease(self, lease: Json) -> None:
        """Refused if another operator has written it since it was read."""
        if "resourceVersion" in lease["metadata"]:
            self._call(self._leases.replace_namespaced_lease, name=lease["metadata"]["name"], body=lease)
        else:
            self._call(self._leases.create_namespaced_lease, body=lease)

    def service_account(self, name: str) -> Json:
        return self._call(self._core.read_namespaced_service_account, name=name)

    def secret(self, name: str) -> Json | None:
        return self._find(self._core.read_namespaced_secret, name)

    def create_secret(self, metadata: Json, data: Mapping[str, str]) -> None:
        """Refused if another has made these entries first, since no two calls have the same field manager.

        It is a server-side apply, because RBAC can narrow that to a name, which it cannot do for a POST.
        """
        body = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": dict(data)}
        how = {"_content_type": "application/apply-patch+yaml", "field_manager": f"specpool-{secrets.token_hex(4)}"}
        self._call(self._core.patch_namespaced_secret, name=metadata["name"], body=body, **how)

    def patch_secret(self, secret: Json, metadata: Json, data: Mapping[str, str]) -> None:
        """Refused if the Secret has changed since it was read."""
        metadata = metadata | {field: secret["metadata"][field] for field in ("name", "resourceVersion")}
        body, kind = {"metadata": metadata, "data": dict(data)}, "application/merge-patch+json"
        self._call(self._core.patch_namespaced_secret, name=metadata["name"], body=body, _content_type=kind)

    def record_event(self, autoscaler: Json, reason: str, message: str, *, warning: bool = False) -> None:
        now = timestamp(datetime.now(UTC))
        event = {
            "metadata": {"generateName": f"{autoscaler['metadata']['name']}."},
            "involvedObject": reference(autoscaler) | {"namespace": self.namespace},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message,
            "source": {"component": _MANAGER},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        self._call(self._core.create_namespaced_event, body=event)

    def _find(self, read: Callable[..., Any], name: str) -> Json | None:
        try:
            return self._call(read, name=name)
        except KubeError as error:
            if error.status == 404:
                return None
            raise

    def _call(self, method: Callable[..., Any], **arguments: Any) -> Json:
        try:
            response = method(namespace=self.namespace, _preload_content=False, _request_timeout=TIMEOUT_S, **arguments)
            if response.status >= 300:
                raise KubeError(_complaint(response.data, response.status), response.status)
            return dict(json.loads(response.data))
        except client.ApiException as error:
            raise KubeError(_complaint(error.body, error.status or 0), error.status or 0) from error
        except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            raise KubeError(f"cannot reach the API server: {error}") from error


def reference(autoscaler: Json) -> Json:
    return {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND} | {f: autoscaler["metadata"][f] for f in ("name", "uid")}


def timestamp(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")


def _names(kind: str) -> Json:
    return {"group": GROUP, "version": VERSION, "plural": f"{kind.lower()}s"}


def _complaint(body: str | bytes | None, status: int) -> str:
    try:
        return str(json.loads(body or "")["message"])
    except (ValueError, KeyError, TypeError):
        return f"the API server answered {status}"
