"""The association between each confounder and a model's scores, within a class."""

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from fairderm.metrics.confounding import PRESENCE_THRESHOLD
from fairderm.metrics.proportions import SIGNIFICANCE_LEVEL


def estimate_influence(
    scores: np.ndarray, labels: np.ndarray, attributes: pd.DataFrame, clusters: np.ndarray
) -> dict[str, dict[str, float]]:
    """Regress the standardized scores on the attributes, controlling for the class.

    The slopes measure association, not causation: an artifact that co-occurs with a lesion type
    also receives the effect of that lesion type.

    Args:
        scores: N model scores, such as log-odds.
        labels: N class indices.
        attributes: N rows of columns from 0 to 1, as `encode_attributes` returns.
        clusters: N cluster ids.

    Returns:
        For each non-constant column: `value`, the change in the score in standard deviations as
        the column goes from 0 to 1; its 95% interval as `low` and `high`, with a Bonferroni
        correction for the number of columns; and `images`, the number of rows with the attribute
        or without it, whichever is smaller. Empty if `scores` is constant.
    """
    predictors = attributes.loc[:, attributes.std() > 0]
    if predictors.empty or not scores.std():
        return {}
    # One-hot columns sum to 1, so without centering they would absorb part of the class means.
    design = np.column_stack([predictors - predictors.mean(), np.eye(labels.max() + 1)[labels]])
    targets, inverse = scores / scores.std(), np.linalg.pinv(design, rcond=1e-10)
    slopes = inverse @ targets
    residuals = targets - design @ slopes
    residual_variance = residuals @ residuals / max(len(targets) - design.shape[1], 1)
    cluster_indices = pd.factorize(clusters)[0]

    estimates = {}
    for (name, values), slope, row_weights in zip(
        predictors.items(), slopes, inverse, strict=False
    ):
        is_present = values.to_numpy() > PRESENCE_THRESHOLD
        minority_rows = min(is_present, ~is_present, key=np.sum)
        # The cluster-robust variance is too small for a rare attribute, so the classical one is its
        # minimum, and the rarer side's clusters set the degrees of freedom.
        variance = max(
            (np.bincount(cluster_indices, row_weights * residuals) ** 2).sum(),
            residual_variance * (row_weights**2).sum(),
        )
        degrees_of_freedom = max(len(np.unique(cluster_indices[minority_rows])) - 1, 1)
        error = np.sqrt(variance) * stdtrit(
            degrees_of_freedom, 1 - SIGNIFICANCE_LEVEL / 2 / predictors.shape[1]
        )
        estimates[str(name)] = {
            "value": float(slope),
            "low": float(slope - error),
            "high": float(slope + error),
            "images": int(minority_rows.sum()),
        }
    return estimates
