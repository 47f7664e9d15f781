"""Charts in SVG. Colours come from the style sheet, so that they follow the reader's light or dark mode."""

import math
from collections.abc import Iterable, Mapping, Sequence
from xml.etree.ElementTree import Element

from specpool_loadgen.pages.page import tag

COLOURS = 6
_LEFT, _RIGHT, _TOP, _BOTTOM = 68, 8, 10, 42
_MOST_LABELS = 9

Series = Mapping[str, Sequence[float | None]]  # by name, a value for each place on the x axis


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2g}"


def ticks(most: float, count: int = 4) -> list[float]:
    """Round numbers from 0, the last of which is at least `most`."""
    rough = (most or 1) / count
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 2.5, 5, 10) if unit * factor >= rough)
    return [step * index for index in range(math.ceil((most or 1) / step) + 1)]


def label(text: str, x: float, y: float, anchor: str = "middle", **attributes: object) -> Element:
    return tag("text", text, x=x, y=y, text_anchor=anchor, **attributes)


def upright(text: str, x: float, y: float) -> Element:
    return label(text, 0, 0, transform=f"translate({x:g} {y:g}) rotate(-90)")


def svg(name: str, width: float, height: float, parts: Iterable[Element], **attributes: object) -> Element:
    return tag("svg", *parts, viewBox=f"0 0 {width:g} {height:g}", role="img", aria_label=name, **attributes)


def legend(names: Iterable[str]) -> Element:
    entries = (tag("span", tag("i", cls=f"c{index % COLOURS}"), name) for index, name in enumerate(names))
    return tag("div", *entries, cls="legend")


def lines(title: str, x_name: str, y_name: str, places: Sequence[str], series: Series) -> Element:
    plot = _Plot(520, 280, x_name, y_name, places, series)
    for index, (name, values) in enumerate(series.items()):
        known = [(place, value) for place, value in enumerate(values) if value is not None]
        points = " ".join(f"{plot.x(place):.1f},{plot.y(value):.1f}" for place, value in known)
        dots = (
            tag("circle", plot.tip(name, place, value), cx=plot.x(place), cy=plot.y(value), r=4, cls="solid")
            for place, value in known
        )
        plot.parts.append(tag("g", tag("polyline", points=points, cls="line"), *dots, cls=f"c{index % COLOURS}"))
    return plot.figure(title)


def bars(title: str, x_name: str, y_name: str, places: Sequence[str], series: Series) -> Element:
    plot = _Plot(345, 250, x_name, y_name, places, series)
    width = min(0.8 * plot.band / len(series), 36)
    for index, (name, values) in enumerate(series.items()):
        for place, value in enumerate(values):
            if value is not None:
                x, y = plot.x(place) + (index - len(series) / 2) * width, plot.y(value)
                shape = {"x": x, "y": y, "width": 0.9 * width, "height": plot.y(0) - y}
                plot.parts.append(tag("rect", plot.tip(name, place, value), cls=f"solid c{index}", **shape))
    return plot.figure(title)


class _Plot:
    """Evenly spaced places along x, and y from 0."""

    def __init__(
        self, width: int, height: int, x_name: str, y_name: str, places: Sequence[str], series: Series
    ) -> None:
        self.band = (width - _LEFT - _RIGHT) / len(places)
        self._width, self._height, self._places, self._names = width, height, places, (x_name, y_name)
        self._ticks = ticks(max((value or 0 for values in series.values() for value in values), default=0))
        self.parts = [label(x_name, (width + _LEFT) / 2, height - 6), upright(y_name, 12, (height - _BOTTOM) / 2)]
        for tick in self._ticks:
            y = self.y(tick)
            self.parts.append(tag("line", x1=_LEFT, x2=width - _RIGHT, y1=y, y2=y, cls="rule"))
            self.parts.append(label(f"{tick:,.10g}", _LEFT - 6, y + 4, "end"))
        for index in range(0, len(places), math.ceil(len(places) / _MOST_LABELS)):
            self.parts.append(label(places[index], self.x(index), height - _BOTTOM + 17))

    def x(self, place: int) -> float:
        return _LEFT + (place + 0.5) * self.band

    def y(self, value: float) -> float:
        return _TOP + (1 - value / self._ticks[-1]) * (self._height - _TOP - _BOTTOM)

    def tip(self, name: str, place: int, value: float) -> Element:
        return tag("title", f"{name}, at {self._places[place]} {self._names[0]}: {number(value)} {self._names[1]}")

    def figure(self, title: str) -> Element:
        return tag("figure", tag("figcaption", title), svg(title, self._width, self._height, self.parts))
