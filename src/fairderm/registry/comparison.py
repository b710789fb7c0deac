"""The paired difference between two models' AUCs on the same images."""

from typing import NamedTuple

import numpy as np

from fairderm.metrics.auc import compute_weighted_aucs
from fairderm.metrics.intervals import compute_batch_sizes, compute_percentile_interval

RESAMPLE_COUNT = 2000


class AucComparison(NamedTuple):
    """Two AUCs, and the 95% interval of `proposed` - `current`."""

    proposed: float
    current: float
    low: float
    high: float


def compare_aucs(
    labels: np.ndarray, proposed: np.ndarray, current: np.ndarray, clusters: np.ndarray
) -> AucComparison:
    """Compare two models with a bootstrap that resamples the same clusters for both.

    With over two classes, the AUC is the mean one-vs-rest AUC of the classes in `labels`.

    Args:
        labels: N class indices, of at least two classes.
        proposed: N x classes probabilities of one model.
        current: The same for the other model.
        clusters: N cluster ids.
    """
    classes = [1] if proposed.shape[1] == 2 else np.unique(labels)

    def compute_mean_aucs(probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
        aucs = [compute_weighted_aucs(labels == c, probabilities[:, c], weights) for c in classes]
        return np.ma.masked_invalid(aucs).mean(axis=0).filled(np.nan)

    cluster_ids, cluster_indices = np.unique(clusters, return_inverse=True)
    cluster_count, rng = len(cluster_ids), np.random.default_rng(0)
    differences = []
    for batch_size in compute_batch_sizes(RESAMPLE_COUNT, len(labels)):
        counts = rng.multinomial(
            cluster_count, np.full(cluster_count, 1 / cluster_count), batch_size
        )
        weights = counts[:, cluster_indices].astype(float)
        differences.append(
            compute_mean_aucs(proposed, weights) - compute_mean_aucs(current, weights)
        )
    unit_weights = np.ones((1, len(labels)))
    return AucComparison(
        float(compute_mean_aucs(proposed, unit_weights)[0]),
        float(compute_mean_aucs(current, unit_weights)[0]),
        *compute_percentile_interval(np.concatenate(differences)),
    )
