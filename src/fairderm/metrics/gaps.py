"""Directed differences in rates between groups, and the three outcomes of an audit."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri

from fairderm.metrics.proportions import SIGNIFICANCE_LEVEL, Proportion, compute_difference_bound

GAP, NO_GAP, INCONCLUSIVE = "gap", "no_gap", "inconclusive"
DEFAULT_MARGIN = 0.1
# For planning, a rate without any image is treated as if it had this effective size.
MIN_EFFECTIVE_SIZE = 0.5


@dataclass(frozen=True)
class GroupComparison:
    """The result of `compare_groups`.

    Attributes:
        gaps: For each rate that two groups have: the `higher_group` and the `lower_group`, their
            `higher_rate` and `lower_rate`, the difference as `value`, its simultaneous interval as
            `low` and `high`, and `is_significant`. The pair is the one with the strongest
            significant evidence, or else the largest difference.
        is_within_margin: Whether every difference is shown to be smaller than the margin.
        size_factor: The multiple of the sample size at which one of the two tests would conclude.
    """

    gaps: dict[str, dict[str, Any]]
    is_within_margin: bool
    size_factor: float


def compare_groups(
    rates: dict[str, Proportion], group_names: list[str], margin: float, attribute_count: int = 1
) -> GroupComparison:
    """Test every pair of groups for a difference in each rate, and for equivalence.

    The difference tests have a Bonferroni correction for all pairs, rates and attributes.
    Equivalence must hold for every pair and rate at once, so it needs one only for attributes.

    Args:
        rates: For each rate's name, one estimate per group.
        group_names: The groups, in the order of the estimates.
        margin: The largest difference that counts as equivalent.
        attribute_count: The number of attributes that are audited together.
    """
    defined_counts = [int(np.isfinite(rate.value).sum()) for rate in rates.values()]
    pair_count = sum(math.comb(count, 2) for count in defined_counts)
    if not pair_count:
        return GroupComparison({}, is_within_margin=False, size_factor=np.nan)
    equivalence_tail = SIGNIFICANCE_LEVEL / attribute_count
    difference_tail = equivalence_tail / (2 * pair_count)
    is_pair = ~np.eye(len(group_names), dtype=bool)
    gaps, is_within_margin, variances = {}, True, []
    for (name, rate), defined_count in zip(rates.items(), defined_counts, strict=True):
        equivalence_bounds = _compute_pairwise_bounds(rate, equivalence_tail)[is_pair]
        is_within_margin &= bool((equivalence_bounds > -margin).all())
        variances.append(_compute_largest_variance(rate))
        if defined_count > 1:
            gaps[name] = _select_gap(rate, group_names, difference_tail)
    size_factor = compute_size_factor(max(variances), margin, difference_tail, equivalence_tail)
    return GroupComparison(gaps, is_within_margin, size_factor)


def compute_size_factor(
    variance: float, margin: float, difference_tail: float, equivalence_tail: float
) -> float:
    """Return the multiple of the sample size at which any estimate would be conclusive.

    An estimate is inconclusive only if its interval reaches both 0 and `margin`.

    Args:
        variance: The variance of the estimated difference at the present size.
        margin: The largest difference that counts as equivalent.
        difference_tail: The one-sided level of the test against 0.
        equivalence_tail: The one-sided level of the test against `margin`.
    """
    return float(variance * ((ndtri(difference_tail) + ndtri(equivalence_tail)) / margin) ** 2)


def compute_required_images(image_count: int, size_factor: float) -> int | None:
    """Scale `image_count` by `size_factor`, rounding up to two digits. None for a NaN factor."""
    if np.isnan(size_factor):
        return None
    # The factor is a normal approximation, and can be under 1 for an inconclusive exact test.
    required_count = image_count * max(size_factor, 1.25)
    step = 10 ** max(int(math.log10(required_count)) - 1, 0)
    return math.ceil(required_count / step) * step


def _compute_pairwise_bounds(rate: Proportion, tail: float) -> np.ndarray:
    """Return the groups x groups lower bounds of the row's rate minus the column's."""
    column = Proportion(rate.value[:, None], rate.effective_size[:, None])
    return compute_difference_bound(column, rate, tail)


def _select_gap(rate: Proportion, group_names: list[str], tail: float) -> dict[str, Any]:
    bounds = _compute_pairwise_bounds(rate, tail)
    differences = rate.value[:, None] - rate.value
    np.fill_diagonal(differences, np.nan)
    is_significant = bool((bounds > 0).any())
    higher, lower = np.unravel_index(
        np.nanargmax(bounds if is_significant else differences), bounds.shape
    )
    return {
        "value": float(differences[higher, lower]),
        "low": float(bounds[higher, lower]),
        "high": float(-bounds[lower, higher]),
        "higher_group": group_names[higher],
        "higher_rate": float(rate.value[higher]),
        "lower_group": group_names[lower],
        "lower_rate": float(rate.value[lower]),
        "is_significant": is_significant,
    }


def _compute_largest_variance(rate: Proportion) -> float:
    """Return the variance of the difference between the two smallest groups, at the pooled rate."""
    pooled_rate = (np.nansum(rate.value * rate.effective_size) + 1) / (
        rate.effective_size.sum() + 2
    )
    smallest_sizes = np.sort(rate.effective_size)[:2].clip(MIN_EFFECTIVE_SIZE)
    return float(pooled_rate * (1 - pooled_rate) * (1 / smallest_sizes).sum())
