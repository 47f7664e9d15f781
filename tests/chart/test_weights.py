"""Where pods get their models, and the disk that those take."""

import pytest

from specpool.cli.parser import build_parser
from support.chart import pod_specs, variables

DRAFT, SHARED = "draft.model=a/draft", "models.cache.persistentVolumeClaim.claimName=cache"
PREFETCH = ("models.prefetch.enabled=true", SHARED)


@pytest.mark.parametrize(
    ("settings", "gateway", "target", "draft"),
    [
        ([DRAFT], "1Gi", "17Gi", "4Gi"),
        ([DRAFT, "target.model=s3://bucket/a", "target.downloadGiB=60", "draft.downloadGiB=2"], "1Gi", "61Gi", "3Gi"),
        ([DRAFT, "target.localDraft.enabled=true"], "1Gi", "20Gi", "4Gi"),
        ([DRAFT, "draft.head=true"], "1Gi", "20Gi", "20Gi"),
        (["draft.model=self"], "1Gi", "17Gi", "17Gi"),
        ([DRAFT, "target.model=/models/a"], None, None, "4Gi"),
        (["target.model=emulated:a", "draft.model=mtp"], None, None, None),
        ([DRAFT, SHARED], None, None, None),
        ([DRAFT, "models.cache.emptyDir.medium=Memory"], None, None, None),
        ([DRAFT, "models.cache.emptyDir.sizeLimit=1Ti"], "1Gi", "17Gi", "4Gi"),
        (
            [DRAFT, "target.resources.requests.ephemeral-storage=9Gi", "draft.resources.limits.ephemeral-storage=2Gi"],
            *("1Gi", "9Gi", None),
        ),
    ],
)
def test_a_pod_requests_the_disk_that_it_downloads_to(settings, gateway, target, draft):
    pods = pod_specs(*settings)
    requests = [pods[role]["containers"][0]["resources"]["requests"] for role in ("gateway", "target", "draft")]
    assert [each.get("ephemeral-storage") for each in requests] == [gateway, target, draft]


def test_all_who_read_a_bucket_get_its_credentials_and_nobody_else():
    bucket = {"secretName": "bucket", "endpoint": "http://store:9000", "region": "north"}
    pods = pod_specs(DRAFT, *PREFETCH, values={"models": {"s3": bucket}})
    expected = {"AWS_ENDPOINT_URL": "http://store:9000", "AWS_REGION": "north"}
    for key, is_optional in {
        "AWS_ACCESS_KEY_ID": False,
        "AWS_SECRET_ACCESS_KEY": False,
        "AWS_SESSION_TOKEN": True,
    }.items():
        expected[key] = {"secretKeyRef": {"name": "bucket", "key": key, "optional": is_optional}}
    for role in ("gateway", "target", "draft", "prefetch"):
        assert expected.items() <= variables(pods.pop(role)).items()
    assert "AWS_" not in str([pod for role, pod in pods.items() if not role.startswith("dry-run")])


def test_the_prefetch_job_fills_the_cache_as_a_target_would():
    own = {"model": "a/b@v1", "serviceAccountName": "reader", "env": [{"name": "HTTPS_PROXY", "value": "proxy"}]}
    pods = pod_specs(*PREFETCH, "draft.model=s3://bucket/draft", "models.tokenSecret.name=hub", values={"target": own})
    job, (container,) = pods["prefetch"], pods["prefetch"]["containers"]
    assert container["args"] == ["download", "a/b@v1", "s3://bucket/draft"]
    assert build_parser().parse_args(container["args"]).command == "download"
    assert job["serviceAccountName"] == "reader"
    assert {"HTTPS_PROXY", "HF_TOKEN"} <= variables(job).keys()
    assert variables(job).items() <= variables(pods["target"]).items()
    for pod in (job, pods["target"]):
        assert {"name": "cache", "mountPath": "/cache"} in pod["containers"][0]["volumeMounts"]
        assert {"name": "cache", "persistentVolumeClaim": {"claimName": "cache"}} in pod["volumes"]
    assert "limits" not in container["resources"]
    assert "llm-specpool" not in str(job), "a hook runs before the release's own objects exist"


def test_only_what_is_downloaded_is_prefetched():
    assert pod_specs(*PREFETCH, "draft.model=self")["prefetch"]["containers"][0]["args"] == ["download", "a/b"]
    assert "prefetch" not in pod_specs(*PREFETCH, "target.model=/models/a")
