"""A rough lesion mask for any image, without a segmenter."""

import cv2
import numpy as np

WORKING_SIZE = 64
CENTRE_RADIUS = 0.15
"""The mask always covers this radius around the centre, as a fraction of the side."""


def estimate_lesion_mask(image: np.ndarray) -> np.ndarray:
    """Return an H x W boolean mask of the lesion in an H x W x 3 uint8 RGB `image`.

    It is the convex hull of the central region that differs in colour from the skin around it. It
    errs on the large side, which suits both hiding a lesion and staying clear of one.
    """
    size = WORKING_SIZE
    small = cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA)
    lab = cv2.GaussianBlur(cv2.cvtColor(small, cv2.COLOR_RGB2LAB), (0, 0), 1).astype(np.float32)
    radius = np.hypot(*(np.indices((size, size)) + 0.5 - size / 2)) / size
    skin = np.median(lab[(radius > 0.4) & (radius < 0.5)], axis=0)
    contrast = np.linalg.norm(lab - skin, axis=2).clip(0, 255).astype(np.uint8)
    inside = radius < 0.48
    threshold, _ = cv2.threshold(contrast[inside], 0, 1, cv2.THRESH_OTSU)
    is_lesion = (contrast > 0.8 * threshold) & inside | (radius < CENTRE_RADIUS)
    _, components = cv2.connectedComponents(is_lesion.astype(np.uint8))
    points = cv2.findNonZero((components == components[size // 2, size // 2]).astype(np.uint8))
    hull = cv2.fillConvexPoly(np.zeros((size, size), np.uint8), cv2.convexHull(points), 255)
    hull = cv2.dilate(hull, np.ones((3, 3), np.uint8))
    return cv2.resize(hull, image.shape[1::-1]) > 127


def hide_lesion(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Cover the bounding box of `mask` with the median skin colour, which hides its shape too.

    The box is at least half of each side, so that it says little about the lesion's size.
    """
    height, width = mask.shape
    box = np.zeros_like(mask)
    box[height // 4 : height - height // 4, width // 4 : width - width // 4] = True
    left, top, box_width, box_height = cv2.boundingRect((mask | box).astype(np.uint8))
    skin = image[::4, ::4][~mask[::4, ::4]] if not mask[::4, ::4].all() else image[0]
    hidden = image.copy()
    hidden[top : top + box_height, left : left + box_width] = np.median(skin, axis=0)
    return hidden
