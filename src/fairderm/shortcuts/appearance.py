"""A fixed embedding of an image's colours and texture, which needs no network."""

from collections.abc import Iterable

import cv2
import numpy as np

WORKING_SIZE = 96
COLOUR_LEVELS = 6
GRID_SIZE = 6
FRAME_CELLS = np.pad(np.zeros((GRID_SIZE - 2,) * 2, bool), 1, constant_values=True)
"""The outer cells of the grid."""


def embed_appearance(images: Iterable[np.ndarray], *, frame_only: bool = False) -> np.ndarray:
    """Return N x D features of N uint8 RGB images: a colour histogram, and a coarse grid.

    The histogram is logarithmic, so that a small mark of a rare colour stands out anywhere.

    Args:
        images: N images of any size.
        frame_only: Describe only the outer sixth on each side, which rarely shows the lesion.
    """
    cells = FRAME_CELLS if frame_only else np.ones_like(FRAME_CELLS)
    pixels = np.kron(cells, np.ones((WORKING_SIZE // GRID_SIZE,) * 2, np.uint8))
    return np.array([_embed_image(np.asarray(image), cells, pixels) for image in images])


def _embed_image(image: np.ndarray, cells: np.ndarray, pixel_mask: np.ndarray) -> np.ndarray:
    small = cv2.resize(image, (WORKING_SIZE,) * 2, interpolation=cv2.INTER_AREA)
    histogram = cv2.calcHist([small], [0, 1, 2], pixel_mask, [COLOUR_LEVELS] * 3, [0, 256] * 3)
    lab = cv2.cvtColor(small, cv2.COLOR_RGB2LAB).astype(np.float32)
    edges = np.abs(cv2.Laplacian(lab[..., 0], cv2.CV_32F))
    grid = cv2.resize(np.dstack([lab, edges]), (GRID_SIZE,) * 2, interpolation=cv2.INTER_AREA)
    grid[..., 3] = np.log1p(grid[..., 3])
    inside = pixel_mask > 0
    extremes = np.log1p(np.percentile(edges[inside], [50, 90, 99, 99.8]))
    return np.concatenate([np.log1p(histogram.ravel()), grid[cells].ravel(), extremes], dtype="f4")
