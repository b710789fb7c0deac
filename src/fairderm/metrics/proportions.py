"""Proportions with exact intervals that allow for correlation within clusters."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

SIGNIFICANCE_LEVEL = 0.05
"""The significance level of every verdict."""
# The weight, in clusters, of the prior that the rows of a cluster are perfectly correlated.
PRIOR_CLUSTER_COUNT = 0.5


@dataclass(frozen=True)
class Proportion:
    """Estimates from 0 to 1, as arrays of one shape.

    Attributes:
        value: The estimates. NaN where there is no data.
        effective_size: The number of independent trials that would give the same variance.
    """

    value: np.ndarray
    effective_size: np.ndarray

    def compute_interval(
        self, tail: float = SIGNIFICANCE_LEVEL / 2
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the Clopper-Pearson bounds at `effective_size`, with `tail` beyond each bound."""
        successes = self.value * self.effective_size
        failures = self.effective_size - successes
        return (
            np.where(self.value == 0, 0.0, betaincinv(successes, failures + 1, tail)),
            np.where(self.value == 1, 1.0, betaincinv(successes + 1, failures, 1 - tail)),
        )

    def to_dict(self) -> dict[str, float]:
        """Return the `value` of a single estimate, and its 95% interval as `low` and `high`."""
        low, high = self.compute_interval()
        return {"value": self.value.item(), "low": low.item(), "high": high.item()}


def estimate_rates(
    is_success: np.ndarray, clusters: np.ndarray, keys: np.ndarray, key_count: int
) -> Proportion:
    """Estimate the success rate of each key.

    The effective size is the row count over the design effect. The correlation within clusters is
    shrunk towards 1, because a rate near 0 or 1 has too few events to estimate it.

    Args:
        is_success: N booleans.
        clusters: N non-negative cluster indices.
        keys: N integers below `key_count`, such as group indices.
        key_count: The length of the result's arrays.
    """
    unit_ids, units = np.unique(clusters.astype(np.int64) * key_count + keys, return_inverse=True)
    sizes, successes = np.bincount(units), np.bincount(units, is_success)

    def sum_by_key(unit_values: np.ndarray) -> np.ndarray:
        return np.bincount(unit_ids % key_count, unit_values, key_count)

    row_counts, pair_counts = sum_by_key(sizes), sum_by_key(sizes * (sizes - 1))
    with np.errstate(invalid="ignore"):
        rates = sum_by_key(successes) / row_counts
        # The sum of the products of residuals, over the ordered pairs of rows in one cluster.
        covariances = (
            sum_by_key(successes * (successes - 1))
            - 2 * rates * sum_by_key(successes * (sizes - 1))
            + rates**2 * pair_counts
        )
        prior = PRIOR_CLUSTER_COUNT * pair_counts / sum_by_key(sizes > 0)
        correlations = (covariances + prior) / (pair_counts * rates * (1 - rates) + prior)
        design_effects = 1 + np.nan_to_num(correlations).clip(0, 1) * pair_counts / row_counts
    return Proportion(rates, np.nan_to_num(row_counts / design_effects))


def summarize_rate(is_success: ArrayLike, clusters: ArrayLike) -> dict[str, float]:
    """Return `value`, `low`, `high`, `count` and `total` for N booleans and N cluster indices."""
    is_success, clusters = np.asarray(is_success, dtype=bool), np.asarray(clusters, dtype=np.int64)
    rate = estimate_rates(is_success, clusters, np.zeros_like(clusters), 1)
    return rate.to_dict() | {"count": int(is_success.sum()), "total": len(is_success)}


def compute_difference_bound(
    first: Proportion, second: Proportion, tail: float, correlation: float = 0.0
) -> np.ndarray:
    """Return the lower confidence bound of `first` minus `second`, by Newcombe's square-and-add.

    Args:
        first: Estimates of any shape.
        second: Estimates that broadcast against `first`.
        tail: The probability that the true difference is below the bound.
        correlation: The correlation of the two estimates.
    """
    first_error = first.value - first.compute_interval(tail)[0]
    second_error = second.compute_interval(tail)[1] - second.value
    variance = first_error**2 + second_error**2 - 2 * correlation * first_error * second_error
    return first.value - second.value - np.sqrt(np.maximum(variance, 0))
