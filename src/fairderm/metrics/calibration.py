"""Calibration error and curve, sensitivity and specificity."""

import numpy as np
from numpy.typing import ArrayLike

from fairderm.metrics.proportions import summarize_rate

BIN_COUNT = 15


def compute_calibration_error(labels: ArrayLike, probabilities: ArrayLike) -> float:
    """Compute the top-class expected calibration error in equal-width bins (Guo et al. 2017).

    Args:
        labels: N class indices.
        probabilities: N x C class probabilities.

    Returns:
        The error, or NaN if N is 0 or a probability is NaN.
    """
    probabilities = np.asarray(probabilities, dtype=float)
    if not len(probabilities) or np.isnan(probabilities).any():
        return np.nan
    confidence = probabilities.max(axis=1)
    is_correct = probabilities.argmax(axis=1) == np.asarray(labels)
    bin_indices = np.ceil(confidence * BIN_COUNT).clip(1, BIN_COUNT).astype(int)
    bin_errors = np.bincount(bin_indices, weights=is_correct - confidence)
    return float(np.abs(bin_errors).sum() / len(is_correct))


def compute_calibration_curve(
    is_positive: np.ndarray, probabilities: np.ndarray, clusters: np.ndarray, bin_count: int
) -> list[dict[str, float]]:
    """Compare probabilities with outcomes, in the bins of scikit-learn's `calibration_curve`.

    Args:
        is_positive: N booleans.
        probabilities: N probabilities of the positive class.
        clusters: N cluster indices.
        bin_count: The number of equal-width bins.

    Returns:
        For each non-empty bin: the mean `probability`, and `summarize_rate` of the positives.
    """
    bins = np.linspace(0, 1, bin_count + 1)[1:-1].searchsorted(probabilities)
    return [
        {"probability": float(probabilities[rows].mean())}
        | summarize_rate(is_positive[rows], clusters[rows])
        for rows in (bins == index for index in np.unique(bins))
    ]


def compute_sensitivity_specificity(
    labels: ArrayLike, predictions: ArrayLike
) -> tuple[float, float]:
    """Compute the true positive rate and the true negative rate.

    Args:
        labels: N labels, 0 or 1.
        predictions: N predicted labels, 0 or 1.

    Returns:
        Sensitivity, NaN without positive labels, and specificity, NaN without negative labels.
    """
    is_positive, is_predicted_positive = np.asarray(labels) == 1, np.asarray(predictions) == 1
    with np.errstate(invalid="ignore"):
        return (
            float((is_positive & is_predicted_positive).sum() / is_positive.sum()),
            float((~is_positive & ~is_predicted_positive).sum() / (~is_positive).sum()),
        )
