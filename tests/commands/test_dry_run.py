"""`specpool dry-run`, on real models. No Redis runs at its default address."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from specpool.cli import dry_run as command
from specpool.cli.parser import build_parser
from specpool.errors import StartupError, UnavailableError
from support.adapters import adapter
from support.heads import FOLDER, target_of
from support.hub import Hub

DEVICE = "emulated:rtx4090-qwen3"


@pytest.fixture(scope="module")
def places(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dry-run")
    return {
        "model": tiny(),
        "draft": tiny.draft(),
        "stranger": tiny(corpus="quite other words make quite other merges"),
        "mamba": tiny("mamba"),
        "deep": target_of(tiny, "dflash"),
        "head": FOLDER / "dflash",
        "adapter": adapter(tiny()),
        "bare": shutil.copytree(tiny(), folder / "bare", ignore=shutil.ignore_patterns("*.safetensors")),
        "mute": shutil.copytree(tiny(), folder / "mute", ignore=shutil.ignore_patterns("tokenizer*")),
        "absent": folder / "absent",
    }


@pytest.fixture
def dry_run(places, monkeypatch):
    monkeypatch.setenv("SPECPOOL_REDIS_URL", f"unix://{places['absent']}")

    def run(line):
        words = (re.sub(r"<(\w+)>", lambda match: str(places[match[1]]), word) for word in shlex.split(line))
        command.dry_run(build_parser().parse_args(["dry-run", *words]))

    return run


@pytest.mark.parametrize(
    "line",
    [
        "target --model=<model> --max-model-len=1K --lora-modules sql=<adapter>",
        "target --model=<model> --draft=<stranger> --draft=self --draft-kv-cache-size=1GiB",
        "target --model=<deep> --head=<head>",
        f"target --model={DEVICE} --draft={DEVICE} --device=cuda",
        "--pool-model=<model> draft --model=<draft> --learn=<absent> --max-model-len=1M",
        "--pool-model=<model> draft --model=<stranger> --target=<model>",
        "--pool-model=<deep> draft --model=<head> --target=<deep>",
        "--pool-model=<absent> draft --model=<draft>",
        f"--pool-model={DEVICE} draft --model={DEVICE}",
        "gateway --model=<bare>",
        """gateway --model=<model> --chat-template "{{ raise_exception('a system message must come first') }}" """,
        "--flags-only target --model=<absent> --head=<absent>",
        "--flags-only gateway --model=<absent> --chat-template=<absent>",
    ],
)
def test_what_would_start_is_passed_and_nothing_is_made(line, dry_run, places, capsys):
    dry_run(line)
    assert ("no file was read" if "--flags-only" in line else "found nothing") in capsys.readouterr().out
    assert not places["absent"].exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("target --model=<absent>", "is not a folder"),
        ("target --model=<bare>", "model.safetensors is missing"),
        ("target --model=<mute>", "tokenizer"),
        ("target --model=<mamba>", "is not supported"),
        ("target --model=<model> --max-model-len=1M", "takes at most 1024"),
        ("target --model=<model> --tensor-parallel=3", "do not split 3 ways"),
        ("target --model=<model> --head=<draft>", "is no head"),
        ("target --model=<model> --head=mtp", "has no MTP layer"),
        ("target --model=<model> --draft=<bare> --draft-kv-cache-size=1GiB", "model.safetensors is missing"),
        ("target --model=<deep> --lora-modules sql=<adapter>", "for another base"),
        ("target --model=<model> --redis-url=http://a", "bad --redis-url"),
        ("target --model=emulated:absent --served-model-name=a", "absent"),
        ("--flags-only target --model=<model> --draft=<draft>", "needs --draft-kv-cache-size"),
        ("--pool-model=<model> draft --model=<stranger>", "different tokenizers"),
        ("draft --model=<head>", "needs --target"),
        ("draft --model=<head> --target=<model>", "cannot draft for"),
        ("draft --model=self --target=<model> --learn=<absent>", "--learn cannot train"),
        ("gateway --model=<mute>", "tokenizer"),
        ("gateway --model=<model> --chat-template=<absent>", "cannot read --chat-template"),
        ("gateway --model=<model> --chat-template '{% for m in messages %}{{ m }}'", "is no template"),
        ("gateway --model=<model> --tls-cert=<absent> --tls-key=<absent>", "cannot use"),
    ],
)
def test_what_would_fail_is_refused_by_its_cause(line, cause, dry_run):
    with pytest.raises(StartupError, match=cause):
        dry_run(line)


def test_redis_is_tried_on_request(dry_run, redis_server, capsys):
    dry_run(f"--check-redis gateway --model=<model> --redis-url={redis_server.url}")
    assert "found nothing" in capsys.readouterr().out
    with pytest.raises(UnavailableError, match="cannot use Redis"):
        dry_run("--check-redis gateway --model=<model>")


def test_a_misspelt_flag_is_named(dry_run, capsys):
    with pytest.raises(SystemExit, match="2"):
        dry_run("--flags-only target --model=<model> --max-modle-len=8")
    assert "unrecognized arguments: --max-modle-len=8" in capsys.readouterr().err


def test_a_gpu_worker_needs_no_gpu_but_a_torch_that_could_use_one(dry_run, monkeypatch):
    monkeypatch.setattr(command, "version", lambda package: "2.13.0")
    dry_run("target --model=<model> --device=cuda")
    monkeypatch.setattr(command, "version", lambda package: "2.13.0+cpu")
    with pytest.raises(StartupError, match="needs a CUDA build"):
        dry_run("target --model=<model> --device=cuda")


def test_models_on_the_hub_are_tried_without_their_weights_and_without_torch(places, tmp_path):
    with contextlib.closing(Hub()) as hub:
        hub.publish("maker/model", places["deep"])
        hub.publish("maker/head", places["head"])
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        words = ["dry-run", "target", "--model=maker/model", "--head=maker/head", f"--redis-url=unix://{tmp_path}/a"]
        program = [sys.executable, "-X", "importtime", "-m", "specpool", *words]
        result = subprocess.run(program, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    assert "cannot tell whether maker/head fits" in result.stderr
    assert "torch._C" not in result.stderr
    assert ("GET", "config.json") in hub.requests
    assert not [file for _, file in hub.requests if file.endswith(".safetensors")]
