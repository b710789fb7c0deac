"""The Matplotlib style and the deterministic SVG output that charts and galleries share."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from fairderm.report.blocks import PHANTOM_WARNING

# Okabe and Ito's palette, which stays distinct under each type of color blindness.
BLUE, VERMILION, GREEN, PURPLE = "#0072B2", "#D55E00", "#009E73", "#CC79A7"
ORANGE, SKY, BLACK, GRAY = "#E69F00", "#56B4E9", "#000000", "#767676"
PAGE_WIDTH_INCHES = 11.55
RC_PARAMS: dict[Any, Any] = {
    "svg.hashsalt": "fairderm",
    "svg.fonttype": "none",
    # Labels contain user-defined names, in which `$` is a literal character.
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial", "sans-serif"],
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a929b",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceef1",
    "legend.frameon": False,
    "lines.markersize": 5,
}


@contextmanager
def create_figure(height: float, width: float = PAGE_WIDTH_INCHES) -> Iterator[Figure]:
    """Yield a `width` x `height` inch figure. Call `render_svg` before the context exits."""
    # Start from Matplotlib's defaults, so that a user's matplotlibrc cannot change the report.
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    with matplotlib.rc_context(defaults | RC_PARAMS), warnings.catch_warnings():
        # The SVG stores text as text, so the viewer's fonts supply glyphs that Matplotlib's lack.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield Figure((width, height), layout="constrained")


def render_svg(figure: Figure, has_phantoms: bool) -> str:
    """Return `figure` as SVG without a timestamp. `has_phantoms` adds a warning above it."""
    if has_phantoms:
        figure.suptitle(
            PHANTOM_WARNING, x=0.995, ha="right", size=8, color="#8a5300", weight="bold"
        )
    buffer = io.StringIO()
    metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    figure.savefig(buffer, format="svg", metadata=metadata)
    return buffer.getvalue()
