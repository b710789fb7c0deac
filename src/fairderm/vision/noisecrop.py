"""NoiseCrop (Bissoto et al. 2022): crop to the lesion and replace the background with noise."""

import zlib

import cv2
import numpy as np

from fairderm.errors import InputError


def noisecrop(
    image: np.ndarray, mask: np.ndarray, size: int | None = None, aspect: float | None = None
) -> np.ndarray:
    """Scale the convex hull of `mask` to fill a square, and fill the rest with uniform noise.

    The noise is seeded by the lesion's pixels, so the result is deterministic.

    Args:
        image: H x W x 3 uint8 RGB.
        mask: H x W, non-zero on the lesion. If it is all zero, the whole image is resized.
        size: Side length of the result, in pixels. The default is the shorter side of `image`.
        aspect: Width / height of the original photograph, if `image` was resized from it.

    Returns:
        `size` x `size` x 3 uint8 RGB.

    Raises:
        InputError: `mask` does not have the height and width of `image`.
    """
    height, width = image.shape[:2]
    if mask.shape != (height, width):
        raise InputError(
            f"mask has shape {mask.shape}; expected {(height, width)}. Resize it to the image."
        )
    size = size or min(height, width)
    if not mask.any():
        return _resize_image(image, size, size)

    hull_points = cv2.convexHull(cv2.findNonZero((mask > 0).astype(np.uint8)))
    left, top, box_width, box_height = cv2.boundingRect(hull_points)
    hull_mask = np.zeros((box_height, box_width), np.uint8)
    cv2.fillConvexPoly(hull_mask, hull_points - (left, top), 1)
    # Zero the background first, or resampling would blend it into the lesion's border.
    lesion = image[top : top + box_height, left : left + box_width] * hull_mask[:, :, None]

    corrected_width = box_width * (aspect * height / width if aspect else 1)
    scale = size / max(corrected_width, box_height)
    crop_width = max(1, round(corrected_width * scale))
    crop_height = max(1, round(box_height * scale))
    coverage = _resize_image(hull_mask.astype(np.float32), crop_width, crop_height)
    pixels = _resize_image(lesion.astype(np.float32), crop_width, crop_height)
    pixels /= np.maximum(coverage, 0.5)[:, :, None]

    rng = np.random.default_rng(zlib.crc32(lesion.tobytes()))
    output = np.frombuffer(bytearray(rng.bytes(size * size * 3)), np.uint8).reshape(size, size, 3)
    top, left = (size - crop_height) // 2, (size - crop_width) // 2
    window = output[top : top + crop_height, left : left + crop_width]
    np.copyto(window, cv2.convertScaleAbs(pixels), where=coverage[:, :, None] >= 0.5)
    return output


def _resize_image(image: np.ndarray, width: int, height: int) -> np.ndarray:
    is_downscaling = width * height < image.shape[0] * image.shape[1]
    interpolation = cv2.INTER_AREA if is_downscaling else cv2.INTER_LINEAR
    return cv2.resize(image, (width, height), interpolation=interpolation)
