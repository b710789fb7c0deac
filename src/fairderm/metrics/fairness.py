"""Fairness scores (Wu et al. 2022), for any number of classes and groups.

Every score is a function of `counts`, an array of shape (..., groups, 3, classes). Its three
count types are the labels, the predictions and the true positives of each class. Leading axes
index resamples, so one formula serves the point estimate, the bootstrap and the permutation test.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from fairderm.errors import InputError

GAPS = ("eopp0", "eopp1", "eodd")
COUNT_TYPES = 3


@dataclass(frozen=True)
class EncodedOutcomes:
    """The rows that have a group, as indices into `class_names` and `group_names`."""

    labels: np.ndarray
    predictions: np.ndarray
    groups: np.ndarray
    class_names: list[str]
    group_names: list[str]
    has_group: np.ndarray
    """A boolean mask over the input rows, true for those that are encoded here."""

    @property
    def counts_shape(self) -> tuple[int, int, int]:
        return len(self.group_names), COUNT_TYPES, len(self.class_names)

    def count_by_key(self, keys: np.ndarray, key_count: int) -> sparse.csr_array:
        """Return `key_count` x (3 * classes) counts, given each row's integer key in `keys`."""
        class_count, is_correct = len(self.class_names), self.labels == self.predictions
        columns = np.r_[
            self.labels, class_count + self.predictions, 2 * class_count + self.labels[is_correct]
        ]
        rows = np.r_[keys, keys, keys[is_correct]]
        return sparse.csr_array(
            (np.ones(len(rows), np.float32), (rows, columns)),
            shape=(key_count, COUNT_TYPES * class_count),
        )

    def count_by_group(self) -> np.ndarray:
        """Return the groups x 3 x classes counts."""
        counts = self.count_by_key(self.groups, len(self.group_names))
        return counts.toarray().reshape(self.counts_shape)


def encode_outcomes(
    labels: ArrayLike, predictions: ArrayLike, groups: ArrayLike
) -> EncodedOutcomes:
    """Encode classes and groups as indices, dropping rows whose group is missing or blank.

    Args:
        labels: N true classes.
        predictions: N predicted classes.
        groups: N values of the sensitive attribute.

    Raises:
        InputError: The lengths differ, or a label or a prediction is missing.
    """
    y_true, y_pred, group_values = pd.Series(labels), pd.Series(predictions), pd.Series(groups)
    if not len(y_true) == len(y_pred) == len(group_values):
        raise InputError(
            f"Got {len(y_true)} labels, {len(y_pred)} predictions and {len(group_values)} groups; "
            "expected equal lengths. Pass one of each per image."
        )
    if y_true.isna().any() or y_pred.isna().any():
        raise InputError(
            f"{y_true.isna().sum()} labels and {y_pred.isna().sum()} predictions are missing. "
            "Fill or remove those rows."
        )
    has_group = (group_values.notna() & ~group_values.isin([""])).to_numpy(dtype=bool)
    class_values = np.concatenate([y_true.to_numpy()[has_group], y_pred.to_numpy()[has_group]])
    class_indices, class_names = pd.factorize(class_values, sort=True)
    group_indices, group_names = pd.factorize(group_values[has_group], sort=True)
    return EncodedOutcomes(
        labels=class_indices[: len(group_indices)],
        predictions=class_indices[len(group_indices) :],
        groups=group_indices,
        class_names=[str(name) for name in class_names],
        group_names=[str(name) for name in group_names],
        has_group=has_group,
    )


def compute_fairness_scores(
    *, labels: ArrayLike, predictions: ArrayLike, groups: ArrayLike
) -> dict[str, float]:
    """Return `compute_point_estimates` for the arguments of `encode_outcomes`."""
    return compute_point_estimates(encode_outcomes(labels, predictions, groups))


def compute_group_scores(
    *, labels: ArrayLike, predictions: ArrayLike, groups: ArrayLike
) -> dict[str, dict[str, float]]:
    """Return `summarize_groups` for the arguments of `encode_outcomes`."""
    return summarize_groups(encode_outcomes(labels, predictions, groups))


def compute_point_estimates(outcomes: EncodedOutcomes) -> dict[str, float]:
    """Compute every score of `outcomes`.

    Returns:
        The scores of `compute_count_scores`, and `undefined_classes` (classes that fewer than two
        groups have), `without_group` (rows dropped) and `one_class` (1 if only one class is
        predicted).
    """
    counts = outcomes.count_by_group()
    return {name: float(value) for name, value in compute_count_scores(counts).items()} | {
        "undefined_classes": float(((counts[:, 0] > 0).sum(axis=0) < 2).sum()),
        "without_group": float((~outcomes.has_group).sum()),
        "one_class": float(len(np.unique(outcomes.predictions)) == 1),
    }


def summarize_groups(outcomes: EncodedOutcomes) -> dict[str, dict[str, float]]:
    """Return `images` and macro `precision`, `recall` and `f1` for each group of `outcomes`."""
    macro_scores = _compute_macro_scores(outcomes.count_by_group())
    return {
        group: {"images": int((outcomes.groups == index).sum())}
        | {name: float(values[index]) for name, values in macro_scores.items()}
        for index, group in enumerate(outcomes.group_names)
    }


def compute_recall_by_class(outcomes: EncodedOutcomes) -> dict[str, dict[str, float]]:
    """Return the true positive rates of `outcomes`, by class name and then by group name."""
    tpr, _ = _compute_rates(outcomes.count_by_group())
    return {
        name: dict(zip(outcomes.group_names, tpr[:, index].tolist(), strict=True))
        for index, name in enumerate(outcomes.class_names)
    }


def compute_count_scores(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Compute the scores of `counts`, of shape (..., groups, 3, classes).

    Returns:
        Arrays of shape (...), NaN where undefined: the `GAPS`, `tpr_gap`, `fpr_gap`, and the mean
        (`NAME`) and range (`NAME_diff`) over groups of macro `precision`, `recall` and `f1`.
    """
    tpr, fpr = _compute_rates(counts)
    tpr_gaps, fpr_gaps = _compute_range(tpr, axis=-2), _compute_range(fpr, axis=-2)
    scores = {
        "eopp0": _compute_mean(fpr_gaps),
        "eopp1": _compute_mean(tpr_gaps),
        "eodd": _compute_mean(_compute_range(tpr + fpr, axis=-2)),
        "tpr_gap": _compute_mean(tpr_gaps),
        "fpr_gap": _compute_mean(np.where(np.isnan(tpr_gaps), np.nan, fpr_gaps)),
    }
    for name, values in _compute_macro_scores(counts).items():
        scores |= {name: _compute_mean(values), f"{name}_diff": _compute_range(values, axis=-1)}
    return scores


def _unpack_counts(counts: np.ndarray) -> np.ndarray:
    return np.moveaxis(counts.astype(float), -2, 0)


def _compute_rates(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the one-vs-rest true and false positive rates, NaN where the denominator is 0."""
    positives, predicted_positives, true_positives = _unpack_counts(counts)
    negatives = positives.sum(axis=-1, keepdims=True) - positives
    false_positives = predicted_positives - true_positives
    # A class that is absent from a resample must not count as a gap of zero.
    is_present = (positives + predicted_positives).any(axis=-2, keepdims=True)
    with np.errstate(invalid="ignore"):
        return true_positives / positives, np.where(is_present, false_positives / negatives, np.nan)


def _compute_macro_scores(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Average over the classes in a group's labels or predictions. 0/0 is 0, as in scikit-learn."""
    positives, predicted_positives, true_positives = _unpack_counts(counts)
    class_counts = (positives + predicted_positives > 0).sum(axis=-1)
    denominators = {
        "precision": predicted_positives,
        "recall": positives,
        "f1": (positives + predicted_positives) / 2,
    }
    with np.errstate(invalid="ignore"):
        return {
            name: (true_positives / np.maximum(denominator, 1)).sum(axis=-1) / class_counts
            for name, denominator in denominators.items()
        }


def _compute_range(values: np.ndarray, axis: int) -> np.ndarray:
    """Return maximum minus minimum along `axis`, ignoring NaN. NaN with fewer than two values."""
    maximum = np.fmax.reduce(values, axis=axis, initial=-np.inf)
    minimum = np.fmin.reduce(values, axis=axis, initial=np.inf)
    return np.where((~np.isnan(values)).sum(axis=axis) > 1, maximum - minimum, np.nan)


def _compute_mean(values: np.ndarray) -> np.ndarray:
    """Return `np.nanmean` along the last axis, without its warning for an all-NaN slice."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=-1) / (~np.isnan(values)).sum(axis=-1)
