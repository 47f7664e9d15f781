"""Draws speed against load from the lines that `floors` and `emulated-floors` print."""

import argparse
import json
from pathlib import Path
from typing import Any

import vl_convert

COLORS = {"plain": "#555555", "k = 1": "#56b4e9", "k = 4": "#0072b2", "auto": "#d55e00"}
TITLES = {
    "cpu": "Two CPU cores (measured)",
    "rtx4090-qwen3": "RTX 4090, 16 ms draft (emulated)",
    "rtx4090-qwen3-assumed-3ms-draft": "RTX 4090, 3 ms draft (emulated)",
}

Row = dict[str, Any]


def points(row: Row) -> list[Row]:
    fixed = {f"k = {k}": ratio for k, ratio in row["fixed_over_plain"].items()}
    ratios = {"plain": 1.0, "auto": row["auto_over_plain"][0], **fixed}
    return [
        {"line": line, "clients": row["clients"], "ratio": ratio, "speed": ratio * row["plain"]}
        for line, ratio in ratios.items()
        if line in COLORS
    ]


def column(device: str, rows: list[Row]) -> Row:
    """One device's speeds, and below them their ratios to plain decoding."""
    scale, ticks = {"type": "log", "nice": False, "padding": 12}, sorted({row["clients"] for row in rows})
    x = {"field": "clients", "type": "quantitative", "scale": scale, "axis": {"values": ticks}}
    colors = {"domain": list(COLORS), "range": list(COLORS.values())}
    color = {"field": "line", "scale": colors, "legend": {"orient": "bottom", "title": None}}
    speed = {"field": "speed", "type": "quantitative", "title": "tokens a second", "scale": scale}
    ratio = {"field": "ratio", "type": "quantitative", "title": "over plain"}
    lines = {"mark": {"type": "line", "point": True}, "width": 280, "height": 200}
    return {
        "title": {"text": TITLES.get(device, device), "anchor": "middle"},
        "data": {"values": [point for row in rows for point in points(row)]},
        "vconcat": [lines | {"encoding": {"x": x, "y": y, "color": color}} for y in (speed, ratio)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--output", type=Path, required=True, help="a PNG file")
    args = parser.parse_args()
    by_device: dict[str, list[Row]] = {}
    for row in (json.loads(line) for path in args.results for line in path.read_text().splitlines()):
        if row["draft"] == "good":
            by_device.setdefault(row["device"], []).append(row)
    args.output.write_bytes(vl_convert.vegalite_to_png({"hconcat": [column(*each) for each in by_device.items()]}))
