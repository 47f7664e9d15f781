"""The chart, rendered without a cluster."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import yaml

from support.programs import HELM_3, conda, run

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/specpool"
CRD = "CustomResourceDefinition"


def rendered(*settings, release="llm", values=None, flags=(), chart=CHART):
    """The objects of a release in the namespace ns. `settings` are for --set, and win over `values`."""
    values = (values or {}) | {"target": {"model": "a/b"} | (values or {}).get("target", {})}
    words = [*(f"--set={setting}" for setting in settings), "--namespace=ns", "--kube-version=1.34.0", *flags]
    text = run(conda(*HELM_3) / "helm", "template", release, chart, "--values=-", *words, input=json.dumps(values))
    return [each for each in yaml.load_all(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)) if each]


def upgraded(live, *settings, flags=(), **options):
    """As `rendered`, for an upgrade in which `lookup` finds the objects `live`. tests/cluster has a real API server."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Lookups) as server:
        server.live = live
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        flags = [*flags, "--is-upgrade", "--dry-run=server", "--kubeconfig=/dev/null"]
        try:
            return rendered(
                *settings, flags=[*flags, f"--kube-apiserver=http://127.0.0.1:{server.server_port}"], **options
            )
        finally:
            server.shutdown()


class _Lookups(BaseHTTPRequestHandler):
    def do_GET(self):
        group, place = re.fullmatch(r"/apis?/(.*?v1)(?:/namespaces/ns)?/?([^?]*).*", self.path).groups()
        plural, _, name = place.partition("/")
        found = [each for each in self.server.live if f"{each['kind'].lower()}s" == plural]
        if not place:
            kinds = ("Deployment", "StatefulSet", "Pod", "Secret", "ServiceAccount", CRD)
            listed = [{"name": f"{kind.lower()}s", "kind": kind, "namespaced": kind != CRD} for kind in kinds]
            body = {"kind": "APIResourceList", "groupVersion": group, "resources": listed}
        elif name:
            body = next((each for each in found if each["metadata"]["name"] == name), None)
        else:
            body = {"apiVersion": "v1", "kind": "List", "items": found}
        self.send_response(200 if body else 404)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body or {}).encode())

    def log_message(self, *arguments):
        pass


def deployments(objects):
    """By role."""
    return {each["metadata"]["name"].rpartition("-")[2]: each for each in of_kind("Deployment", objects)}


def arguments(objects, role):
    return templates(objects)[role]["spec"]["containers"][0]["args"]


def templates(objects):
    """Of pods, by role."""
    found = [each["spec"]["template"] for each in objects if "template" in each.get("spec", {})]
    return {each["metadata"]["labels"]["app.kubernetes.io/component"]: each for each in found}


def pod_specs(*settings, **options):
    return {role: each["spec"] for role, each in templates(rendered(*settings, **options)).items()}


def of_kind(kind, objects):
    return [each for each in objects if each["kind"] == kind]


def variables(pod):
    """Each one's value, or where that comes from."""
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in pod["containers"][0]["env"]}


def monitored_release(*settings):
    """By kind, for the release llm in the namespace ns."""
    parts = [f"monitoring.{part}.enabled=true" for part in ("podMonitor", "alerts", "dashboard")]
    return {each["kind"]: each for each in rendered(*parts, *settings)}
