"""The ROC AUC with an analytic variance. It avoids scikit-learn, whose import slows the audit."""

import numpy as np
import pandas as pd

from fairderm.metrics.proportions import PRIOR_CLUSTER_COUNT, Proportion


def estimate_auc(
    is_positive: np.ndarray, scores: np.ndarray, clusters: np.ndarray, cluster_count: int = 0
) -> tuple[Proportion, np.ndarray]:
    """Estimate the ROC AUC with DeLong's variance, summed by cluster (Obuchowski 1997).

    Unlike a bootstrap interval, the result's interval stays wide for a small, separable sample.

    Args:
        is_positive: N booleans.
        scores: N scores, higher for the positive class.
        clusters: N non-negative cluster indices.
        cluster_count: The minimum length of the returned array.

    Returns:
        The AUC, NaN without both classes; and each cluster's contribution to its sampling error.
    """
    positive_count, negative_count = is_positive.sum(), (~is_positive).sum()
    if not positive_count or not negative_count:
        return Proportion(np.array(np.nan), np.array(0.0)), np.zeros(cluster_count)
    # For each row, the number of rows of the other class with a lower score. A tie counts half.
    lower_counts = pd.Series(scores).rank().to_numpy(copy=True)
    for rows in (is_positive, ~is_positive):
        lower_counts[rows] -= pd.Series(scores[rows]).rank().to_numpy()
    auc = lower_counts[is_positive].sum() / (positive_count * negative_count)
    row_errors = np.where(
        is_positive,
        (lower_counts / negative_count - auc) / positive_count,
        (1 - lower_counts / positive_count - auc) / negative_count,
    )
    cluster_errors = np.bincount(clusters, row_errors, cluster_count)
    # The prior makes the effective size of a separable sample its rarer class's cluster count.
    minority_count = min(len(np.unique(clusters[rows])) for rows in (is_positive, ~is_positive))
    prior = PRIOR_CLUSTER_COUNT / minority_count
    size = (auc * (1 - auc) + prior) / ((cluster_errors**2).sum() + prior / minority_count)
    return Proportion(np.array(auc), np.array(size)), cluster_errors
