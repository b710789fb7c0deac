"""Image quality measures, and the limits below which a model abstains."""

import cv2
import numpy as np

REFERENCE_SIZE = 224
OVEREXPOSED_LEVEL = 245
SAMPLE_SIZE = 1000
TRAINING_QUANTILE = 0.02
"""No limit rejects more than this fraction of a model's training images."""


def get_default_limits(size: int) -> dict[str, float]:
    """Return the minimum of each measure, for skin images that were decoded to `size` pixels."""
    return {
        # Downscaling sharpens an image, so the limit rises as `size` falls.
        "sharpness": float(np.clip(2.5 * (REFERENCE_SIZE / size) ** 0.6, 2.5, 5)),
        "contrast_to_noise": 0.45,
        "brightness": 95.0,
        "unclipped_fraction": 0.7,
        "unclipped_channel_fraction": 0.3,
        "saturation": 3.0,
        "red_over_blue": -0.02,
        "red_over_green": -0.1,
    }


def measure_quality(image: np.ndarray) -> dict[str, float]:
    """Measure a square uint8 RGB image. Higher is better for every measure."""
    if len(image) > REFERENCE_SIZE:
        image = cv2.resize(image, (REFERENCE_SIZE,) * 2, interpolation=cv2.INTER_AREA)
    grey = cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2GRAY)
    channels = image[::2, ::2].transpose(2, 0, 1)
    brightest, darkest = np.maximum.reduce(list(channels)), np.minimum.reduce(list(channels))
    # Haemoglobin and melanin both absorb blue and green more than red, on every skin tone.
    margin = len(image) // 4
    red, green, blue = np.log1p(image[margin:-margin, margin:-margin].mean((0, 1)))
    sharpness = float(cv2.Laplacian(grey, cv2.CV_32F).std())
    return {
        "sharpness": sharpness,
        "contrast_to_noise": float(grey.std()) / max(sharpness, 1),
        "brightness": float(np.percentile(brightest, 95)),
        "unclipped_fraction": float((grey < OVEREXPOSED_LEVEL).mean()),
        "unclipped_channel_fraction": float((brightest < 250).mean()),
        "saturation": float((brightest - darkest).mean()),
        "red_over_blue": float(red - blue),
        "red_over_green": float(red - green),
    }


def fit_limits(images: np.ndarray, rows: np.ndarray) -> dict[str, float]:
    """Lower the default limits where the training images, `images[rows]`, fall below them."""
    measures = [measure_quality(images[row]) for row in rows[:: 1 + len(rows) // SAMPLE_SIZE]]
    return {
        name: min(limit, float(np.quantile([row[name] for row in measures], TRAINING_QUANTILE)))
        for name, limit in get_default_limits(images.shape[1]).items()
    }


def find_low_quality(images: np.ndarray, limits: dict[str, float]) -> np.ndarray:
    """Return whether each of the N x S x S x 3 `images` falls below any of `limits`."""
    if not limits:
        return np.zeros(len(images), bool)
    return np.array(
        [
            any(measures[name] < limit for name, limit in limits.items())
            for measures in map(measure_quality, images)
        ],
        dtype=bool,
    )
