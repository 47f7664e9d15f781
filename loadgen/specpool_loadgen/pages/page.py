"""A page, and the plain parts of one."""

from collections.abc import Iterable, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

Node = Element | str | None

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def tag(name: str, /, *children: Node, **attributes: object) -> Element:
    """Underscores in an attribute's name become hyphens, and `cls` is the class."""
    names = {key: "class" if key == "cls" else key.replace("_", "-") for key in attributes}
    element = Element(
        name, {names[key]: f"{v:.6g}" if isinstance(v, float) else str(v) for key, v in attributes.items()}
    )
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def mark(basis: str) -> Element:
    return tag("span", basis, cls=f"mark {basis}")


def section(title: str, basis: str, note: str, *content: Node) -> Element:
    return tag("section", tag("h2", title, " ", mark(basis)), tag("p", note, cls="note") if note else None, *content)


def table(rows: Sequence[Sequence[str]]) -> Element:
    head = tag("thead", tag("tr", *(tag("th", text, scope="col") for text in rows[0])))
    body = tag("tbody", *(tag("tr", *(tag("td", text) for text in row)) for row in rows[1:]))
    return tag("div", tag("table", head, body), cls="scrolls")


def tiles(figures: Iterable[tuple[str, str]]) -> Element:
    return tag("dl", *(tag("div", tag("dt", name), tag("dd", value)) for name, value in figures), cls="tiles")


def page(command: str, title: str, basis: str, lead: str, *content: Node) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", f"specpool {command}: {title}"),
        tag("style", files("specpool_loadgen.pages").joinpath("style.css").read_text()),
    )
    header = tag(
        "header", tag("p", f"specpool {command}", cls="command"), tag("h1", title, " ", mark(basis)), tag("p", lead)
    )
    document = tag("html", head, tag("body", tag("main", header, *content)), lang="en")
    return "<!DOCTYPE html>\n" + tostring(document, encoding="unicode", method="html") + "\n"
