"""Plotting a grid of captioned images."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from fairderm.report.plotting import BLUE, VERMILION, create_figure, render_svg

COLUMN_WIDTH_INCHES = 1.28
ROW_HEIGHT_INCHES = 1.48
ROW_LABEL_WIDTH_INCHES = 1.3
HEADER_HEIGHT_INCHES = 0.4
WARNING_HEIGHT_INCHES = 0.2
# The phantom warning must fit above a grid of one column.
MIN_WIDTH_INCHES = 3.0
CAPTION_COLOR = "#4d5765"


@dataclass(frozen=True)
class Tile:
    """One cell of a grid. Without `pixels`, it shows only its text."""

    pixels: np.ndarray | None = None
    """H x W x 3 uint8 RGB."""
    caption: str = ""
    mask: np.ndarray | None = None
    """An H x W boolean mask to outline."""
    is_correct: bool | None = None
    """True adds a solid blue border, and False a dashed orange one."""
    title: str = ""
    subtitle: str = ""
    """A line between `title` and the image."""


def plot_image_grid(
    rows: Sequence[Sequence[Tile]], has_phantoms: bool, row_labels: Sequence[str] = ()
) -> str:
    """Plot a grid of images, and return the SVG.

    Args:
        rows: The tiles of each row. Rows may differ in length.
        has_phantoms: Whether to add the phantom warning.
        row_labels: A label to the left of each row. By default there are none.
    """
    column_count = max(1, *map(len, rows))
    header_count = sum(any(tile.title for tile in row) for row in rows)
    width = COLUMN_WIDTH_INCHES * column_count + ROW_LABEL_WIDTH_INCHES * bool(row_labels)
    height = ROW_HEIGHT_INCHES * len(rows) + HEADER_HEIGHT_INCHES * header_count
    height += WARNING_HEIGHT_INCHES * has_phantoms
    with create_figure(height, max(width, MIN_WIDTH_INCHES)) as figure:
        grid = figure.subplots(len(rows), column_count, squeeze=False)
        for axes_row, tiles in zip(grid, rows, strict=True):
            for index, axes in enumerate(axes_row):
                _plot_tile(axes, tiles[index] if index < len(tiles) else Tile())
        for axes, label in zip(grid[:, 0], row_labels, strict=False):
            axes.set_ylabel(
                _wrap_label(label, 4), rotation=0, ha="right", va="center", weight="bold"
            )
        return render_svg(figure, has_phantoms)


def _plot_tile(axes: Axes, tile: Tile) -> None:
    axes.set(xticks=[], yticks=[], box_aspect=1)
    axes.spines[:].set_visible(False)
    if tile.title:
        axes.set_title(_wrap_label(tile.title, 2), loc="center", size=9, weight="bold", pad=16)
        subtitle = axes.text(0.5, 1.04, tile.subtitle, transform=axes.transAxes, ha="center")
        subtitle.set(color=CAPTION_COLOR, fontsize=8, in_layout=False)
    if tile.pixels is None:
        axes.text(0.5, 0.5, tile.caption, ha="center", va="center", color=CAPTION_COLOR)
        return
    axes.imshow(tile.pixels, interpolation="hanning")
    axes.set_xlabel(tile.caption, color=CAPTION_COLOR)
    if tile.mask is not None:
        axes.contour(tile.mask, levels=[0.5], colors="white", linewidths=0.6)
    if tile.is_correct is not None:
        color, linestyle = (BLUE, "-") if tile.is_correct else (VERMILION, "--")
        axes.spines[:].set(
            visible=True, color=color, linestyle=linestyle, linewidth=2.5, capstyle="butt"
        )


def _wrap_label(label: str, max_lines: int) -> str:
    return textwrap.fill(label, 15, max_lines=max_lines, placeholder="…")
