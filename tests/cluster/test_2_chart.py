"""The chart and the CRD, before any of their pods run."""

import json

import pytest
import yaml

from cluster.kube import CHART
from specpool.cluster.address import PoolAddress
from specpool_operator.settings import read_spec

MODELS = {"target": {"model": "a/target"}, "draft": {"model": "a/draft"}}
EXTRAS = {
    "models": {"tokenSecret": {"name": "hub"}, "volume": {"persistentVolumeClaim": {"claimName": "models"}}},
    "nccl": {"rdma": {"enabled": True, "resources": {"rdma/hca": 1}, "hca": "mlx5", "networks": "fast"}},
    "redis": {"external": {"host": "redis.example", "username": "a b@c", "caSecret": {"name": "ca"}}},
    "networkPolicy": {"clientsFrom": [{"podSelector": {}}], "metricsFrom": [{"namespaceSelector": {}}]},
    "image": {"pullSecrets": ["registry"]},
    "gateway": {"apiKeysSecret": "tenants", "tls": {"secretName": "certificate", "serverName": "a.example"}},
    "monitoring": {"dashboard": {"enabled": True}, "tracing": {"endpoint": "http://collector:4317"}},
}
SPEC = {"gatewayAddress": "pool:50051", "budget": 4, "target": {"deployment": "t"}, "draft": {"deployment": "d"}}

helm_versions = pytest.mark.parametrize("version", [3, 4])


def render(cluster, values, *flags, version=4, release="one", check=True):
    return cluster.helm(
        version, "template", release, CHART, "--kube-version=1.34.0", *flags, values=values, check=check
    )


def objects(cluster, values, **options):
    found = filter(None, yaml.safe_load_all(render(cluster, values, **options).stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in found}


def container(found, role):
    return found["Deployment", f"one-specpool-{role}"]["spec"]["template"]["spec"]["containers"][0]


@helm_versions
@pytest.mark.parametrize("values", [MODELS, MODELS | EXTRAS, {"target": MODELS["target"]}, "cpu-trial", "mixed-gpus"])
def test_the_api_server_takes_every_object_at_the_restricted_level(version, values, cluster):
    example = [f"--values={CHART}/examples/{values}.yaml"] if isinstance(values, str) else []
    values = {} if example else values
    cluster.helm(version, "lint", CHART, "--strict", "--kube-version=1.34.0", *example, values=values)
    manifests = render(cluster, values, *example, version=version).stdout
    flags = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
    assert "deployment.apps/one-specpool-target" in cluster.kubectl("create", *flags, "-f-", input=manifests).stdout


@helm_versions
@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("replicas=2", "replicas"),
        ("target.resources.nodeSelector.a=b", "nodeSelector"),
        ("draft.limits.cpu=1", "limits"),
        ("autoscaler.timePerToken=20ms", "timePerToken"),
        ("autoscaler.objectives.timePerToken=20", "timePerToken"),
        ("target.gpu.count=2", "count"),
        ("redis.host=elsewhere", "host"),
        ("target.model=", "set target.model"),
        ("gateway.allowAnonymous=true,gateway.apiKeysSecret=keys", "set one of them"),
    ],
)
def test_a_misplaced_value_is_refused_by_name(version, setting, named, cluster):
    result = render(cluster, MODELS, f"--set={setting}", version=version, check=False)
    assert result.returncode
    assert named in result.stderr


def test_the_defaults_suit_a_full_gpu_cluster(cluster):
    found = objects(cluster, MODELS)
    for role in ("target", "draft"):
        spec, worker = found["Deployment", f"one-specpool-{role}"]["spec"], container(found, role)
        assert "replicas" not in spec
        assert spec["strategy"]["rollingUpdate"]["maxSurge"] == 0
        assert worker["resources"]["limits"] == {"nvidia.com/gpu": 1}
        assert worker["startupProbe"]["periodSeconds"] * worker["startupProbe"]["failureThreshold"] >= 3600
        drain_s = next(int(flag.partition("=")[2]) for flag in worker["args"] if flag.startswith("--drain-timeout"))
        assert spec["template"]["spec"]["terminationGracePeriodSeconds"] > drain_s
    assert not any(kind.startswith("Cluster") for kind, _ in found)


@helm_versions
def test_every_render_is_the_same_and_holds_no_secret(version, cluster):
    first, second = (objects(cluster, MODELS, version=version) for _ in range(2))
    assert first == second
    assert "Secret" not in {kind for kind, _ in first}


def test_only_the_secrets_that_the_values_leave_open_are_made(cluster):
    def made(values):
        jobs = [each for (kind, name), each in objects(cluster, MODELS | values).items() if kind == "Job"]
        pods = [job["spec"]["template"]["spec"] for job in jobs if "-secrets-" in job["metadata"]["name"]]
        return [entry.removeprefix("one-specpool-") for pod in pods for entry in pod["containers"][0]["args"][1:]]

    own = {"poolSecret": {"name": "a"}, "redis": {"passwordSecret": {"name": "b"}}}
    assert made({}) == ["api-keys/default", "pool/secret", "redis/password"]
    assert made(own) == ["api-keys/default"]
    assert made(own | {"gateway": {"apiKeysSecret": "c"}}) == made(own | {"gateway": {"allowAnonymous": True}}) == []


def test_settings_reach_their_own_pool(cluster):
    draft = {"model": "a/draft", "env": [{"name": "NCCL_DEBUG", "value": "INFO"}], "gpu": {"resource": "a.io/small"}}
    found = objects(cluster, MODELS | EXTRAS | {"draft": draft})
    variables = {role: {v["name"]: v.get("value", v) for v in container(found, role)["env"]} for role in MODELS}
    assert (variables["draft"]["NCCL_DEBUG"], variables["target"]["NCCL_DEBUG"]) == ("INFO", "WARN")
    assert variables["target"]["HF_TOKEN"]["valueFrom"]["secretKeyRef"] == {"name": "hub", "key": "token"}
    assert variables["target"]["SPECPOOL_REDIS_URL"].startswith("rediss://a%20b%40c@redis.example:6379?")
    assert container(found, "draft")["resources"]["limits"] == {"a.io/small": 1, "rdma/hca": 1}
    assert container(found, "target")["resources"]["limits"] == {"nvidia.com/gpu": 1, "rdma/hca": 1}
    assert ("StatefulSet", "one-specpool-redis") not in found


@pytest.mark.parametrize(("kind", "service"), [("sentinel", "a b"), ("cluster", "")])
def test_sentinels_and_clusters_get_a_url_that_names_every_host(kind, service, cluster):
    outside = {"kind": kind, "host": "one", "moreHosts": ["[::1]"], "port": 7, "sentinel": {"service": "a b"}}
    variables = container(objects(cluster, MODELS | {"redis": {"external": outside}}), "gateway")["env"]
    address = PoolAddress(next(each["value"] for each in variables if each["name"] == "SPECPOOL_REDIS_URL"))
    assert (address.kind, address.seeds, address.primary_name) == (kind, [("one", 7), ("::1", 7)], service)


def test_a_tensor_parallel_target_asks_for_its_gpus_and_counts_them_in_the_budget(cluster):
    found = objects(cluster, MODELS | {"target": {"model": "a/large", "tensorParallel": 4}})
    assert container(found, "target")["resources"]["limits"] == {"nvidia.com/gpu": 4}
    assert {"--tensor-parallel=4", "--device=cuda"} <= set(container(found, "target")["args"])
    spec = found["SpeculativeAutoscaler", "one-specpool"]["spec"]
    assert (spec["target"]["costWeight"], spec["draft"]["costWeight"]) == (4, 1)


def test_a_models_name_stays_text(cluster):
    found = objects(cluster, {"target": {"model": "/models/a b", "servedName": 'x"\n- --y $(HF_TOKEN) {{ 1 }}'}})
    assert '--served-model-name=x"\n- --y $$(HF_TOKEN) {{ 1 }}' in container(found, "gateway")["args"]


def test_other_weights_get_a_pool_of_their_own(cluster):
    def pools(values):
        found = objects(cluster, MODELS | values)
        return {flag for role in ("gateway", *MODELS) for flag in container(found, role)["args"] if "--pool" in flag}

    variants = [pools(values) for values in ({}, {"target": {"model": "a/other"}}, {"models": {"version": "2"}})]
    assert [len(names) for names in variants] == [1, 1, 1]
    assert len(set.union(*variants)) == 3
    assert pools({"draft": {"model": "a/other"}}) == variants[0]


def test_long_or_odd_release_names_give_valid_and_distinct_objects(cluster):
    names = ["x" * 52 + "1", "x" * 52 + "2", "1.a"]
    found = [objects(cluster, MODELS, release=name) for name in names]
    assert len(set().union(*found)) == sum(map(len, found))
    manifests = yaml.safe_dump_all(each for release in found for each in release.values())
    cluster.kubectl("create", "--dry-run=server", "-f-", input=manifests)


def try_autoscaler(cluster, spec):
    flags = ("--dry-run=server", "--output=json")
    return cluster.apply("SpeculativeAutoscaler", "a", api="specpool.io/v1alpha1", spec=spec, flags=flags, check=False)


def test_an_autoscaler_gets_its_defaults(cluster):
    spec = SPEC | {"objectives": {"timePerToken": "14.5ms"}, "metricsWindow": "1m30s"}
    policy = read_spec(json.loads(try_autoscaler(cluster, spec).stdout)["spec"]).policy
    assert (policy.budget.smallest, policy.acts, policy.scale_down_s, policy.window_s) == ((0, 1), True, 300, 90)
    assert (policy.objectives.first_token_s, policy.objectives.token_s) == (None, pytest.approx(0.0145))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"draft": {"deployment": "t"}}, "different Deployments"),
        ({"target": {"deployment": "t", "minReplicas": 3, "maxReplicas": 2}}, "must not exceed"),
        ({"target": {"deployment": "t", "minReplicas": -1}}, "minReplicas"),
        ({"target": {"deployment": "t", "minReplicas": 0, "costWeight": 99}}, "at least one target"),
        ({"sharedBudget": "No such name"}, "spec.sharedBudget"),
        ({"schedulingTimeout": "0s"}, "spec.schedulingTimeout"),
        ({"draft": {"deployment": "d", "minReplicas": 7, "costWeight": 0.5}}, "budget must cover"),
        ({"objectives": {"timePerToken": "0ms"}}, "longer than 0s"),
        ({"objectives": {"timePerToken": "fast"}}, "timePerToken"),
        ({"metricsWindow": "10ms"}, "at least 1s"),
        ({"mode": "Off"}, "mode"),
    ],
)
def test_an_autoscaler_that_makes_no_sense_is_refused(change, complaint, cluster):
    assert complaint in try_autoscaler(cluster, SPEC | change).stderr
