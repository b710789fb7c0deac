"""SIFT keypoints of contrast-normalized images, and of their mirror images."""

from dataclasses import dataclass

import cv2
import numpy as np

MAX_SIDE = 224
MAX_KEYPOINTS = 300
DESCRIPTOR_LENGTH = 128
# Mirroring reverses the rows of SIFT's 4 x 4 grid and negates its 8 orientation bins.
MIRROR_PERMUTATION = np.arange(DESCRIPTOR_LENGTH).reshape(4, 4, 8)[::-1, :, -np.arange(8)].ravel()
# RootSIFT descriptors have unit length, and no component exceeds 0.5 in practice.
DESCRIPTOR_SCALE = 510


@dataclass(frozen=True)
class Keypoints:
    """The K keypoints of one image. Geometry is complex: x + iy, in pixels.

    Attributes:
        positions: complex64 of shape (K,).
        frames: complex64 of shape (K,). The modulus is the size, and the argument the orientation.
        descriptors: uint8 of shape (K, 128): RootSIFT, multiplied by `DESCRIPTOR_SCALE`.
    """

    positions: np.ndarray
    frames: np.ndarray
    descriptors: np.ndarray


def restore_grayscale(square: np.ndarray, aspect: float) -> np.ndarray:
    """Convert the uint8 RGB `square` to grayscale with the width / height ratio `aspect`.

    The result has the area of `square`, up to `MAX_SIDE` squared.
    """
    grayscale = cv2.cvtColor(np.ascontiguousarray(square), cv2.COLOR_RGB2GRAY)
    side = min(len(square), MAX_SIDE)
    if len(square) > side:
        grayscale = cv2.resize(grayscale, (side, side), interpolation=cv2.INTER_AREA)
    width, height = (max(round(side * aspect**power), 8) for power in (0.5, -0.5))
    return cv2.resize(grayscale, (width, height), interpolation=cv2.INTER_CUBIC)


def extract_keypoints(grayscale: np.ndarray) -> Keypoints:
    """Return the strongest keypoints of the uint8 H x W image `grayscale`.

    Local contrast is equalized first. Otherwise hair, rulers and text take most keypoints.
    """
    pixels = grayscale.astype(np.float32)
    detail = pixels - cv2.stackBlur(pixels, (41, 41))
    detail /= np.sqrt(np.abs(cv2.stackBlur(detail * detail, (41, 41))) + 4)
    normalized = (128 + 40 * detail).clip(0, 255).astype(np.uint8)
    sift = cv2.SIFT.create(MAX_KEYPOINTS, contrastThreshold=0.02, enable_precise_upscale=True)
    keypoints, descriptors = sift.detectAndCompute(normalized, None)
    if not keypoints:
        descriptors = np.zeros((0, DESCRIPTOR_LENGTH), np.float32)
    rows = np.array([(*point.pt, point.size, point.angle, point.response) for point in keypoints])
    x, y, sizes, angles, responses = rows.reshape(-1, 5).T
    # OpenCV's order depends on its thread count.
    order = np.lexsort((angles, x, y, -responses))[:MAX_KEYPOINTS]
    descriptors = np.sqrt(descriptors / descriptors.sum(axis=1, keepdims=True).clip(1))
    return Keypoints(
        (x + 1j * y)[order].astype(np.complex64),
        (sizes * np.exp(1j * np.radians(angles)))[order].astype(np.complex64),
        (descriptors[order] * DESCRIPTOR_SCALE).round().clip(0, 255).astype(np.uint8),
    )
