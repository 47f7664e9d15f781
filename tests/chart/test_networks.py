"""The rendered NetworkPolicies, evaluated as Kubernetes would, against who must reach whom."""

import ipaddress
import itertools
from typing import NamedTuple

import pytest

from support.chart import of_kind, rendered, templates

HTTP, GRPC, STREAM, METRICS, REDIS, NCCL = 8000, 50051, 50052, 9400, 6379, 41234
TUNNELS = {"istio": 15008, "linkerd": 4143}
PORTS = (HTTP, GRPC, STREAM, METRICS, REDIS, NCCL, *TUNNELS.values())
SERVERS = ("gateway", "target", "draft", "operator", "redis")
OUTSIDERS = ("client", "scraper", "stranger", "another release's gateway", "another namespace's gateway")
DRY_RUNS = ("dry-run-gateway", "dry-run-target", "dry-run-draft", "dry-run-redis")
EVERYONE = (*SERVERS, "test", "secrets", *DRY_RUNS, *OUTSIDERS)
WITH_DRAFTS = "draft.model=a/draft"
NARROWED = (
    "networkPolicy.clientsFrom[0].podSelector.matchLabels.app=client",
    "networkPolicy.metricsFrom[0].podSelector.matchLabels.app=scraper",
)


class Pod(NamedTuple):
    labels: dict
    namespace: str = "ns"
    address: str = "10.0.0.1"


def needed(clients, scrapers):
    """Every other flow must be refused."""
    table = [
        # From, to, and TCP ports.
        (["gateway", "test"], ["target"], [STREAM]),
        (["gateway", "target"], ["draft"], [STREAM]),
        (["gateway"], ["gateway"], [STREAM]),
        (["target"], ["target"], PORTS),
        (["draft"], ["draft"], PORTS),
        (["gateway", "target", "draft"], ["redis"], [REDIS]),
        (["operator", "test", *clients], ["gateway"], [HTTP, GRPC]),
        (scrapers, ["gateway", "target", "draft", "operator"], [METRICS]),
    ]
    return {flow for row in table for flow in itertools.product(*row, ["TCP"])}


def cast(objects):
    """The policies, and the release's pods beside some that are not its own."""
    pods = {role: Pod(each["metadata"]["labels"]) for role, each in templates(objects).items()}
    pods |= {name: Pod({"app": name}) for name in ("client", "scraper", "stranger")}
    return [each["spec"] for each in of_kind("NetworkPolicy", objects)], pods


def selects(selector, labels):
    terms = selector.get("matchExpressions", [])
    assert all(term["operator"] == "In" for term in terms), "this evaluator knows no other operator"
    has_labels = selector.get("matchLabels", {}).items() <= labels.items()
    return has_labels and all(labels.get(term["key"]) in term["values"] for term in terms)


def is_peer(peer, pod):
    if "ipBlock" in peer:
        return ipaddress.ip_address(pod.address) in ipaddress.ip_network(peer["ipBlock"]["cidr"])
    assert peer.keys() == {"podSelector"}, "this evaluator knows no other peer"
    return pod.namespace == "ns" and selects(peer["podSelector"], pod.labels)


def has_port(entry, port, protocol):
    assert entry.keys() <= {"port", "protocol"}, "this evaluator knows no ranges"
    return (entry.get("protocol", "TCP"), entry.get("port", port)) == (protocol, port)


def allows(policies, source, destination, port, protocol):
    """A pod that no policy selects is open, and so is a rule's list that is empty or left out."""
    assert all(policy["policyTypes"] == ["Ingress"] for policy in policies), "this evaluator knows no egress"
    own = [policy for policy in policies if selects(policy["podSelector"], destination.labels)]
    return not own or any(
        (not rule.get("from") or any(is_peer(peer, source) for peer in rule["from"]))
        and (not rule.get("ports") or any(has_port(entry, port, protocol) for entry in rule["ports"]))
        for policy in own
        for rule in policy["ingress"]
    )


@pytest.mark.parametrize(
    ("settings", "clients", "scrapers", "absent"),
    [
        pytest.param([WITH_DRAFTS], EVERYONE, EVERYONE, set(), id="default"),
        pytest.param([WITH_DRAFTS, *NARROWED], ["client"], ["scraper"], set(), id="narrowed"),
        pytest.param(
            ["autoscaler.enabled=false", "redis.external.host=elsewhere", *NARROWED],
            ["client"],
            ["scraper"],
            {"draft", "dry-run-draft", "operator", "redis", "dry-run-redis"},
            id="only gateways and targets",
        ),
    ],
)
def test_the_policies_allow_the_needed_flows_and_no_other(settings, clients, scrapers, absent):
    policies, pods = cast(rendered(*settings))
    other = templates(rendered(release="other"))["gateway"]
    pods["another release's gateway"] = Pod(other["metadata"]["labels"])
    pods["another namespace's gateway"] = Pod(pods["gateway"].labels, "elsewhere")
    assert pods.keys() == set(EVERYONE) - absent

    flows = set(itertools.product(pods, set(SERVERS) - absent, PORTS, ("TCP", "UDP")))
    allowed = {flow for flow in flows if allows(policies, pods[flow[0]], pods[flow[1]], *flow[2:])}
    assert allowed == needed(clients, scrapers) & flows


@pytest.mark.parametrize(("mesh", "tunnel"), TUNNELS.items())
def test_a_meshs_tunnel_is_open_to_whoever_may_reach_a_port(mesh, tunnel):
    policies, pods = cast(rendered(WITH_DRAFTS, f"mesh={mesh}", *NARROWED))
    flows = set(itertools.product(pods, SERVERS, PORTS, ["TCP"]))
    allowed = {flow for flow in flows if allows(policies, pods[flow[0]], pods[flow[1]], *flow[2:])}
    direct = needed(["client"], ["scraper"])
    assert allowed == direct | {(source, destination, tunnel, "TCP") for source, destination, *_ in direct}


@pytest.mark.parametrize(("mesh", "tunnel"), TUNNELS.items())
def test_metrics_that_anyone_may_read_open_no_tunnel(mesh, tunnel):
    policies, pods = cast(rendered(WITH_DRAFTS, f"mesh={mesh}", NARROWED[0]))
    assert allows(policies, pods["stranger"], pods["target"], METRICS, "TCP")
    assert not [role for role in SERVERS if allows(policies, pods["stranger"], pods[role], tunnel, "TCP")]


@pytest.mark.parametrize("address", ["169.254.7.127", "fd16:9254:7127:1337:ffff:ffff:ffff:ffff"])
def test_probes_get_in_from_the_address_that_ambient_mode_gives_them(address):
    objects = rendered(WITH_DRAFTS, "mesh=istio", *NARROWED)
    policies, pods = cast(objects)
    for role in ("gateway", "target", "draft", "operator"):
        container = templates(objects)[role]["spec"]["containers"][0]
        numbers = {port["name"]: port["containerPort"] for port in container["ports"]}
        probed = {
            numbers[container[f"{kind}Probe"]["httpGet"]["port"]] for kind in ("startup", "readiness", "liveness")
        }
        assert {port for port in PORTS if allows(policies, Pod({}, "", address), pods[role], port, "TCP")} == probed


def lists(ports, port):
    spans = [[int(end) for end in span.split("-")] for span in ports.split(",") if span]
    return any(span[0] <= port <= span[-1] for span in spans)


def istio_takes_in(annotations, port):
    included = annotations.get("traffic.sidecar.istio.io/includeInboundPorts", "1-65535")
    return lists(included, port) and not lists(
        annotations.get("traffic.sidecar.istio.io/excludeInboundPorts", ""), port
    )


def linkerd_takes_in(annotations, port):
    return not lists(annotations.get("config.linkerd.io/skip-inbound-ports", ""), port)


@pytest.mark.parametrize(
    ("mesh", "takes_in", "skipped", "native"),
    [
        ("istio", istio_takes_in, "traffic.sidecar.istio.io/excludeOutboundPorts", "sidecar.istio.io/nativeSidecar"),
        (
            "linkerd",
            linkerd_takes_in,
            "config.linkerd.io/skip-outbound-ports",
            "config.beta.linkerd.io/proxy-enable-native-sidecar",
        ),
    ],
    ids=["istio", "linkerd"],
)
def test_what_is_dialled_by_address_goes_round_the_sidecars_and_the_rest_through(mesh, takes_in, skipped, native):
    found = templates(rendered(WITH_DRAFTS, f"mesh={mesh}"))
    notes = {role: each["metadata"]["annotations"] for role, each in found.items()}
    assert {each[native] for each in notes.values()} == {"true"}
    for role in ("target", "draft"):
        assert [port for port in (GRPC, STREAM, METRICS, NCCL) if takes_in(notes[role], port)] == [GRPC]
    assert [port for port in (HTTP, GRPC, STREAM, METRICS) if takes_in(notes["gateway"], port)] == [HTTP, GRPC]
    assert takes_in(notes["redis"], REDIS)
    for role in ("gateway", "target", "draft", "test"):
        assert [port for port in (GRPC, STREAM, REDIS) if lists(notes[role][skipped], port)] == [STREAM]


def test_members_listen_on_the_stream_port_and_all_who_dial_it_have_the_pools_secret():
    containers = {role: each["spec"]["containers"][0] for role, each in templates(rendered(WITH_DRAFTS)).items()}
    for role in ("gateway", "target", "draft"):
        assert f"--stream-port={STREAM}" in containers[role]["args"]
        assert {"name": "stream", "containerPort": STREAM} in containers[role]["ports"]
    secret = {"secretKeyRef": {"name": "llm-specpool-pool", "key": "secret"}}
    for role in ("gateway", "target", "draft", "test"):
        assert {"name": "SPECPOOL_POOL_SECRET", "valueFrom": secret} in containers[role]["env"]
