"""Diagnostic accuracy of a two-class model, with counts and cluster-aware 95% intervals.

A *prediction table* has one row per image, and these columns:

- `label`: the true class, or missing for a diagnosis that the task excludes.
- `prediction`: the predicted class, or `ABSTAIN`.
- `cluster`: a non-negative cluster index.
- `score` (optional): higher for the positive class.
- `diagnosis` (optional): a finer label.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from fairderm.metrics.calibration import compute_calibration_error
from fairderm.metrics.delong import estimate_auc
from fairderm.metrics.proportions import SIGNIFICANCE_LEVEL, summarize_rate

ABSTAIN = "abstain"


def has_probabilities(table: pd.DataFrame) -> bool:
    """Return whether the prediction table `table` has scores, and all are from 0 to 1."""
    return "score" in table and bool(table["score"].between(0, 1).all())


def build_rate_masks(
    table: pd.DataFrame, positive: str
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return, for each rate, boolean masks of its successes and of the rows that it is over.

    Args:
        table: A prediction table in which every row has a label.
        positive: The positive class.
    """
    is_positive = table["label"].eq(positive).to_numpy()
    is_answered = table["prediction"].ne(ABSTAIN).to_numpy()
    is_predicted_positive = table["prediction"].eq(positive).to_numpy()
    is_correct = is_positive == is_predicted_positive
    return {
        "sensitivity": (is_correct, is_answered & is_positive),
        "specificity": (is_correct, is_answered & ~is_positive),
        "ppv": (is_correct, is_predicted_positive),
        "npv": (is_correct, is_answered & ~is_predicted_positive),
        "abstention_rate": (~is_answered, np.ones(len(table), bool)),
    }


def count_outcomes(table: pd.DataFrame, positive: str) -> dict[str, int]:
    """Return the confusion matrix of `table`, with its totals, for the class `positive`."""
    is_positive, is_abstained = table["label"].eq(positive), table["prediction"].eq(ABSTAIN)
    is_predicted_positive = table["prediction"].eq(positive)
    is_predicted_negative = ~is_predicted_positive & ~is_abstained
    masks = {
        "positives": is_positive,
        "negatives": ~is_positive,
        "abstained": is_abstained,
        "true_positives": is_positive & is_predicted_positive,
        "false_negatives": is_positive & is_predicted_negative,
        "abstained_positives": is_positive & is_abstained,
        "false_positives": ~is_positive & is_predicted_positive,
        "true_negatives": ~is_positive & is_predicted_negative,
        "abstained_negatives": ~is_positive & is_abstained,
    }
    return {"images": len(table)} | {name: int(mask.sum()) for name, mask in masks.items()}


def estimate_performance(
    table: pd.DataFrame, positive: str, *, with_calibration: bool = False
) -> dict[str, dict[str, float]]:
    """Estimate each measure of accuracy.

    Args:
        table: A prediction table in which every row has a label.
        positive: The positive class.
        with_calibration: Whether the scores are probabilities.

    Returns:
        `value`, `low` and `high` for the rates of `build_rate_masks`, which also have `count` and
        `total`. Scores add `auc`. Probabilities add `brier_score`, and `calibration_bias`: the mean
        probability minus the prevalence. Those three include the rows with an abstention.
    """
    clusters = table["cluster"].to_numpy()
    estimates = {
        name: summarize_rate(is_success[rows], clusters[rows])
        for name, (is_success, rows) in build_rate_masks(table, positive).items()
    }
    if "score" in table:
        is_positive, scores = table["label"].eq(positive).to_numpy(), table["score"].to_numpy()
        estimates["auc"] = estimate_auc(is_positive, scores, clusters)[0].to_dict()
        if with_calibration:
            residuals = scores - is_positive
            estimates["brier_score"] = _estimate_mean(residuals**2, clusters, minimum=0)
            estimates["calibration_bias"] = _estimate_mean(residuals, clusters, minimum=-1)
    return estimates


def summarize_performance(
    table: pd.DataFrame, positive: str, *, with_calibration: bool = False
) -> dict[str, float]:
    """Return `count_outcomes` and `estimate_performance` as `NAME`, `NAME_low` and `NAME_high`."""
    summary: dict[str, float] = dict(count_outcomes(table, positive))
    estimates = estimate_performance(table, positive, with_calibration=with_calibration)
    for name, estimate in estimates.items():
        summary |= flatten_estimate(name, estimate)
    if with_calibration:
        probabilities = np.c_[1 - table["score"], table["score"]]
        is_positive = table["label"].eq(positive)
        summary["calibration_error"] = compute_calibration_error(is_positive, probabilities)
    return summary


def flatten_estimate(name: str, estimate: dict[str, float]) -> dict[str, float]:
    """Return the value and the bounds of `estimate` as `name`, `name_low` and `name_high`."""
    return {name: estimate["value"]} | {f"{name}_{key}": estimate[key] for key in ("low", "high")}


def summarize_predictions(table: pd.DataFrame, positive: str) -> dict[str, Any]:
    """Return `images`, and the fractions of all rows of `table` that have each prediction."""
    is_positive, is_abstained = table["prediction"].eq(positive), table["prediction"].eq(ABSTAIN)
    masks = {
        "predicted_positive": is_positive,
        "predicted_negative": ~is_positive & ~is_abstained,
        "abstained": is_abstained,
    }
    return {"images": len(table)} | {
        name: summarize_rate(mask, table["cluster"]) for name, mask in masks.items()
    }


def summarize_diagnoses(table: pd.DataFrame, positive: str) -> dict[str, dict[str, Any]]:
    """Return `summarize_predictions` for each diagnosis in `table`, with its rows' `classes`."""
    return {
        str(diagnosis): {"classes": sorted(rows["label"].dropna().unique())}
        | summarize_predictions(rows, positive)
        for diagnosis, rows in table.groupby("diagnosis")
    }


def _estimate_mean(values: np.ndarray, clusters: np.ndarray, minimum: float) -> dict[str, float]:
    """Return the mean of `values` with a cluster-robust t interval, within `minimum` and 1."""
    mean, cluster_count = float(values.mean()), len(np.unique(clusters))
    if cluster_count < 2:
        return {"value": mean, "low": np.nan, "high": np.nan}
    cluster_errors = np.bincount(clusters, values - mean) / len(values)
    variance = (cluster_errors**2).sum() * cluster_count / (cluster_count - 1)
    radius = float(stdtrit(cluster_count - 1, 1 - SIGNIFICANCE_LEVEL / 2) * np.sqrt(variance))
    return {"value": mean, "low": max(mean - radius, minimum), "high": min(mean + radius, 1.0)}
