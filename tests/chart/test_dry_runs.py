"""The hooks that try new pods before an upgrade. tests/commands has the command that they run."""

import json
import re

import pytest

from support import doubles
from support.chart import arguments, deployments, of_kind, rendered, templates, upgraded
from support.deployment import Command

DRAFT = "draft.model=a/draft"
ROLES = ("draft", "gateway", "target")


def hooks(objects):
    """By the role that each tries."""
    jobs = {each["metadata"]["labels"]["app.kubernetes.io/component"]: each for each in of_kind("Job", objects)}
    return {role: jobs[f"dry-run-{role}"] for role in (*ROLES, "redis") if f"dry-run-{role}" in jobs}


def installed(**replicas):
    objects = rendered(DRAFT)
    live = deployments(objects) | {"redis": of_kind("StatefulSet", objects)[0]}
    for role, each in live.items():
        each["spec"]["replicas"], each["metadata"]["uid"] = replicas.get(role, 1), f"uid-of-{role}"
    return list(live.values())


def test_a_worker_is_tried_where_it_would_run_but_with_no_device_and_as_no_member():
    nodes = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchFields": []}]}}
    apart = {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "zone"}]}
    own = {"image": "next", "nodeSelector": {"a": "b"}, "affinity": {"nodeAffinity": nodes, "podAntiAffinity": apart}}
    own |= {"envFrom": [{"secretRef": {"name": "more"}}], "serviceAccountName": "reader", "args": ["--lookup=off"]}
    own |= {"podLabels": {"serves": "yes"}, "podAnnotations": {"mounts": "yes"}, "gpu": {"resource": "a.io/gpu"}}
    own |= {"resourceClaims": [{"name": "link", "resourceClaimName": "link"}]}
    objects = rendered(DRAFT, "autoscaler.sharedBudget=gpus,models.volume.nfs.server=a", values={"target": own})
    member, trial = (templates(objects)[role] for role in ("target", "dry-run-target"))
    (theirs,), (ours,) = member["spec"]["containers"], trial["spec"]["containers"]

    assert ours["args"] == ["dry-run", *theirs["args"]]
    assert [field for field in ("image", "envFrom", "volumeMounts") if ours[field] != theirs[field]] == []
    kept = ("nodeSelector", "serviceAccountName", "volumes", "securityContext")
    assert [field for field in kept if trial["spec"][field] != member["spec"][field]] == []
    assert trial["spec"]["affinity"]["nodeAffinity"] == nodes
    assert [each["key"] for each in trial["spec"]["tolerations"]] == ["nvidia.com/gpu", "a.io/gpu"]
    assert trial["metadata"]["annotations"]["mounts"] == "yes"

    assert ours["resources"] == {"requests": {"cpu": "100m", "memory": "512Mi"}}
    assert not re.search("schedulingGates|resourceClaims|podAntiAffinity|Probe|containerPort|serves", str(trial))
    selectors = [each["spec"]["selector"] for each in of_kind("Service", objects)]
    selectors += [each["spec"]["selector"]["matchLabels"] for each in of_kind("PodDisruptionBudget", objects)]
    for job in hooks(objects).values():
        assert not any(each.items() <= job["spec"]["template"]["metadata"]["labels"].items() for each in selectors)


def test_they_need_the_users_secrets_and_none_of_the_charts():
    def needed(*settings):
        return set(
            re.findall(
                r'"secret(?:Name|KeyRef)": [^}]*?"([\w-]*(?:llm|own)[\w-]*)"', json.dumps(hooks(rendered(*settings)))
            )
        )

    assert needed(DRAFT) == set()
    own = "poolSecret.name=own-pool,redis.passwordSecret.name=own-redis,gateway.apiKeysSecret=own-keys"
    assert needed(own) == {"own-pool", "own-redis", "own-keys"}


def test_init_containers_are_not_run_and_so_no_file_is_looked_for():
    objects = rendered("target.initContainers[0].name=fetch,target.initContainers[0].image=tool")
    assert "initContainers" not in templates(objects)["dry-run-target"]["spec"]
    assert ["--flags-only" in arguments(objects, f"dry-run-{role}") for role in ("target", "gateway")] == [True, False]


@pytest.mark.parametrize("mesh", ["none", "istio", "linkerd"])
def test_no_sidecar_keeps_one_from_ending(mesh):
    metadata = templates(rendered(f"mesh={mesh}"))["dry-run-target"]["metadata"]
    refusals = metadata["labels"].get("sidecar.istio.io/inject"), metadata["annotations"].get("linkerd.io/inject")
    assert refusals == (("false", "disabled") if mesh == "none" else (None, None))
    assert ("native" in str(metadata)) == (mesh != "none")


@pytest.mark.parametrize(
    ("setting", "replicas", "tried"),
    [
        ("autoscaler.target.minReplicas=0,target.args={--x}", {"target": 0}, ("gateway", "target")),
        ("autoscaler.budget=9,gateway.replicas=5", {}, ()),
        ("target.args={--lookup=off}", {}, ("target",)),
        ("target.model=a/other", {}, ROLES),
        ("image.tag=next", {"draft": 0}, ("gateway", "target", "redis")),
        ("redis.maxMemory=1gb", {}, ("redis",)),
        ("redis.external.host=far", {}, ROLES),
        ("image.tag=next,dryRun.enabled=false", {}, ()),
    ],
)
def test_helm_tries_only_the_roles_whose_running_pods_would_be_replaced(setting, replicas, tried):
    jobs = hooks(upgraded(installed(**replicas), DRAFT, setting))
    assert tuple(jobs) == tried
    for role, job in jobs.items():
        assert job["metadata"]["name"] == f"llm-specpool-dry-run-{role}"
        (owner,) = job["metadata"]["ownerReferences"]
        assert (owner["kind"], owner["uid"]) == ("StatefulSet" if role == "redis" else "Deployment", f"uid-of-{role}")
        assert role == "redis" or ("--check-redis" in arguments([job], f"dry-run-{role}")) == ("external" in setting)


def test_helm_tries_no_role_that_is_new():
    assert hooks(upgraded([], DRAFT)) == {}


def test_without_a_cluster_each_other_pod_gets_another_name_that_fits_a_label():
    found = (hooks(rendered(DRAFT, f"image.tag={tag}", release="x" * 35)) for tag in "ab")
    names = {job["metadata"]["name"] for jobs in found for job in jobs.values()}
    assert len(names) == 8
    assert max(map(len, names)) <= 63


def test_they_follow_the_prefetch_and_one_that_fails_stays_to_be_read():
    objects = rendered("models.prefetch.enabled=true,models.cache.nfs.server=a", "dryRun.deadlineSeconds=60")
    (prefetch,) = (each for each in objects if each["metadata"]["name"].endswith("prefetch"))
    job = hooks(objects)["target"]
    ours, theirs = job["metadata"]["annotations"], prefetch["metadata"]["annotations"]
    assert (ours["helm.sh/hook"], job["spec"]["activeDeadlineSeconds"]) == ("pre-upgrade", 60)
    assert int(ours["helm.sh/hook-weight"]) > int(theirs.get("helm.sh/hook-weight", 0))
    assert "hook-failed" in ours["helm.sh/hook-output-log-policy"]
    assert "hook-failed" not in ours["helm.sh/hook-delete-policy"]


@pytest.mark.parametrize("is_stranger", [False, True])
def test_what_they_run_passes_a_right_release_and_stops_a_draft_with_another_tokenizer(is_stranger, tiny, tmp_path):
    draft = tiny(corpus="quite other words make quite other merges") if is_stranger else tiny.draft()
    objects = rendered(f"target.model={tiny()},draft.model={draft},target.gpu.count=0,draft.gpu.count=0")

    def status(role):
        (container,) = templates(objects)[f"dry-run-{role}"]["spec"]["containers"]
        variables = {each["name"]: each.get("value", "127.0.0.1") for each in container["env"]}
        words = [re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], word) for word in container["args"]]
        command = Command(tmp_path, *words, using=doubles.environment(**variables))
        status = command.wait()
        print(command.log)
        return status, "different tokenizers" in command.log

    assert list(map(status, ROLES)) == [(int(is_stranger), is_stranger), (0, False), (0, False)]
