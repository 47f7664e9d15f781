"""The sections on speed and latency against load."""

from collections.abc import Callable, Mapping, Sequence
from xml.etree.ElementTree import Element

from specpool_loadgen.pages import charts
from specpool_loadgen.pages.charts import number
from specpool_loadgen.pages.page import section, table, tag, tiles
from specpool_loadgen.report import Result, load_of

_PERCENTILES = ("p50", "p95", "p99")
_LATENCIES = {"ttft_ms": "First token", "tpot_ms": "Each later token", "latency_ms": "Whole request"}


def headline(result: Result) -> Element:
    figures = [
        ("Load", load_of(result)),
        ("Goodput, tokens/s", number(result["tokens_per_s"])),
        ("First token, p50", f"{number(result['ttft_ms']['p50'])} ms"),
        ("Each later token, p50", f"{number(result['tpot_ms']['p50'])} ms"),
    ]
    if result["attainment"] is not None:
        figures.append(("Within the objectives", f"{result['attainment']:.0%}"))
    return tiles(figures)


def speed_section(runs: Mapping[str, Sequence[Result]], basis: str, rows: Sequence[Sequence[str]]) -> Element:
    """Every series has a run at each of the same loads."""
    x_name, places = _axis(next(iter(runs.values())))

    def chart(title: str, read: Callable[[Result], float | None]) -> Element:
        series = {name: [read(result) for result in results] for name, results in runs.items()}
        return charts.lines(title, x_name, "tokens/s", places, series)

    total = chart("Goodput of the pool", lambda result: result["tokens_per_s"])
    each = chart("Speed for one user, at the median", lambda r: r["tpot_ms"]["p50"] and 1000 / r["tpot_ms"]["p50"])
    note = "Goodput is committed tokens a second. A user's speed leaves out the wait for the first token."
    content = charts.legend(runs) if len(runs) > 1 else None, tag("div", total, each, cls="charts"), table(rows)
    return section("Speed against load", basis, note, *content)


def run_rows(runs: Mapping[str, Sequence[Result]]) -> list[list[str]]:
    rows = [["Pool", "Load", "Tokens/s", "Completed", "Failed", "Drafts busy", "Targets busy", "KV pulled, MB"]]
    for name, results in runs.items():
        for result in results:
            pools = result["pools"]
            busy = [f"{pools[role]['busy']:.0%}" if role in pools else "-" for role in ("draft", "target")]
            pulled = f"{sum(pool['kv_bytes_received'] for pool in pools.values()) / 1e6:,.0f}" if pools else "-"
            counts = [f"{result[field]:,}" for field in ("completed", "errors")]
            rows.append([name, load_of(result), number(result["tokens_per_s"]), *counts, *busy, pulled])
    return rows


def latency_section(results: Sequence[Result], basis: str, note: str = "") -> Element:
    x_name, places = _axis(results)
    if not all(result["completed"] for result in results):
        note += " A load has none if no request was both sent after the warm-up and answered."
    figures = [
        charts.bars(title, x_name, "ms", places, {p: [result[field][p] for result in results] for p in _PERCENTILES})
        for field, title in _LATENCIES.items()
    ]
    rows = [["Load", *(f"{title}, ms" for title in _LATENCIES.values())]]
    for result in results:
        rows.append([load_of(result), *(" / ".join(number(result[f][p]) for p in _PERCENTILES) for f in _LATENCIES)])
    content = charts.legend(_PERCENTILES), tag("div", *figures, cls="charts"), table(rows)
    return section("Latency percentiles", basis, f"{note} The table has p50 / p95 / p99.".strip(), *content)


def _axis(results: Sequence[Result]) -> tuple[str, list[str]]:
    key, name = ("clients", "clients") if results[0]["settings"]["clients"] else ("rate", "requests/s")
    return name, [f"{result['settings'][key]:g}" for result in results]
