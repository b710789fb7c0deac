"""How much of the label a data set gives away outside the lesion, whatever the model."""

from collections.abc import Iterable

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fairderm.metrics.auc import compute_auc, compute_auc_interval
from fairderm.shortcuts.appearance import embed_appearance

FOLD_COUNT = 5
MIN_CLASS_CLUSTERS = 15


def probe_frame(
    images: Iterable[np.ndarray], labels: np.ndarray, clusters: np.ndarray
) -> dict[str, float] | None:
    """Cross-validate a linear probe on the outer frame of N `images`, by cluster.

    Returns:
        Its AUC as `value`, `low` and `high`. None if a class has too few clusters.
    """
    if min(len(set(clusters[labels == label])) for label in (0, 1)) < MIN_CLASS_CLUSTERS:
        return None
    # Balanced classes keep each fold's prior out of the pooled scores.
    probe = make_pipeline(StandardScaler(), LogisticRegression(alpha=100, class_weight="balanced"))
    scores = cross_val_predict(
        probe,
        embed_appearance(images, frame_only=True),
        labels,
        groups=clusters,
        cv=GroupKFold(FOLD_COUNT, shuffle=True, random_state=0),
        method="decision_function",
    )
    low, high = compute_auc_interval(labels, scores, clusters)
    return {"value": compute_auc(labels, scores), "low": low, "high": high}
