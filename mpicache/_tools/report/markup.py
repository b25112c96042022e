"""HTML and SVG elements. All text enters the page through `tag`, which escapes it."""

import html

from ..._diagnostics.wording import printable


class Markup(str):
    """HTML that needs no escaping. Any other string is text."""


def tag(name: str, *children: str, **attributes: object) -> Markup:
    """An element. An attribute that is a Python keyword takes a trailing underscore."""
    pairs = "".join(f' {key.rstrip("_")}="{html.escape(printable(str(value)))}"' for key, value in attributes.items())
    inner = "".join(child if isinstance(child, Markup) else html.escape(printable(child)) for child in children)
    return Markup(f"<{name}{pairs}>{inner}</{name}>")
