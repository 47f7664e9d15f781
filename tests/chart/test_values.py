"""Values that an earlier release stored, and values that are wrong."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support.chart import CHART, of_kind, rendered
from support.programs import HELM_3, conda

ONE_OF_EACH = (
    "draft.model=a/draft",
    "target.localDraft.enabled=true",
    "learning.enabled=true,learning.volume.nfs.server=a",
    "commonLabels.team=a",
    "models.s3.secretName=bucket",
    "models.prefetch.enabled=true,models.cache.nfs.server=a",
    "redis.tls.secretName=redis,redis.disruptionBudget.maxUnavailable=0",
    "ingress.enabled=true",
    "httpRoute.enabled=true,httpRoute.parentRefs[0].name=shared",
    "inferencePool.name=pool,inferencePool.endpointPicker.service=picker",
    "jobs.podAnnotations.a=b",
    "dryRun.resources.requests.memory=1Gi",
    "autoscaler.sharedBudget=gpus,autoscaler.target.minReplicas=0",
)


@pytest.fixture(scope="module")
def reusing(tmp_path_factory):
    """The chart as `helm upgrade --reuse-values` sees it: with the stored defaults in place of its own."""
    chart = shutil.copytree(CHART, tmp_path_factory.mktemp("reusing") / "specpool")
    shutil.copy(Path(__file__).with_name("values-0.1.0.yaml"), chart / "values.yaml")
    return chart


@pytest.mark.parametrize("settings", [ONE_OF_EACH[:1], ONE_OF_EACH], ids=["nothing new", "one of each"])
def test_an_upgrade_that_reuses_values_gets_every_new_default(settings, reusing):
    on_openshift = ["--api-versions=security.openshift.io/v1"]
    assert rendered(*settings, chart=reusing, flags=on_openshift) == rendered(*settings, flags=on_openshift)


def test_no_setting_changes_what_an_upgrade_cannot_or_restarts_redis():
    objects = rendered(*ONE_OF_EACH, "mesh=istio")
    (redis,) = of_kind("StatefulSet", objects)
    for each in (redis, *of_kind("Deployment", objects)):
        own = {"name": "specpool", "instance": "llm", "component": each["metadata"]["name"].split("-")[-1]}
        assert each["spec"]["selector"] == {"matchLabels": {f"app.kubernetes.io/{key}": own[key] for key in own}}
    assert {field: value for field, value in redis["spec"].items() if field not in ("selector", "template")} == {
        "replicas": 1,
        "serviceName": "llm-specpool-redis",
        "podManagementPolicy": "Parallel",
        "updateStrategy": {"type": "OnDelete"},
    }


def test_a_name_that_looks_like_a_number_or_a_truth_stays_text():
    objects = rendered(*ONE_OF_EACH, values={"fullnameOverride": "on"}, flags=["--set-string=inferencePool.name=7"])
    names = {each["kind"]: each["metadata"]["name"] for each in objects}
    assert (names["Ingress"], names["InferencePool"]) == ("on", "7")
    (path,) = of_kind("Ingress", objects)[0]["spec"]["rules"][0]["http"]["paths"]
    assert path["backend"]["service"]["name"] == "on"


def test_the_schema_names_every_wrong_field():
    wrong = {
        "commonLabels.team": "two words",
        "mesh": "consul",
        "openShift": "maybe",
        "models.s3.endpoint": "bucket.example",
        "models.s3.secretName": "Capitals",
        "models.prefetch.enabled": "yes",
        "target.downloadGiB": "16Gi",
        "target.schedulerName": "a b",
        "target.resourceClaims[0].name": "names-no-claim",
        "draft.initContainers[0].name": "has-no-image",
        "gateway.envFrom[0].prefix": "HAS_NO_SOURCE",
        "redis.maxMemory": "256Mi",
        "redis.args": "--io-threads",
        "redis.tls.caKey": "../ca.crt",
        "redis.disruptionBudget.maxUnavailable": "2",
        "ingress.hosts[0]": "https://llm.example",
        "httpRoute.timeout": "1.5s",
        "httpRoute.parentRefs[0].namespace": "has-no-name",
        "inferencePool.endpointPicker.failureMode": "Open",
        "jobs.podAnnotations.a": "1",
        "autoscaler.target.minReplicas": "-1",
        "autoscaler.schedulingTimeout": "5 minutes",
        "autoscaler.sharedBudget": "GPUs",
        "dryRun.deadlineSeconds": "0",
    }
    flags = [f"--set={field}={value}" for field, value in wrong.items()]
    result = subprocess.run([conda(*HELM_3) / "helm", "template", CHART, *flags], capture_output=True, text=True)
    paths = ["/" + field.replace("[0]", "/0").replace(".", "/") for field in wrong]
    named = re.findall(r"at '(/[^']*)'", result.stderr)
    # An entry of a list that lacks a field is named as a whole.
    assert [path for path in paths if path not in named and path.rpartition("/0/")[0] + "/0" not in named] == []


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("target.resources.requests.memory=32GB", "target.resources.requests.memory must be a quantity"),
        ("models.prefetch.resources.limits.cpu=two", "models.prefetch.resources.limits.cpu must be a quantity"),
        ("draft.sharedMemory=1GiB", "draft.sharedMemory must be a quantity"),
        (r"commonLabels.app\.kubernetes\.io/name=a", "commonLabels cannot set app.kubernetes.io/name"),
        ("target.gpu.resource=", "target.resourceClaims must claim the GPUs"),
        ("models.prefetch.enabled=true", "needs a models.cache that pods share"),
        ("autoscaler.sharedBudget=a,autoscaler.enabled=false", "autoscaler.sharedBudget needs the operator"),
        ("redis.clientCertSecret=a", "redis.clientCertSecret needs TLS"),
        ("redis.tls.secretName=a,redis.external.host=b", "redis.tls is for the chart's own"),
        ("httpRoute.enabled=true", "httpRoute.parentRefs must name"),
        ("httpRoute.enabled=true,httpRoute.parentRefs[0].name=a,httpRoute.moreModels={b}", "needs httpRoute.byModel"),
        ("inferencePool.endpointPicker.service=a", "needs inferencePool.name"),
        ("inferencePool.name=a,gateway.tls.secretName=b", "does not go with gateway.tls"),
    ],
)
def test_values_that_cannot_work_are_refused_by_name(setting, cause):
    with pytest.raises(RuntimeError, match=cause):
        rendered(setting)
