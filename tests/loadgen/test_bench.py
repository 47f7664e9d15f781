"""`specpool bench` against running pools."""

import json
import re
import threading
import time
from argparse import Namespace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path

import pytest

from harness.rig import Rig
from specpool.cli.advise_measuring import _sample
from specpool.cli.bench_plan import request_source
from specpool.host.ports import free_port
from specpool_loadgen.advice.measurements import read_measurements
from specpool_loadgen.simulator.scripts import estimated_tokens
from support import doubles
from support.deployment import Command
from support.waiting import wait_until

DEVICE = "emulated:rtx4090-qwen3,slowdown=0.2"


def bench(tmp_path, *flags):
    output = tmp_path / "result.json"
    command = Command(tmp_path, "bench", f"--output={output}", *flags)
    return command.wait(), command.log, json.loads(output.read_text()) if output.exists() else None


@pytest.mark.parametrize("protocol", ["grpc", "openai"])
@pytest.mark.parametrize("arrivals", [["--clients=3"], ["--rate=200"], ["--rate=200", "--burstiness=2"]])
def test_every_token_is_counted(protocol, arrivals, pool, tmp_path):
    flags = [f"--address={pool.address}", *([f"--url={pool.url}"] if protocol == "openai" else []), *arrivals]
    flags += ["--requests=12", "--max-tokens=20", "--ignore-eos", "--ttft-objective=1e9"]
    status, printed, result = bench(tmp_path, *flags)
    assert (status, result["completed"], result["errors"], result["attainment"]) == (0, 12, 0, 1), printed
    assert result["tokens_per_s"] * result["window_s"] == pytest.approx(240)
    assert result["settings"]["protocol"] == protocol
    assert result["settings"]["burstiness"] == (2 if "--burstiness=2" in arrivals else 1)
    assert all(0 < figures["busy"] <= 1 for figures in result["pools"].values())
    if protocol == "grpc":
        assert result["request_rounds_per_s"] * result["window_s"] == pytest.approx(
            result["pools"]["target"]["rounds"] - 12
        )
    assert "tiny: measured" in printed


def test_a_prompt_file_is_repeated_for_a_count_or_a_duration_and_its_failures_are_counted(pool, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "fine", "max_tokens": 2}\n{"prompt": ""}')
    flags = (f"--url={pool.url}/v1/", f"--prompts={tmp_path / 'prompts.jsonl'}")
    status, printed, result = bench(tmp_path, *flags, "--requests=5")
    assert (status, result["pools"], result["completed"], result["errors"]) == (0, {}, 3, 2)
    assert "the prompt is empty" in printed

    status, _, result = bench(tmp_path, *flags, "--duration=0.5")
    assert (status, result["settings"]["requests"], result["window_s"] >= 0.5) == (0, None, True)
    assert result["completed"] - result["errors"] in (0, 1)


def test_a_sweep_runs_each_load_and_samples_every_worker(pool, tmp_path):
    flags = (f"--address={pool.address}", "--clients=3,1", "--max-tokens=20", f"--html={tmp_path / 'report.html'}")
    status, printed, sweep = bench(tmp_path, *flags)
    assert (status, sweep["format"], sweep["version"]) == (0, "specpool-bench-sweep", 1), printed
    assert [(run["settings"]["clients"], run["completed"]) for run in sweep["runs"]] == [(1, 8), (3, 24)]
    assert "run 2 of 2, 3 clients" in printed
    page = (tmp_path / "report.html").read_text()
    assert "Sampled, not exact" in page
    assert "Acceptance by proposer" in page and "Caches were kept apart" in page
    for run in sweep["runs"]:
        model, target = run["proposers"]["model"], run["pools"]["target"]
        assert 0 < model["drafted_tokens"] == target["drafted_tokens"]
        assert model["accepted_per_round"] == target["accepted_tokens"] / target["rounds"]
        assert f"{model['drafted_tokens']} drafted, {model['accepted_tokens']} accepted" in printed
    assert re.search(r"<title>target-\w+: \d+ batches", page)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--arrivals=poisson"], "--rate"),
        (["--rate=1", "--clients=2"], "give one of them"),
        (["--model=other"], "every request failed: unknown model"),
        (["--prompts=/no/such/file"], "cannot read"),
        (["--warmup=50", "--requests=1", "--max-tokens=1"], "before --warmup"),
        (["--url=127.0.0.1"], "must start with http"),
        ([f"--url=http://127.0.0.1:{free_port()}"], "cannot list the models"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_run_that_cannot_work_says_why(flags, cause, pool, tmp_path):
    status, printed, _ = bench(tmp_path, f"--address={pool.address}", *flags)
    assert status == 1
    assert cause in printed
    assert "Traceback" not in printed


def test_a_partnered_draft_serves_only_its_own_target(tmp_path):
    with Rig(DEVICE) as rig:
        for _ in range(2):
            rig.add("target", "pinned", max_active_requests=4, speculation=4, draft_wait=20)
        lucky, other = rig.workers("target")
        rig.add("draft", f"partnered:{lucky.id}")
        rig.workers("draft")
        wait_until(lambda: [each.streams for each in rig.workers("target")] == [2, 1])  # from the gateway, to the draft
        status, printed, result = bench(
            tmp_path, f"--address={rig.address}", "--workload=paper", "--clients=8", "--requests=8"
        )
        lucky, other = rig.workers("target")
    assert (status, result["basis"], result["slowdown"]) == (0, "emulated", 0.2)
    assert "EMULATED" in printed
    assert lucky.accepted_tokens > other.drafted_tokens == 0 < other.rounds
    assert result["pools"]["target"]["requests_moved_in"] == 0


def test_an_emulated_pool_is_labelled_over_http_under_any_name(deploy, tmp_path):
    pool = deploy(DEVICE)
    pool.add_target()
    _, _, result = bench(tmp_path, f"--url={pool.ready().url}", "--requests=1", "--max-tokens=3")
    assert (result["model"], result["basis"], result["slowdown"]) == ("tiny", "emulated", 0.2)


def prompt_file(tmp_path, *prompts):
    (tmp_path / "prompts.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
    return tmp_path / "prompts.jsonl"


@pytest.mark.parametrize("protocol", ["grpc", "openai"])
def test_no_request_replays_an_earlier_one_unless_warm_caches_are_asked_for(protocol, deploy, tmp_path):
    pool = deploy("emulated:rtx4090-qwen3,slowdown=0.01")
    pool.add_target("--speculation=auto", using=doubles.priced(4000, 4000, 30_000))
    flags = [f"--address={pool.ready().address}", *([f"--url={pool.url}"] if protocol == "openai" else [])]
    flags += [f"--prompts={prompt_file(tmp_path, [9] * 40, [9] * 40)}", "--max-tokens=60", "--ignore-eos"]
    flags += ["--timeout=60000"]  # in emulated seconds, of which the default is only six real ones here

    def profits(*further):
        status, printed, result = bench(tmp_path, *flags, *further)
        assert status == 0, printed
        found = set()
        for run in result.get("runs", [result]):
            is_replayed = run["proposers"]["lookup"]["accepted_per_round"] > 0.5
            found.add((run["caches"], run["pools"]["target"]["cached_tokens"] > 0, is_replayed))
        return found

    assert profits("--requests=3", "--warm-caches") == {("warm", True, True)}
    assert profits("--requests=1") == profits("--requests=1") == {("apart", False, False)}
    assert profits("--requests=5", "--clients=1,2") == {("apart", False, False)}


def test_distinct_prompts_share_their_prefix_in_each_cycle(pool, tmp_path):
    first, second = ([40] * 64 + [token] * 40 for token in (41, 42))
    flags = (f"--address={pool.address}", f"--prompts={prompt_file(tmp_path, first, first, second)}")
    _, printed, result = bench(tmp_path, *flags, "--requests=9", "--max-tokens=1")
    assert result["pools"]["target"]["cached_tokens"] == 3 * 64, printed


class Foreign(BaseHTTPRequestHandler):
    """Another maker's server, which notes each request's salt."""

    def do_GET(self):
        self.reply(200, json.dumps({"data": [{"id": "theirs", "owned_by": "them"}]}))

    def do_POST(self):
        salt = json.loads(self.rfile.read(int(self.headers["Content-Length"]))).get("cache_salt")
        self.server.salts.append(salt)
        time.sleep(self.server.first_reply_s * (len(self.server.salts) == 1))
        if salt and self.server.refusal:
            self.reply(*self.server.refusal)
        else:
            event = {"choices": [{"text": "a", "finish_reason": "length"}], "usage": {"completion_tokens": 1}}
            self.reply(200, f"data: {json.dumps(event)}\n\n")

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def foreign():
    with ThreadingHTTPServer(("127.0.0.1", 0), Foreign) as server:
        server.salts, server.refusal, server.flag = [], None, f"--url=http://127.0.0.1:{server.server_port}"
        server.first_reply_s = 0
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("refusal", [(400, "unknown field"), (422, ""), (500, "what is cache_salt?")])
def test_a_server_that_refuses_salts_is_measured_without_them_and_that_is_said(refusal, foreign, tmp_path):
    foreign.refusal = refusal
    status, printed, result = bench(tmp_path, foreign.flag, "--requests=3", f"--html={tmp_path / 'report.html'}")
    assert (status, result["completed"], result["caches"], result["proposers"]) == (0, 3, "refused", None)
    assert foreign.salts[1:] == [None] * 3
    assert "NOT kept apart" in printed and "NOT kept apart" in (tmp_path / "report.html").read_text()


def test_a_busy_server_is_not_taken_to_refuse_salts(foreign, tmp_path):
    foreign.refusal = (503, "busy")
    _, _, result = bench(tmp_path, foreign.flag, "--requests=2")
    assert (result["errors"], result["caches"], all(foreign.salts)) == (2, "unconfirmed", True)


def test_the_window_shares_no_salt_with_the_warm_up(foreign, tmp_path):
    foreign.first_reply_s = 0.4  # so the warm-up ends during the first request, however late that arrives
    _, printed, result = bench(tmp_path, foreign.flag, "--workload=paper", "--warmup=0.2", "--requests=4")
    warming, *measured = foreign.salts
    assert (len(measured), len(set(measured)), warming in measured, result["completed"]) == (3, 1, False, 3)
    assert "only if this server heeds cache_salt" in printed


def test_simulated_repeats_have_other_tokens_with_the_same_prefixes_in_common(tmp_path):
    args = Namespace(prompts=prompt_file(tmp_path, "Say hello", "Say hello", "Say goodbye"))
    prompts = [estimated_tokens(request) for request in islice(request_source(args)(), 6)]
    starts = [prompt[0] for prompt in prompts]
    assert [starts.index(start) for start in starts] == [0, 1, 0, 3, 4, 3]
    assert prompts[0] != prompts[2]


def test_advise_measures_and_simulates_each_prompt_once(tmp_path):
    flags = {"samples": 3, "seed": 0, "temperature": 0, "max_tokens": None, "ignore_eos": False}
    sample = _sample(Namespace(prompts=prompt_file(tmp_path, "a", "a", "b", "a"), **flags))
    assert [(number, request.prompt) for number, request in sample] == [(1, "a"), (3, "b")]

    saved = read_measurements(Path(__file__).with_name("measurements-0.1.0.json"))
    draft = saved.drafts[0].model_copy(update={"guesses": saved.drafts[0].guesses * 2})
    doubled = saved.model_copy(update={"answers": saved.answers * 2})
    assert doubled.scripts(draft) == saved.scripts(saved.drafts[0])
