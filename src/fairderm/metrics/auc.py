"""The area under the ROC curve, and its cluster bootstrap interval."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import rankdata
from sklearn.metrics import roc_auc_score

from fairderm.metrics.intervals import compute_batch_sizes, compute_percentile_interval


def compute_auc(labels: ArrayLike, scores: ArrayLike, weights: ArrayLike | None = None) -> float:
    """Compute the ROC AUC.

    Args:
        labels: N labels, 0 or 1.
        scores: N scores, higher for class 1. They may be infinite.
        weights: N sample weights. By default all are 1.

    Returns:
        The AUC, or NaN if a score is NaN or only one class has a nonzero weight.
    """
    is_positive, scores = np.asarray(labels) == 1, np.asarray(scores, dtype=float)
    weighted_labels = is_positive if weights is None else is_positive[np.asarray(weights) != 0]
    if len(np.unique(weighted_labels)) < 2 or np.isnan(scores).any():
        return np.nan
    # Ranks have the same AUC as the scores, and scikit-learn rejects infinite log-odds.
    return float(roc_auc_score(is_positive, rankdata(scores), sample_weight=weights))


def compute_auc_interval(
    labels: ArrayLike, scores: ArrayLike, clusters: ArrayLike, draws: int = 200, seed: int = 0
) -> tuple[float, float]:
    """Compute the 95% bootstrap interval of the ROC AUC, resampling whole clusters.

    Args:
        labels: N labels, 0 or 1.
        scores: N scores, higher for class 1.
        clusters: N cluster ids.
        draws: The number of resamples.
        seed: The seed of the resampling.

    Returns:
        The lower and upper bound. Both are NaN if the AUC is undefined in every resample.
    """
    is_positive, scores = np.asarray(labels) == 1, np.asarray(scores, dtype=float)
    cluster_ids, cluster_indices = np.unique(np.asarray(clusters), return_inverse=True)
    cluster_count, rng = len(cluster_ids), np.random.default_rng(seed)
    aucs = []
    for batch_size in compute_batch_sizes(draws, len(scores)):
        resamples = rng.integers(cluster_count, size=(batch_size, cluster_count), dtype=np.int32)
        cluster_weights = np.array(
            [np.bincount(resample, minlength=cluster_count) for resample in resamples], np.float32
        )
        row_weights = cluster_weights.take(cluster_indices, axis=1)
        aucs.append(compute_weighted_aucs(is_positive, scores, row_weights))
    return compute_percentile_interval(np.concatenate(aucs))


def compute_weighted_aucs(
    is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return one AUC per row of the resamples x N `weights`, sorting `scores` only once."""
    if np.isnan(scores).any():
        return np.full(len(weights), np.nan)
    order = scores.argsort()
    negative_rows, positive_rows = order[~is_positive[order]], order[is_positive[order]]
    negative_scores, positive_scores = scores[negative_rows], scores[positive_rows]
    negative_cumsum = np.zeros((len(weights), len(negative_rows) + 1), weights.dtype)
    weights.take(negative_rows, axis=1).cumsum(axis=1, out=negative_cumsum[:, 1:])
    # A tie counts half: add the negative weight strictly below a score to that at or below it.
    weight_below = negative_cumsum.take(negative_scores.searchsorted(positive_scores), axis=1)
    weight_below += negative_cumsum.take(
        negative_scores.searchsorted(positive_scores, "right"), axis=1
    )
    positive_weights = weights.take(positive_rows, axis=1).astype(float)
    pair_weights = positive_weights.sum(axis=1) * negative_cumsum[:, -1]
    with np.errstate(invalid="ignore"):
        return (positive_weights * weight_below).sum(axis=1) / (2 * pair_weights)
