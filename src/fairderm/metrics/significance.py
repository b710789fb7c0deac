"""Bootstrap intervals and permutation tests of the fairness scores of Wu et al. (2022)."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fairderm.errors import InputError
from fairderm.metrics.fairness import (
    GAPS,
    EncodedOutcomes,
    compute_count_scores,
    compute_point_estimates,
    encode_outcomes,
)
from fairderm.metrics.intervals import compute_percentile_interval
from fairderm.metrics.resampling import iterate_bootstrap_counts, iterate_permutation_counts

RESAMPLED_SCORES = (*GAPS, "f1")
# Equal gaps that were summed in a different order must still compare as equal.
TIE_TOLERANCE = 1e-12

ScoreTable = dict[str, dict[str, float]]


def estimate_fairness_scores(
    outcomes: EncodedOutcomes, clusters: ArrayLike | None, draws: int, seed: int
) -> tuple[ScoreTable, float]:
    """Estimate the `RESAMPLED_SCORES`, and test the `GAPS` by permutation.

    Args:
        outcomes: The encoding of N rows.
        clusters: N cluster ids. A row without one is its own cluster.
        draws: The number of bootstrap resamples, and of permutations.
        seed: The seed of both.

    Returns:
        Each score's `value`, `low` and `high`, with `null_mean`, `null_high` and `p_value` for a
        gap; and the p-value of the joint test of the gaps.

    Raises:
        InputError: `draws` is under 1.
    """
    cluster_indices = _encode_clusters(clusters, outcomes)
    scores = compute_point_estimates(outcomes)
    rng = np.random.default_rng(seed)
    (resampled,) = _compute_bootstrap_scores([outcomes], cluster_indices, draws, rng)
    estimates = {name: _build_estimate(scores[name], resampled[name]) for name in RESAMPLED_SCORES}

    permutation_counts: Iterable[np.ndarray] = []
    if len(outcomes.group_names) > 1:
        permutation_counts = iterate_permutation_counts(outcomes, cluster_indices, draws, rng)
    null_scores = _concatenate_scores(map(compute_count_scores, permutation_counts))
    p_values = []
    for name in GAPS:
        null_values = null_scores[name][~np.isnan(null_scores[name])]
        is_testable = len(null_values) > 0 and not np.isnan(scores[name])
        if is_testable:
            p_values.append(_compute_p_values(np.r_[scores[name], null_scores[name]]))
        estimates[name] |= {
            "null_mean": float(null_values.mean()) if is_testable else np.nan,
            "null_high": float(np.quantile(null_values, 0.95)) if is_testable else np.nan,
            "p_value": float(p_values[-1][0]) if is_testable else np.nan,
        }
    # Westfall and Young's min-p test: the statistic is the smallest p-value over the gaps.
    p_overall = np.nan
    if not np.isnan(estimates["eopp1"]["p_value"]):
        p_overall = float(_compute_p_values(-np.min(p_values, axis=0))[0])
    return estimates, p_overall


def paired_difference(
    *,
    labels: ArrayLike,
    first: ArrayLike,
    second: ArrayLike,
    groups: ArrayLike,
    clusters: ArrayLike | None = None,
    draws: int = 1000,
    seed: int = 0,
) -> ScoreTable:
    """Compare two models on the same images, by a paired bootstrap.

    Args:
        labels: N true classes.
        first: One model's N predicted classes.
        second: The other model's N predicted classes.
        groups: N values of the sensitive attribute. Rows with a missing or blank one are excluded.
        clusters: N lesion or patient ids. A row without one is its own cluster, as by default.
        draws: The number of bootstrap resamples.
        seed: The seed of the resampling.

    Returns:
        For each gap and `f1`: the `value`, `low` and `high` of `first` minus `second`.

    Raises:
        InputError: The lengths differ, a label or a prediction is missing, or `draws` is under 1.
    """
    outcomes = [encode_outcomes(labels, predictions, groups) for predictions in (first, second)]
    first_scores, second_scores = map(compute_point_estimates, outcomes)
    first_resampled, second_resampled = _compute_bootstrap_scores(
        outcomes, _encode_clusters(clusters, outcomes[0]), draws, np.random.default_rng(seed)
    )
    return {
        name: _build_estimate(
            first_scores[name] - second_scores[name], first_resampled[name] - second_resampled[name]
        )
        for name in RESAMPLED_SCORES
    }


def _encode_clusters(clusters: ArrayLike | None, outcomes: EncodedOutcomes) -> np.ndarray:
    """Return a cluster index, consecutive from 0, for each row of `outcomes`."""
    if clusters is None:
        return np.arange(len(outcomes.labels))
    ids = pd.Series(clusters)
    if len(ids) != len(outcomes.has_group):
        raise InputError(
            f"clusters has length {len(ids)}; expected {len(outcomes.has_group)}, the length of "
            "labels. Pass one cluster id per image."
        )
    indices, unique_ids = pd.factorize(ids[outcomes.has_group].mask(ids.isin([""])))
    # Each row without an id is its own cluster.
    return np.where(indices < 0, len(unique_ids) - 1 + np.cumsum(indices < 0), indices)


def _compute_bootstrap_scores(
    model_outcomes: list[EncodedOutcomes],
    clusters: np.ndarray,
    draws: int,
    rng: np.random.Generator,
) -> list[dict[str, np.ndarray]]:
    """Return, for each model, each score's value in `draws` resamples."""
    if draws < 1:
        raise InputError(f"draws is {draws}; expected at least 1.")
    batches = (
        iterate_bootstrap_counts(model_outcomes, clusters, draws, rng) if len(clusters) else []
    )
    batch_scores = [[compute_count_scores(counts) for counts in batch] for batch in batches]
    return [
        _concatenate_scores(batch[index] for batch in batch_scores)
        for index in range(len(model_outcomes))
    ]


def _concatenate_scores(batches: Iterable[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    batches = list(batches)
    return {
        name: np.concatenate([[], *(batch[name] for batch in batches)]) for name in RESAMPLED_SCORES
    }


def _build_estimate(value: float, resampled_values: np.ndarray) -> dict[str, float]:
    low, high = compute_percentile_interval(resampled_values)
    # Resampling biases an absolute gap upward, so the interval is extended to contain `value`.
    return {
        "value": value,
        "low": float(np.minimum(low, value)),
        "high": float(np.maximum(high, value)),
    }


def _compute_p_values(values: np.ndarray) -> np.ndarray:
    """Return, for each value, the fraction of `values` that are at least as large or NaN."""
    return (len(values) - np.sort(values).searchsorted(values - TIE_TOLERANCE)) / len(values)
