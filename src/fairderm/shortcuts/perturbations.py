"""Moderate changes of image quality, such as lie between two cameras."""

from collections.abc import Callable

import cv2
import numpy as np


def _apply_blur(image: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), 0.005 * min(image.shape[:2]))


def _apply_underexposure(image: np.ndarray) -> np.ndarray:
    return cv2.convertScaleAbs(image, alpha=0.7)


def _apply_warm_cast(image: np.ndarray) -> np.ndarray:
    return cv2.transform(image, np.diag([1.04, 1, 0.86]))


def _apply_jpeg_compression(image: np.ndarray) -> np.ndarray:
    _, encoded = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 30])
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))


PERTURBATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "blur": _apply_blur,
    "exposure": _apply_underexposure,
    "colour_cast": _apply_warm_cast,
    "jpeg_quality": _apply_jpeg_compression,
}
