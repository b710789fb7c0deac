"""Pixel verification: whether two aligned images have the same texture over most of their area.

Keypoints also match on a watermark, a ruler, a rim or lens dust. Those leave the skin between them
uncorrelated, so every decision requires a large fraction of tiles to correlate.
"""

import enum

import numpy as np

from fairderm.duplicates.overlap import Overlap, compute_scale

MAX_SCALE = 5.0
MIN_OVERLAP_FRACTION = 0.4
MIN_OVERLAP_SIDE = 24
MIN_TOTAL_WEIGHT = 5.0
# A copy agrees pixel by pixel, even where compression has erased its fine texture.
COPY_BRIGHTNESS_CORRELATION = 0.99
COPY_EDGE_CORRELATION = 0.93
COPY_CORRELATION = 0.45
SMALL_COPY_CORRELATION = 0.87
# Thresholds for tiles, as multiples of their chance correlation, which is about 0.22 on skin and
# higher in a blurred image.
STRONG_RATIO = 2.2
WEAK_RATIO = 1.65
MIN_CHANCE_CORRELATION = 0.22
SHADING_CORRELATION = 0.2
# Overlays are parallel to the frame, so such a transform needs more evidence.
WEAK_AXIS_ALIGNED_CORRELATION = 0.65
AXIS_ALIGNED_SHADING_CORRELATION = 0.45
AXIS_TOLERANCE_DEGREES = 0.75
TRANSLATION_TOLERANCE = 0.015
# In a small overlap, the outlines of any two round lesions correlate. As the overlap's side falls
# through this range of pixels, the thresholds rise until only a copy passes.
SMALL_OVERLAP_SIDES = (64, 104)


class Evidence(enum.IntEnum):
    """How much of two images correlates. The values are stored in the cache."""

    NONE = 0
    WEAK = 1
    """Half of the smaller image, as after a change of viewpoint."""
    STRONG = 2
    """Three quarters of the overlap, or every pixel."""


def verify_alignment(source: np.ndarray, target: np.ndarray, matrix: np.ndarray) -> Evidence:
    """Return the evidence that two images show the same surface.

    Args:
        source: A uint8 grayscale image.
        target: Another, of any shape.
        matrix: The 2 x 3 affine transform from `source` pixels to `target` pixels.
    """
    if not 1 / MAX_SCALE < compute_scale(matrix) < MAX_SCALE:
        return Evidence.NONE
    overlap = Overlap(source, target, matrix)
    side = overlap.area**0.5
    if overlap.fraction < MIN_OVERLAP_FRACTION or side < MIN_OVERLAP_SIDE:
        return Evidence.NONE
    pixels_agree = (
        overlap.correlate_brightness() >= COPY_BRIGHTNESS_CORRELATION
        and overlap.correlate_edges() >= COPY_EDGE_CORRELATION
    )
    is_axis_aligned = _is_axis_aligned(matrix)
    min_shading = AXIS_ALIGNED_SHADING_CORRELATION if is_axis_aligned else SHADING_CORRELATION
    if not pixels_agree and (
        side <= SMALL_OVERLAP_SIDES[0] or overlap.correlate_shading() < min_shading
    ):
        return Evidence.NONE
    correlations, chance_correlations, weights = overlap.correlate_tiles()
    if weights.sum() < MIN_TOTAL_WEIGHT:
        return Evidence.NONE

    def measure_fraction_above(threshold: float, small_threshold: float = 1.0) -> float:
        threshold = float(np.interp(side, SMALL_OVERLAP_SIDES, (small_threshold, threshold)))
        return np.average(correlations >= threshold, weights=weights)

    if pixels_agree and measure_fraction_above(COPY_CORRELATION, SMALL_COPY_CORRELATION) >= 0.5:
        return Evidence.STRONG
    chance = max(float(np.median(chance_correlations)), MIN_CHANCE_CORRELATION)
    # A sensor's fixed noise pattern also correlates everywhere, under a pure translation.
    if measure_fraction_above(STRONG_RATIO * chance) >= 0.75:
        return Evidence.WEAK if _is_translation(matrix) else Evidence.STRONG
    threshold = max(WEAK_RATIO * chance, WEAK_AXIS_ALIGNED_CORRELATION * is_axis_aligned)
    is_weak = measure_fraction_above(threshold) * overlap.fraction >= 0.5
    return Evidence.WEAK if is_weak else Evidence.NONE


def _is_translation(matrix: np.ndarray) -> bool:
    return np.allclose(matrix[:, :2], np.eye(2), atol=TRANSLATION_TOLERANCE)


def _is_axis_aligned(matrix: np.ndarray) -> bool:
    angle = np.degrees(np.arctan2(matrix[1, 0], matrix[0, 0]))
    return abs((angle + 45) % 90 - 45) < AXIS_TOLERANCE_DEGREES
