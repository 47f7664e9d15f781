"""The section with a timeline of every worker."""

import math
from collections import defaultdict
from xml.etree.ElementTree import Element

from specpool_loadgen.pages.charts import label, legend, svg, ticks
from specpool_loadgen.pages.page import section, tag
from specpool_loadgen.timeline import Span, Timeline

_WIDTH, _LEFT, _RIGHT, _BOTTOM = 1060, 130, 24, 42
_MOST_LANE, _LEAST_LANE, _HEIGHT, _LABEL_HEIGHT = 30.0, 2.0, 700, 14
_MOST_TIPS = 4000
_MOST_NAME = 18
# By kind: its name, and the top and height of its bar as shares of a lane.
_KINDS = {
    "pass": ("batch", 0.08, 0.6),
    "prefill": ("batch with prompts", 0.08, 0.6),
    "kv-in": ("KV received", 0.72, 0.2),
    "kv-out": ("KV sent", 0.72, 0.2),
}
_SAMPLED = (
    "Sampled, not exact: bench read the workers' counters a few times a second. "
    "A bar's height is the share of its interval that the worker spent in batches."
)
_EXACT = "Exact events, from the start of the window."


def timeline_section(timeline: Timeline, basis: str, note: str) -> Element:
    if not timeline.spans:
        return section("Timeline", basis, f"{note} No worker was seen to run a batch.")
    workers = sorted(timeline.roles, key=lambda worker: (timeline.roles[worker], len(worker), worker))
    lane, end_s = min(max(_HEIGHT / len(workers), _LEAST_LANE), _MOST_LANE), max(span.end_s for span in timeline.spans)
    floor, per_s = lane * len(workers), (_WIDTH - _LEFT - _RIGHT) / end_s
    tops = {worker: index * lane for index, worker in enumerate(workers)}

    parts = [tag("rect", x=_LEFT, y=0, width=_WIDTH - _LEFT - _RIGHT, height=floor, cls="lane")]
    parts.append(label(f"time, {'' if basis == 'measured' else basis} s", (_WIDTH + _LEFT) / 2, floor + _BOTTOM - 6))
    for tick in (tick for tick in ticks(end_s, 10) if tick <= end_s):
        x = _LEFT + tick * per_s
        parts += tag("line", x1=x, x2=x, y1=0, y2=floor + 4, cls="rule"), label(f"{tick:g}", x, floor + 17)
    for worker in workers[:: math.ceil(_LABEL_HEIGHT / lane)]:
        parts.append(label(worker[:_MOST_NAME], _LEFT - 8, max(tops[worker] + 0.4 * lane + 4, 10), "end"))

    def box(span: Span) -> tuple[float, float, float, float]:
        _, top, height = _KINDS[span.kind]
        if timeline.sampled and span.kind.startswith("kv"):  # one interval may have both
            top, height = top + (span.kind == "kv-out") * height * 0.6, height * 0.6
        y = tops[span.worker] + lane * (top + height * (1 - span.share))
        width = max((span.end_s - span.start_s) * per_s - 0.7, 0.7 if span.kind in ("pass", "prefill") else 1.5)
        return _LEFT + span.start_s * per_s, y, width, lane * height * span.share

    by_kind: dict[str, list[Span]] = defaultdict(list)
    for span in timeline.spans:
        by_kind[span.kind].append(span)
    kinds = [kind for kind in _KINDS if not (timeline.sampled and kind == "prefill")]
    for index, kind in enumerate(kinds):
        if len(timeline.spans) > _MOST_TIPS:  # an element for each would make the page slow to open
            outline = "".join(f"M{x:.1f} {y:.1f}h{w:.1f}v{h:.1f}h-{w:.1f}z" for x, y, w, h in map(box, by_kind[kind]))
            shapes = [tag("path", d=outline)]
        else:
            shapes = [_bar(span, *box(span)) for span in by_kind[kind]]
        parts.append(tag("g", *shapes, cls=f"solid c{index}", data_kind=kind))

    note = f"{note} {_SAMPLED if timeline.sampled else _EXACT}"
    note += " No KV moved in this time." * (not by_kind["kv-in"])
    chart = tag("div", svg("Timeline", _WIDTH, floor + _BOTTOM, parts, cls="wide"), cls="scrolls")
    return section("Timeline", basis, note, legend(_KINDS[kind][0] for kind in kinds), chart)


def _bar(span: Span, x: float, y: float, width: float, height: float) -> Element:
    tip = tag("title", f"{span.worker}: {span.note}, in {1000 * (span.end_s - span.start_s):.1f} ms")
    return tag("rect", tip, x=x, y=y, width=width, height=height)
