"""`specpool train-draft`, from its flags to its folder."""

import fcntl
import itertools
import json
import os
import random
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from specpool.cli.main import main
from specpool.models.checkpoint import open_checkpoint
from specpool.models.tokenizer import Tokenizer
from specpool.training import machine, run, teacher
from specpool.training.clock import Clock
from specpool_loadgen.progress import Progress
from support import reference
from support.tiny import CORPUS, VOCAB

DEEP = {"num_hidden_layers": 3}


class Killed(BaseException):
    """Nothing catches it, so a run saves no more than it would on SIGKILL."""


def questions(count):
    chance = random.Random(0)
    return [f"{' '.join(chance.sample(CORPUS.split(), 2))} {number}" for number in range(count)]


@pytest.fixture
def train(tiny, tmp_path):
    def train(*flags, kind="head", output="out", prompts=None):
        path = tmp_path / "prompts.jsonl"
        path.write_text("".join(json.dumps({"question": text}) + "\n" for text in prompts or questions(10)))
        models = [f"--target={tiny(**DEEP)}", *[f"--draft={tiny.draft(**DEEP)}"] * (kind == "draft")]
        usual = ["--device=cpu", "--threads=1", "--max-tokens=8", "--held-out=0.2", "--epochs=2"]
        return main(["train-draft", *models, f"--prompts={path}", f"--output={tmp_path / output}", *usual, *flags])

    return train


@pytest.fixture
def when_told(monkeypatch):
    """Acts once, when the progress of a stage has been told so many times."""

    def arrange(stage, times, act):
        counts = itertools.count(1)

        def step(self, name):
            return lambda share, detail: name.startswith(stage) and next(counts) == times and act()

        monkeypatch.setattr(Progress, "step", step)

    return arrange


def kill():
    raise Killed


def score_of(folder):
    return json.loads((folder / "score.json").read_text())


def answers_of(folder):
    return [json.loads(line) for line in (folder / "training/answers.jsonl").read_text().splitlines()[1:]]


def assert_same_result(folder, other):
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (folder, other)), rtol=0, atol=0)
    assert score_of(folder) | {"minutes": 0} == score_of(other) | {"minutes": 0}


def calm(model):
    """With random weights at full strength, the next token is too chaotic to learn from a few hundred."""
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.mul_(0.03)
        layer.mlp.down_proj.weight.mul_(0.03)


def test_a_head_learns_to_agree_on_prompts_that_it_never_saw(train, tiny, tmp_path, capsys):
    flags = [f"--target={tiny(edit=calm, **DEEP)}", "--epochs=4", "--learning-rate=0.005", "--draft-vocab-size=200"]
    assert train(*flags, prompts=questions(60)) == 0
    score = score_of(tmp_path / "out")
    assert (score["version"], score["trained_prompts"], score["held_out_prompts"]) == (1, 48, 12)
    assert min(score["after"]["by_depth"]) > score["before"]["by_depth"][0] + 0.25
    assert f"{score['after']['tokens_per_round']:.2f}" in capsys.readouterr().out
    assert len(load_file(tmp_path / "out/model.safetensors")["lm_head.weight"]) == 200
    left = {path.name for path in (tmp_path / "out").rglob("*")}
    assert left == {"config.json", "model.safetensors", "score.json", "training", "run.json", "answers.jsonl"}


def test_a_distilled_draft_loads_in_transformers_and_agrees_as_its_score_says(train, tiny, tmp_path):
    assert train("--learning-rate=0.001", "--held-out=0.25", kind="draft", prompts=questions(80)) == 0
    folder = tmp_path / "out"
    score, model, hits = score_of(folder), reference.load(folder), []
    assert score["after"]["tokens_per_round"] > score["before"]["tokens_per_round"]
    for answer in (each for each in answers_of(folder) if each["number"] % 4 == 0):
        guesses = reference.logits(model, answer["prompt"] + answer["tokens"]).argmax(-1)[len(answer["prompt"]) : -1]
        hits += (guesses == torch.tensor(answer["tokens"][1:])).tolist()
    assert score["after"]["by_depth"][0] == pytest.approx(sum(hits) / len(hits))
    assert Tokenizer(open_checkpoint(str(folder))).id == Tokenizer(open_checkpoint(str(tiny(**DEEP)))).id
    assert AutoTokenizer.from_pretrained(folder).chat_template


def test_held_out_answers_do_not_reach_the_weights(train, when_told, tmp_path):
    assert train("--draft-vocab-size=40", output="plain") == 0
    when_told("recording", 1, kill)
    with pytest.raises(Killed):
        train("--draft-vocab-size=40")
    shutil.rmtree(tmp_path / "out/training/lessons")
    path = tmp_path / "out/training/answers.jsonl"
    changed = [
        each | {"tokens": [300] * 8} if each["number"] % 5 == 0 else each for each in answers_of(path.parents[1])
    ]
    path.write_text("\n".join([path.read_text().splitlines()[0], *map(json.dumps, changed), ""]))
    assert train("--draft-vocab-size=40") == 0
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("out", "plain")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["head", "draft"])
def test_a_run_that_is_stopped_and_killed_in_every_stage_ends_as_an_unbroken_one(
    kind, train, when_told, tmp_path, monkeypatch, capsys
):
    prompts, folder = questions(20), tmp_path / "out"
    assert train(kind=kind, prompts=prompts, output="unbroken") == 0

    def stop(stage, times, number):
        when_told(stage, times, lambda: signal.raise_signal(number))
        with pytest.raises(SystemExit, match=str(128 + number)):
            train(kind=kind, prompts=prompts)

    stop("answering", 11, signal.SIGINT)
    assert 0 < len(answers_of(folder)) < 20
    with (folder / "training/answers.jsonl").open("a") as file:
        file.write('{"number":19,"prompt":[4,')
    stop("recording", 3, signal.SIGTERM)
    os.truncate(next((folder / "training/lessons").rglob("*.safetensors")), 100)
    stop("training", 3, signal.SIGTERM)
    monkeypatch.setattr(run, "_CHECKPOINT_EVERY_S", 0)
    when_told("training", 3, kill)
    with pytest.raises(Killed):
        train(kind=kind, prompts=prompts)
    assert "resuming at step 3" in capsys.readouterr().err
    assert train(kind=kind, prompts=prompts) == 0
    assert "resuming at step 5" in capsys.readouterr().err
    assert_same_result(folder, tmp_path / "unbroken")


def test_a_full_disk_costs_only_time(train, tmp_path, monkeypatch, capsys):
    assert train(output="roomy") == 0
    usage = shutil.disk_usage(tmp_path)._replace(free=1 << 20)
    monkeypatch.setattr(teacher.shutil, "disk_usage", lambda path: usage)
    assert train() == 0
    assert "the disk is nearly full" in capsys.readouterr().err
    assert_same_result(tmp_path / "out", tmp_path / "roomy")


def test_a_time_limit_cuts_the_prompts_and_the_epochs_and_counts_earlier_processes(
    train, when_told, tmp_path, monkeypatch
):
    ticks = itertools.count()
    monkeypatch.setattr("specpool.cli.train_draft.Clock", lambda *given: Clock(*given, lambda: next(ticks) * 0.15))
    flags, prompts = ["--max-minutes=1", "--epochs=1000"], questions(200)
    when_told("training", 5, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(*flags, prompts=prompts)
    assert train(*flags, prompts=prompts) == 0
    score = score_of(tmp_path / "out")
    assert 10 < score["trained_prompts"] < 100
    assert score["steps"] > 5
    assert score["minutes"] == pytest.approx(1, abs=0.05)


def test_a_finished_run_is_only_reported_and_another_is_refused_with_the_cause(train, tiny, tmp_path, capsys):
    assert train() == 0
    report, weights = capsys.readouterr().out, tmp_path / "out/model.safetensors"
    written = weights.stat().st_mtime_ns
    assert (train(), capsys.readouterr().out) == (0, report)
    for flags, options, cause in [
        (["--seed=1", "--epochs=3"], {}, "--epochs 2 and --seed 0"),
        ([], {"prompts": questions(11)}, "a different --prompts"),
        ([f"--target={tiny.draft(**DEEP)}"], {}, "a different --target"),
        ([], {"kind": "draft"}, "no --draft"),
    ]:
        assert train(*flags, **options) == 1
        assert f"holds a run with {cause}" in capsys.readouterr().err
    record = tmp_path / "out/training/run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 2}))
    assert train() == 1
    assert "has version 2" in capsys.readouterr().err
    assert weights.stat().st_mtime_ns == written


def test_the_users_files_are_never_replaced(train, when_told, tmp_path, capsys):
    (tmp_path / "out").mkdir()
    (own := tmp_path / "out/config.json").write_text("mine")
    assert train() == 1
    assert "holds other files, such as config.json" in capsys.readouterr().err
    assert list(own.parent.iterdir()) == [own]

    own.unlink()
    when_told("training", 1, lambda: own.write_text("mine"))
    assert train() == 1
    assert "config.json is not from this run" in capsys.readouterr().err
    assert own.read_text() == "mine"
    own.unlink()
    assert train() == 0


def test_what_a_killed_run_was_writing_is_removed(train, when_told, tmp_path):
    (work := tmp_path / "out/training").mkdir(parents=True)
    (work / "run.json.0123.partial").write_text("{")
    when_told("training", 1, kill)
    with pytest.raises(Killed):
        train()
    (work / "checkpoint.safetensors.4567.partial").write_text("half")
    assert train() == 0
    assert sorted(path.name for path in work.iterdir()) == ["answers.jsonl", "run.json"]


def test_two_runs_cannot_share_a_folder(train, tmp_path, capsys):
    (tmp_path / "out").mkdir()
    fcntl.flock(held := os.open(tmp_path / "out", os.O_RDONLY), fcntl.LOCK_EX)
    assert train() == 1
    os.close(held)
    assert "another run is using" in capsys.readouterr().err


def test_repeated_and_overlong_prompts_are_counted_and_left_out(train, tiny, tmp_path, caplog):
    assert train("--max-tokens=2", prompts=[*questions(10), *questions(3), "z" * 2000]) == 0
    assert "left out 1 prompts that leave no room" in caplog.text
    assert "left out 3 prompts that repeat" in caplog.text
    tokenizer = AutoTokenizer.from_pretrained(tiny(**DEEP))
    asked = sorted(tokenizer.decode(answer["prompt"]) for answer in answers_of(tmp_path / "out"))
    assert asked == sorted(f"[user]{text}<|end|>[assistant]" for text in questions(10))


@pytest.mark.parametrize("kind", ["head", "draft"])
def test_answers_that_end_at_once_break_nothing(kind, train, tiny, tmp_path):
    assert train(f"--target={tiny(eos=list(range(0, VOCAB, 2)), **DEEP)}", "--batch-size=1", kind=kind) == 0
    assert {1, 2} <= {len(answer["tokens"]) for answer in answers_of(tmp_path / "out")}


def test_bad_input_is_refused_before_a_folder_is_made(train, tiny, tmp_path, monkeypatch, capsys):
    def refusal(*flags, **options):
        assert train(*flags, **options) == 1
        assert not (tmp_path / "out").exists()
        return capsys.readouterr().err

    (empty := tmp_path / "empty.txt").touch()
    assert "has no prompts" in refusal(f"--prompts={empty}")
    assert "4 usable prompts, too few" in refusal(prompts=questions(4) * 3)
    assert "--held-out must be above 0" in refusal("--held-out=0")
    assert "different tokenizers" in refusal(f"--draft={tiny(corpus='quite other words in a row')}")
    assert "emulated" in refusal("--target=emulated:rtx4090-qwen3")
    assert "3 layers or more" in refusal(f"--target={tiny()}")
    assert "is for a head" in refusal("--draft-vocab-size=100", kind="draft")
    monkeypatch.setattr(machine, "free_memory_bytes", lambda: 1 << 20)
    assert "too little memory: 1.0 MiB is free" in refusal()
