"""The page is built as a tree, never by joining strings, so a job's own text cannot become markup."""

from __future__ import annotations

from xml.etree.ElementTree import Element

from elastic_agent.cli.render.display import as_text


def tag(selector: str, /, *children: Element | str | None, **attributes: str) -> Element:
    """`selector` is a name and classes, such as `p.note`. Children that are None are left out."""
    name, *classes = selector.split(".")
    element = Element(name, {key.replace("_", "-"): as_text(value) for key, value in attributes.items()})
    if classes:
        element.set("class", " ".join(classes))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + as_text(child)
        elif child:
            element.text = (element.text or "") + as_text(child)
    return element
