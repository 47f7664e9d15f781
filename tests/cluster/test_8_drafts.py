"""A pool that speculates changes its draft and then its model, under load and with no spare device."""

import pytest

from cluster.kube import Load, Release, eventually

GPU, REPLICAS = "specpool.test/drafted", 2
MODEL = "emulated:rtx4090-qwen3,slowdown=2"
OTHER_DRAFT = "emulated:rtx4090-qwen3-assumed-3ms-draft,slowdown=2"


def names(release, *roles):
    return {pod["metadata"]["name"] for pod in release.pods(*roles)}


def accepted(release):
    return sum(target["accepted_tokens"] for target in release.workers("target"))


def assert_speculates_with_its_drafts(release):
    eventually(lambda: {draft["instance"] for draft in release.workers("draft")} == names(release, "draft"))
    before = accepted(release)
    eventually(lambda: accepted(release) > before)


@pytest.fixture(scope="module")
def drafted(cluster):
    if cluster.node:
        cluster.set_capacity(GPU, 2 * REPLICAS)
    worker = {"model": MODEL, "replicas": REPLICAS, "gpu": {"count": 1 if cluster.node else 0, "resource": GPU}}
    values = {
        # Without n-grams, every accepted token is a draft worker's. The long wait is for a busy node.
        "target": worker | {"args": ["--speculation=3", "--lookup=off", "--draft-wait=20"]},
        "draft": worker,
        "gateway": {"replicas": 1, "drainDelaySeconds": 3},
        "autoscaler": {"enabled": False},
        "dryRun": {"enabled": False},
    }
    release = Release(cluster, "drafted", 4, values)
    yield release.wait()
    release.helm("uninstall", "--ignore-not-found")


@pytest.fixture(scope="module")
def load(drafted):
    own = Load(drafted, "drafted-load", clients=6, http_clients=4, http_streams=2, prompts=2, max_tokens=24)
    own.assert_unharmed()
    yield own
    own.stop()


def test_a_new_draft_replaces_only_the_draft_pods_and_changes_no_text(drafted, load):
    others, drafts = names(drafted, "gateway", "target"), names(drafted, "draft")
    drafted.upgrade({"draft": {"model": OTHER_DRAFT}})
    assert not drafts & names(drafted.wait(), "draft")
    assert names(drafted, "gateway", "target") == others
    assert_speculates_with_its_drafts(drafted)
    load.assert_unharmed()


def test_a_new_model_takes_its_drafts_along_and_no_request_fails(drafted, load):
    roles = ("gateway", "target", "draft")
    before = names(drafted, *roles)
    drafted.upgrade({"models": {"version": "next"}})
    assert not before & names(drafted.wait(), *roles)
    assert_speculates_with_its_drafts(drafted)
    load.assert_unharmed()
