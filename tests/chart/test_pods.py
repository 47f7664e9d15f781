"""Where pods go, whom they run as, and what users may add to them."""

import pytest

from support.chart import CRD, deployments, of_kind, pod_specs, rendered, templates, upgraded, variables

WITH_DRAFTS = "draft.model=a/draft"
PREFETCH = "models.prefetch.enabled=true,models.cache.persistentVolumeClaim.claimName=cache"
ON_OPENSHIFT = ["--api-versions=security.openshift.io/v1"]
NODE, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
SOFT = "preferredDuringSchedulingIgnoredDuringExecution"


@pytest.mark.parametrize(
    ("settings", "scheme"),
    [((), "HTTP"), (["gateway.tls.secretName=tls"], "HTTPS"), (["gateway.args={--tls-cert=/own/tls.crt}"], "HTTPS")],
)
def test_probes_and_the_releases_own_callers_use_tls_if_the_gateways_do(settings, scheme):
    objects = rendered(*settings, "gateway.tls.serverName=llm.example")
    probe = templates(objects)["gateway"]["spec"]["containers"][0]["readinessProbe"]
    assert probe["httpGet"] == {"path": "/health", "port": "http", "scheme": scheme}
    ports = [port for each in of_kind("Service", objects) for port in each["spec"]["ports"] if port["name"] != "redis"]
    protocols = {"HTTP": {"http", "kubernetes.io/h2c"}, "HTTPS": {"https", "tls"}}
    assert {port["appProtocol"] for port in ports} == protocols[scheme]
    address = of_kind("SpeculativeAutoscaler", objects)[0]["spec"]["gatewayAddress"]
    name = variables(templates(objects)["operator"]["spec"]).get("SPECPOOL_SERVER_NAME")
    assert (address.startswith("grpcs://"), name) == ((True, "llm.example") if scheme == "HTTPS" else (False, None))


def preferred(found, role, nodes):
    """The node that the scheduler's score for affinities favours. `nodes` has the roles on each, by (zone, name)."""

    def pull(own, other, shared):
        labels, total = found[other]["metadata"]["labels"], 0
        for kind, rules in found[own]["spec"].get("affinity", {}).items():
            assert rules.keys() == {SOFT}
            for each in rules[SOFT]:
                term = each["podAffinityTerm"]
                if term["topologyKey"] in shared and term["labelSelector"]["matchLabels"].items() <= labels.items():
                    total += each["weight"] if kind == "podAffinity" else -each["weight"]
        return total

    def score(node):
        return sum(
            pull(role, other, shared) + pull(other, role, shared)
            for place, roles in nodes.items()
            for shared in [{ZONE, NODE} if place == node else {ZONE} if place[0] == node[0] else set()]
            for other in roles
        )

    best, second, *_ = sorted(nodes, key=score, reverse=True)
    assert score(best) > score(second)
    return best[1]


def test_replicas_spread_over_nodes_and_drafts_go_near_targets():
    found = templates(rendered(WITH_DRAFTS))
    for role in ("gateway", "operator", "target", "draft"):
        assert preferred(found, role, {("z", "used"): [role], ("z", "free"): []}) == "free"
    assert preferred(found, "target", {("z", "used"): ["target", *["draft"] * 7], ("y", "free"): []}) == "free"
    assert preferred(found, "draft", {("z", "near"): ["target", "draft"], ("z", "free"): []}) == "near"
    assert preferred(found, "draft", {("z", "paired"): ["target", "draft"], ("z", "lone"): ["target"]}) == "lone"


def test_the_users_rules_replace_only_their_own_kind():
    nodes = {SOFT: [{"weight": 1, "preference": {"matchExpressions": [{"key": "a", "operator": "Exists"}]}}]}
    spread = [{"maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule"}]
    values = {"draft": {"affinity": {"nodeAffinity": nodes, "podAffinity": {}}}}
    pods = pod_specs(WITH_DRAFTS, values=values | {"gateway": {"topologySpreadConstraints": spread}})
    assert pods["draft"]["affinity"].pop("podAntiAffinity")
    assert pods["draft"]["affinity"] == values["draft"]["affinity"]
    assert (pods["gateway"]["topologySpreadConstraints"], pods["gateway"].get("affinity")) == (spread, None)


def test_every_role_takes_init_containers_variables_and_a_scheduler():
    first = {"name": "first", "image": "tool", "securityContext": {"readOnlyRootFilesystem": False}}
    own = {"initContainers": [first], "envFrom": [{"secretRef": {"name": "more"}}], "schedulerName": "gangs"}
    pods = pod_specs(WITH_DRAFTS, values=dict.fromkeys(("target", "draft", "gateway", "autoscaler", "redis"), own))
    for role in ("target", "draft", "gateway", "operator", "redis"):
        (container,), (init,) = pods[role]["containers"], pods[role]["initContainers"]
        assert (container["envFrom"], pods[role]["schedulerName"]) == (own["envFrom"], "gangs")
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert init == first | {"securityContext": container["securityContext"] | first["securityContext"]}


def test_common_labels_are_on_everything_and_select_nothing():
    optional = [f"monitoring.{part}.enabled=true" for part in ("podMonitor", "alerts", "dashboard")]
    optional += ["ingress.enabled=true", "httpRoute.enabled=true,httpRoute.parentRefs[0].name=a", PREFETCH]
    values = {"commonLabels": {"team": "007"}, "target": {"podLabels": {"team": "own"}}}
    objects = rendered(*optional, values=values)
    assert {each["metadata"]["labels"]["team"] for each in objects} == {"007"}
    teams = {role: each["metadata"]["labels"]["team"] for role, each in templates(objects).items()}
    assert teams == dict.fromkeys(teams, "007") | {"target": "own"}
    assert "team" not in str([each["spec"].get("selector") for each in objects if "spec" in each])


def test_jobs_take_annotations_and_go_where_gateways_do_unless_told_otherwise():
    own = {"annotations": {"a": "job"}, "podAnnotations": {"b": "pod"}, "tolerations": []}
    gateway = {"image": "small", "nodeSelector": {"pool": "cpu"}, "tolerations": [{"operator": "Exists"}]}
    jobs = of_kind("Job", rendered(PREFETCH, "dryRun.enabled=false", values={"jobs": own, "gateway": gateway}))
    hooks = {job["metadata"]["annotations"].get("helm.sh/hook") for job in jobs}
    assert hooks == {None, "test", "pre-install,pre-upgrade"}
    for job in jobs:
        metadata, pod = job["spec"]["template"]["metadata"], job["spec"]["template"]["spec"]
        assert (job["metadata"]["annotations"]["a"], metadata["annotations"]) == ("job", {"b": "pod"})
        assert (pod["containers"][0]["image"], pod["nodeSelector"]) == ("small", {"pool": "cpu"})
        assert "tolerations" not in pod


@pytest.mark.parametrize(
    ("settings", "flags", "ids"),
    [
        ([], [], [65532] * 3),
        ([], ON_OPENSHIFT, [None] * 3),
        (["openShift=true"], [], [None] * 3),
        (["openShift=false"], ON_OPENSHIFT, [65532] * 3),
        (["podSecurityContext.runAsUser=1000650000"], ON_OPENSHIFT, [1000650000, None, None]),
    ],
)
def test_openshift_is_left_to_assign_the_ids(settings, flags, ids):
    for pod in pod_specs(PREFETCH, *settings, flags=flags).values():
        assert [pod["securityContext"].get(field) for field in ("runAsUser", "runAsGroup", "fsGroup")] == ids
        assert pod["securityContext"]["runAsNonRoot"]


def test_gpus_can_come_from_resource_claims():
    claims = [{"name": "gpus", "resourceClaimTemplateName": "one-gpu"}]
    pods = pod_specs(WITH_DRAFTS, values={"target": {"gpu": {"resource": ""}, "resourceClaims": claims}})
    (target,), (draft,) = pods["target"]["containers"], pods["draft"]["containers"]
    assert (pods["target"]["resourceClaims"], target["resources"]["claims"]) == (claims, [{"name": "gpus"}])
    assert not target["resources"].get("limits")
    assert "--device=cuda" in target["args"]
    assert draft["resources"]["limits"] == {"nvidia.com/gpu": 1}


def test_argo_cd_gets_the_autoscaler_before_its_cluster_has_the_crd():
    assert of_kind("SpeculativeAutoscaler", rendered(flags=["--api-versions=apps/v1,apps/v1/Deployment"]))


@pytest.mark.parametrize("has_crd", [False, True])
def test_a_cluster_without_the_crd_gets_no_operator_and_fixed_replicas(has_crd):
    crd = {"apiVersion": "apiextensions.k8s.io/v1", "kind": CRD}
    crd["metadata"] = {"name": "speculativeautoscalers.specpool.io"}
    account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}
    objects = upgraded([account, *[crd] * has_crd], "target.replicas=3", flags=["--api-versions=apps/v1/Deployment"])
    assert bool(of_kind("SpeculativeAutoscaler", objects)) == ("operator" in templates(objects)) == has_crd
    assert deployments(objects)["target"]["spec"].get("replicas") == (None if has_crd else 3)
