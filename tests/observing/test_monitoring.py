"""Metrics as a real Prometheus sees them, and the chart's dashboard and alerts on top."""

import json
import re
import subprocess
import urllib.parse
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry, start_http_server

from specpool.host.ports import free_port
from specpool_operator import metrics as operator_metrics
from support import doubles
from support.chart import ROOT, monitored_release
from support.deployment import Command, Deployment
from support.programs import conda
from support.tiny import prompt
from support.waiting import wait_until
from support.web import fetch, metrics

DEVICE = "emulated:rtx4090-qwen3"
# The operator needs a cluster, so its exporter serves a decision that is given here.
LEADER = SimpleNamespace(
    lease=SimpleNamespace(is_held=True),
    scalings=0,
    autoscaler=SimpleNamespace(prober=SimpleNamespace(spent=0)),
    decision=SimpleNamespace(plan=None, goal=SimpleNamespace(drafts=2, targets=2), acceptance=None),
)


@pytest.fixture(scope="module")
def chart():
    return monitored_release()


@pytest.fixture(scope="module")
def watched(tiny, redis_server, tmp_path_factory):
    """Two of each role, with a Prometheus that labels them as the PodMonitor does."""
    folder, port = tmp_path_factory.mktemp("watched"), free_port()
    with Deployment(redis_server, folder, tiny()) as pool:
        other = pool.add_gateway()
        for _ in range(2):
            # A request that moves may leave a round behind, which its old target counts and no client sees.
            pool.add_target("--speculation=auto", using=doubles.PINNED)
            pool.add_draft(tiny.draft())
        wait_until(lambda: pool.ready() and "listening" in other.log and fetch(f"{other.url}/health")[0] == 200)
        pool.other, pool.scraped = other, [worker.metrics_address for worker in pool.workers()]
        pool.scraped += [each.url.removeprefix("http://") for each in (pool, other)]
        (registry := CollectorRegistry()).register(operator_metrics.OperatorMetrics(lambda: {"llm": LEADER}, int))
        operator, _ = start_http_server(0, "127.0.0.1", registry)
        pool.scraped.append(f"127.0.0.1:{operator.server_port}")
        targets = [{"targets": pool.scraped, "labels": {"namespace": "ns", "release": "llm"}}]
        job = {"job_name": "pool", "scrape_interval": "500ms", "static_configs": targets}
        (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        command = [conda("prometheus") / "prometheus", f"--web.listen-address=127.0.0.1:{port}", "--log.level=error"]

        def query(text):
            status, reply = fetch(
                f"http://127.0.0.1:{port}/api/v1/query", urllib.parse.urlencode({"query": text}).encode()
            )
            assert status == 200, reply
            return [float(row["value"][1]) for row in json.loads(reply)["data"]["result"]]

        with subprocess.Popen(command, cwd=folder) as process:
            try:
                wait_until(lambda: _is_up(port) and query("count(up == 1)") == [7])
                pool.query = query
                yield pool
            finally:
                process.kill()
                operator.shutdown()


def _is_up(port):
    try:
        return fetch(f"http://127.0.0.1:{port}/-/ready")[0] == 200
    except OSError:
        return False


def test_sums_over_replicas_equal_what_the_clients_saw(watched):
    body = {"prompt": prompt(40), "max_tokens": 30, "ignore_eos": True, "include_speculation": True, "speculation": 4}
    replies = [
        json.loads(fetch(f"{each.url}/v1/completions", body | {"n": n})[1])
        for each in (watched, watched.other)
        for n in (1, 5)
    ]
    assert fetch(f"{watched.url}/v1/completions", b"{")[0] == 400
    figures = [choice["speculation"] for reply in replies for choice in reply["choices"]]
    drafted, accepted, rounds = (
        sum(each[name] for each in figures) for name in ("drafted_tokens", "accepted_tokens", "rounds")
    )
    expected = {
        "specpool_requests_total": 4,
        'specpool_answers_total{finish_reason="length"}': 12,
        'specpool_errors_total{error_type="invalid_argument"}': 1,
        "specpool_prompt_tokens_total": 160,
        "specpool_cached_prompt_tokens_total": sum(
            each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in replies
        ),
        "specpool_completion_tokens_total": 360,
        "specpool_generated_tokens_total": 360,
        "specpool_drafted_by_position_total": drafted,
        'specpool_drafted_by_source_total{source="model"}': drafted,
        "specpool_accepted_by_position_total": accepted,
        "specpool_accepted_by_source_total": accepted,
        'specpool_rounds_total{role="target"}': rounds,
        "specpool_round_gap_seconds_count": rounds - 12,
        'specpool_queue_duration_seconds_count{role="target"}': 12,
        "gen_ai_server_request_duration_seconds_count": 5,
        "gen_ai_server_time_to_first_token_seconds_count": 4,
        "gen_ai_server_time_per_output_token_seconds_count": 12,
        "specpool_kv_blocks_in_use": 0,
        "vllm:num_requests_running": 0,
    }
    for name, value in expected.items():
        wait_until(lambda: watched.query(f"sum({name})") == [value], what=name)
    # A plain sum would lack any target whose latest scrape has timed out.
    counters = (f'specpool_accepted_by_position_total{{position="{i}"}}' for i in range(5))
    by_position = [watched.query(f"sum(max_over_time({each}[1h]))")[0] for each in counters]
    assert by_position == sorted(by_position, reverse=True)
    assert by_position[0] > by_position[4] == 0


def test_every_query_of_the_dashboard_has_numbers(watched, chart):
    dashboard = json.loads(chart["ConfigMap"]["data"]["specpool.json"])
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    assert len(queries) > 30
    assert len({(panel["gridPos"]["x"], panel["gridPos"]["y"]) for panel in dashboard["panels"]}) == len(
        dashboard["panels"]
    )

    def has_numbers(query):
        for name, value in {"$namespace": "ns", "$release": "llm", "$__rate_interval": "1m"}.items():
            query = query.replace(name, value)
        values = watched.query(query)
        return values and all(value >= 0 for value in values)

    # Only `auto` predicts a gain, and only a fixed k is sure to use the draft.
    load = [(prompt(40), {"max_tokens": 20} | own) for own in ({}, {"speculation": 4})] * 4
    for query in queries:
        wait_until(lambda: has_numbers(query) or not watched.together(load), what=query)


def test_the_rules_the_dashboard_and_the_manual_name_only_metrics_that_exist(watched, chart):
    watched.client.generate("x", max_tokens=9, ignore_eos=True)
    served = {
        name
        for address in watched.scraped
        for name in re.findall(r"^# TYPE (\S+)", fetch(f"http://{address}/metrics")[1], re.M)
    }
    used = re.findall(
        r"((?:specpool|gen_ai)_\w+?)(?:_bucket|_sum|_count)?\{",
        json.dumps([chart["PrometheusRule"], chart["ConfigMap"]]),
    )
    assert set(used) <= served
    manual = (ROOT / "docs/observability.md").read_text()
    short = {re.sub("^specpool_(autoscaler_)?", "", name) for name in served if not name.startswith("process_")}
    assert {name for name in short if f"`{name}`" not in manual} == set()


def test_the_pod_monitor_finds_the_pods_and_their_port(chart):
    pod, monitor = chart["Deployment"]["spec"]["template"], chart["PodMonitor"]["spec"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert monitor["podMetricsEndpoints"][0]["port"] in [port["name"] for port in pod["spec"]["containers"][0]["ports"]]


def test_routers_see_the_queue_and_the_kv_use_and_watch_shows_rates(deploy, tmp_path):
    # Emulated, so that the target is really busy, and its answers take minutes.
    pool = deploy(DEVICE)
    pool.add_target("--max-active-requests=2")
    pool.add_draft(DEVICE)
    options = {"max_tokens": 12_000, "ignore_eos": True}
    streams = [pool.ready().client.generate_stream([seed] * 3000, **options) for seed in range(3)]

    def routers_see_the_load():
        found = metrics(pool.url)
        counts = found["vllm:num_requests_running"], found["vllm:num_requests_waiting"]
        return counts == (2, 1) and found["vllm:kv_cache_usage_perc"] > 0.15

    wait_until(routers_see_the_load)

    watch = Command(tmp_path, "status", f"--address={pool.address}", "--watch=0.2")
    try:
        wait_until(lambda: re.search(r"target-\w+ +2 +\d +[1-9]\d*% +\S+ +[1-9]\d* +4 ", watch.log))
        wait_until(lambda: "1 drafts and 1 targets; 3 requests, of which 1 wait" in watch.log)
        pool.gateway.kill()
        wait_until(lambda: watch.log.count("unavailable") > 1)
    finally:
        watch.kill()
        for stream in streams:
            stream.cancel()
