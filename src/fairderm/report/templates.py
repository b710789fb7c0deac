"""Rendering the page's Jinja template, with autoescaping."""

import base64
from typing import Any

import jinja2

from fairderm.report.blocks import PHANTOM_WARNING


def _encode_svg_data_uri(svg: str) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("fairderm.report", "layout"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.filters["svg_data_uri"] = _encode_svg_data_uri


def render_template(name: str, **context: Any) -> str:
    """Render the template `layout/name` with the variables in `context`."""
    return _ENVIRONMENT.get_template(name).render(phantom_warning=PHANTOM_WARNING, **context)
