"""`specpool advise`, from profiles and from real models."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from specpool.cli.main import main
from specpool.cli.parser import build_parser
from specpool.cli.simulate_subjects import named_profile
from specpool_loadgen.advice.measurements import read_measurements
from support.deployment import Command
from support.tiny import prompt
from support.waiting import wait_until

CHART = Path(__file__).parents[2] / "helm/specpool"
FAST, SLOW = "rtx4090-qwen3-assumed-3ms-draft", "rtx4090-qwen3"
SMALL = ("--max-batch-size=4", "--max-tokens=16")  # which keeps the sweep short


def merged(base, changes):
    """As Helm does it: null removes a key."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    both = base | {key: merged(base.get(key), value) for key, value in changes.items()}
    return {key: value for key, value in both.items() if value is not None}


def chart_values(path):
    values = merged(yaml.safe_load((CHART / "values.yaml").read_text()), yaml.safe_load(path.read_text()))
    jsonschema.validate(values, json.loads((CHART / "values.schema.json").read_text()))
    for role in ("target", "draft"):
        build_parser().parse_args([role, "--model=m", "--redis-url=r", *values[role]["args"]])
    return values


@pytest.fixture
def advise(capsys, tmp_path):
    def run(*flags):
        assert main(["advise", "--json", f"--values={tmp_path / 'values.yaml'}", *map(str, flags)]) == 0
        return json.loads(capsys.readouterr().out), chart_values(tmp_path / "values.yaml")

    return run


def header(tmp_path):
    return " ".join(line for line in (tmp_path / "values.yaml").read_text().splitlines() if line.startswith("#"))


def profile_file(tmp_path, **draft):
    profile = named_profile(FAST).model_dump()
    profile["draft"] |= draft
    (tmp_path / "gpu.json").write_text(json.dumps(profile))
    return f"--profile={tmp_path / 'gpu.json'}"


def test_the_faster_draft_is_chosen_and_runs_in_the_targets_at_light_load(advise, tmp_path):
    advice, values = advise(f"--profile={SLOW}", f"--profile={FAST}", "--budget=2", "--clients=2", *SMALL)
    fast, slow = advice["candidates"]
    assert FAST in fast["draft"]
    assert fast["gain"] > 1.3 > 1.03 > slow["gain"]
    assert (fast["plain"]["targets"], advice["pays"], advice["near_tie"]) == (2, True, False)
    low, high = advice["gain_range"]
    assert 1.2 < low <= advice["gain"] <= high > low
    assert (advice["layout"], advice["drafts"], advice["targets"], advice["devices"]) == ("co-located", 2, 2, 2)
    assert (values["draft"]["replicas"], values["target"]["replicas"]) == (0, 2)
    assert values["target"]["localDraft"] == {"enabled": True, "kvCacheSize": "1668MiB"}  # of 4 GB, for equal tokens
    assert "2 targets, each with" in header(tmp_path)
    assert (values["autoscaler"]["mode"], values["autoscaler"]["objectives"]) == ("Recommend", {})


def test_a_draft_that_does_not_fit_beside_its_target_gets_a_device_that_is_counted(advise, tmp_path):
    heavy = profile_file(tmp_path, weight_bytes=5_190_000_000)
    advice, values = advise(heavy, "--budget=3", "--clients=3", *SMALL)
    assert (advice["layout"], advice["candidates"][0]["plain"]["targets"]) == ("pooled", 3)
    assert 0 < advice["drafts"] <= 3 - advice["targets"]
    assert (values["draft"]["replicas"], values["target"]["replicas"]) == (advice["drafts"], advice["targets"])
    assert not values["target"]["localDraft"]["enabled"]

    advice, values = advise(heavy, *SMALL)
    assert (advice["layout"], advice["pays"], advice["devices"], values["draft"]["model"]) == ("plain", False, 1, "")
    assert "no memory for both models" in header(tmp_path)


def test_a_gain_that_the_timings_do_not_agree_on_is_a_near_tie(advise, tmp_path):
    released = read_measurements(Path(__file__).with_name("measurements-0.1.0.json"))  # it has no repeats
    measured, fast = released.model_dump(), named_profile(FAST).model_dump()
    slow = fast["draft"] | {"pass_ms_by_tokens": {1: 100, 256: 1000}}
    measured["drafts"][0] |= {"profile": fast, "repeats": [(fast["target"], each) for each in (fast["draft"], slow)]}
    (tmp_path / "saved.json").write_text(json.dumps(measured))
    advice, _ = advise(f"--measurements={tmp_path / 'saved.json'}", "--max-batch-size=1")
    assert advice["gain_range"][0] <= 1 < 1.2 < advice["gain"]
    assert (advice["near_tie"], advice["pays"], advice["layout"]) == (True, False, "plain")
    assert "near tie" in header(tmp_path)


def test_a_poor_draft_gets_no_device(advise):
    advice, values = advise(f"--profile={FAST}", "--acceptance=0.1", "--budget=2", *SMALL)
    assert (advice["pays"], advice["draft"], advice["targets"], advice["pays_up_to_clients"]) == (False, None, 2, None)
    assert values["draft"]["model"] == ""


def test_on_one_cpu_the_draft_takes_turns_and_stops_paying_under_load(advise, tmp_path):
    profile = named_profile(FAST).model_dump() | {"device": "A CPU, 2 threads"}
    profile["target"]["pass_ms_by_tokens"] = {1: 100, 6: 120, 16: 320}
    (tmp_path / "cpu.json").write_text(json.dumps(profile))
    (tmp_path / "prompts.txt").write_text("Why?")
    advice, values = advise(
        f"--profile={tmp_path / 'cpu.json'}", f"--prompts={tmp_path / 'prompts.txt'}", "--max-tokens=32"
    )
    assert (advice["shared_device"], advice["devices"], advice["pays"]) == (True, 1, True)
    assert sum(pool["busy"] for pool in advice["expected"]["pools"].values()) <= 1.01
    assert 1 <= advice["pays_up_to_clients"] < advice["stops_paying_at_clients"] <= 16
    assert (values["draft"]["model"], values["target"]["gpu"]["count"]) == (advice["draft"], 0)
    assert (values["target"]["localDraft"]["enabled"], values["draft"]["replicas"]) == (True, 0)

    flags = (f"--profile={tmp_path / 'cpu.json'}", "--clients=1", "--tpot-objective=90", *SMALL)
    advice, values = advise(*flags)
    assert (advice["shared_device"], advice["meets_objectives"], advice["plain_devices"]) == (True, True, None)
    assert "Plain decoding was not found to meet them" in header(tmp_path)


def test_values_that_cannot_run_the_advised_draft_say_what_they_do_run(advise, tmp_path):
    advice, values = advise(f"--profile={FAST}", "--tensor-parallel=2", "--budget=2", *SMALL)
    assert (advice["shared_device"], advice["pays"], values["draft"]["model"]) == (True, True, "")
    assert "Run 1 target and no draft" in header(tmp_path)
    assert f"Expect {advice['candidates'][0]['plain']['tokens_per_s']:.1f} tokens/s" in header(tmp_path)
    assert "pays" not in header(tmp_path)


def test_plain_decoding_is_sized_for_the_same_objectives(advise, tmp_path):
    flags = (f"--profile={FAST}", "--acceptance=0.9", "--clients=12", "--tpot-objective=30", "--max-batch-size=4")
    advice, _ = advise(*flags, "--max-tokens=32")
    assert advice["devices"] < advice["plain_devices"] <= 4
    assert f"Plain decoding needs {advice['plain_devices']} devices" in header(tmp_path)


def test_every_rank_of_a_target_counts_against_the_budget(advise):
    advice, values = advise(f"--profile={FAST}", "--tensor-parallel=2", "--budget=4", "--clients=2", *SMALL)
    assert (advice["devices"], values["autoscaler"]["budget"], values["autoscaler"]["draft"]["costWeight"]) == (4, 4, 1)
    assert advice["candidates"][0]["plain"]["targets"] == 2
    assert advice["drafts"] + 2 * advice["targets"] <= 4


def test_objectives_get_the_fewest_devices_that_meet_them(advise):
    flags = (f"--profile={FAST}", "--acceptance=0.05", "--clients=12", "--tpot-objective=30.5", *SMALL)
    advice, values = advise(*flags)  # a pass takes 23 ms and has four requests
    assert (advice["drafts"], advice["meets_objectives"]) == (0, True)
    assert advice["targets"] in (3, 4)
    assert (values["autoscaler"]["mode"], values["autoscaler"]["objectives"]) == ("Auto", {"timePerToken": "30.5ms"})
    assert advise(*flags, "--budget=2")[0]["meets_objectives"] is False


def test_real_models_are_measured_as_a_pool_serves_them(tiny, pool, advise, tmp_path):
    prompts, saved = tmp_path / "prompts.jsonl", tmp_path / "saved.json"
    prompts.write_text("".join(json.dumps({"prompt": prompt(length)}) + "\n" for length in (5, 140, 300)))
    drafts = (f"--draft={tiny.draft()}", f"--draft={tiny()}", "--draft-quantization=none")
    flags = (f"--prompts={prompts}", "--temperature=0.7", "--threads=1", f"--save={saved}", *SMALL)
    command = Command(tmp_path, "advise", f"--target={tiny()}", *drafts, *flags)
    wait_until(lambda: not command.process.is_alive(), 240)
    assert command.wait() == 0, command.log
    assert "acceptance measured on 3 prompts" in command.log
    assert "--threads 1 --max-batch-size 4" in command.log

    measured = json.loads(saved.read_text())
    blurred, exact = (draft["profile"]["acceptance"] for draft in measured["drafts"])
    assert [len(draft["repeats"]) for draft in measured["drafts"]] == [4, 4]
    assert measured["drafts"][0]["profile"]["draft"]["weight_bytes"] > 0
    assert 0.05 < blurred < 0.95 < exact
    for seed, answer in enumerate(measured["answers"]):
        served = pool.client.generate(answer["prompt"], max_tokens=16, temperature=0.7, seed=seed)
        assert list(served.token_ids) == answer["tokens"]

    advice, values = advise(f"--measurements={saved}", *[f"--profile={FAST}"] * 2, "--budget=2", SMALL[0])
    assert advice["draft"] == values["draft"]["model"] == str(tiny())
    assert "--quantization=none" in values["draft"]["args"]

    assert saved.stat().st_mode & 0o077 == 0
    measured["answers"][0]["preview"] = "my diagnosis"
    saved.write_text(json.dumps(measured))
    for flags in ([], ["--show-prompts"]):
        advise(f"--measurements={saved}", f"--html={tmp_path / 'report.html'}", *flags)
        assert ("my diagnosis" in (tmp_path / "report.html").read_text()) == bool(flags)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "give --target"),
        (["--target=a"], "at least one --draft"),
        ([f"--profile={FAST}", "--tpot-objective=20"], "needs a load"),
        ([f"--profile={FAST}", "--rate=1e6"], "can serve about"),
        ([f"--profile={FAST}", "--save=a.json"], "needs --target"),
        (["--target=a", "--draft=b", "--acceptance=0.5"], "it is measured"),
        (["--target=a", "--draft=b", "--prompts=/no/such/file"], "cannot read"),
        (["--target=a", "--draft=b", "--prompts=mine.txt", "--html=mine.txt"], "would be overwritten"),
        (["--profile=gpu.json", "--output=gpu.json"], "would be overwritten"),
        ([f"--profile={FAST}", f"--html={__file__}/a.html"], "cannot write"),
        ([f"--profile={FAST}", "--quantization=int8"], "need --target"),
        ([f"--profile={FAST}", "--tensor-parallel=4", "--budget=2"], "takes 4 devices"),
    ],
)
def test_a_question_that_cannot_be_answered_says_why(flags, cause, capsys):
    assert main(["advise", *flags]) == 1
    assert cause in capsys.readouterr().err
