"""Stratified splits that keep each cluster, a lesion or a patient, in one part."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fairderm.errors import InputError

PARTS = ("train", "val", "test")


@dataclass(frozen=True)
class ClusterIndex:
    """K clusters of N rows, sorted by id so that a split does not depend on the row order."""

    row_clusters: np.ndarray
    """N cluster indices."""
    sizes: np.ndarray
    """K row counts."""
    strata: np.ndarray
    """K ranks of the rarest class in the cluster. The rarest class of all has rank 0."""


def build_cluster_index(labels: ArrayLike, clusters: ArrayLike) -> ClusterIndex:
    """Group N rows by their id in `clusters`, and stratify the clusters by `labels`."""
    _, row_clusters, sizes = np.unique(
        np.asarray(clusters), return_inverse=True, return_counts=True
    )
    classes = pd.factorize(np.asarray(labels), use_na_sentinel=False)[0]
    # Equally frequent classes are ordered by a hash of their clusters, never by name.
    tie_breakers = np.bincount(classes, weights=pd.util.hash_array(row_clusters) >> np.uint64(32))
    frequency_ranks = np.lexsort((tie_breakers, np.bincount(classes))).argsort()
    strata = np.full(len(sizes), len(frequency_ranks))
    np.minimum.at(strata, row_clusters, frequency_ranks[classes])
    return ClusterIndex(row_clusters, sizes, strata)


def select_first_clusters(
    fraction: float, *, order: np.ndarray, sizes: np.ndarray, strata: np.ndarray
) -> np.ndarray:
    """Select clusters in `order` until they contain `fraction` of each stratum's rows.

    Args:
        fraction: The target fraction, from 0 to 1.
        order: A permutation of the K cluster indices.
        sizes: K row counts.
        strata: K stratum ids.

    Returns:
        A boolean mask over the K clusters.
    """
    stratum_sizes = pd.Series(sizes[order]).groupby(strata[order])
    midpoints = stratum_sizes.cumsum().to_numpy() - sizes[order] / 2
    is_selected = np.empty(len(sizes), dtype=bool)
    is_selected[order] = midpoints < fraction * stratum_sizes.transform("sum").to_numpy()
    return is_selected


def validate_shares(shares: Sequence[float]) -> None:
    """Raise `InputError` unless `shares` are training, validation and test fractions."""
    if len(shares) != len(PARTS) or min(shares) < 0 or not shares[0] or abs(sum(shares) - 1) > 1e-6:
        raise InputError(
            f"shares is {list(shares)}; expected training, validation and test fractions that "
            "add up to 1, the first above 0, such as [0.6, 0.1, 0.3]."
        )


def assign_parts(
    index: ClusterIndex, is_test: np.ndarray, shares: Sequence[float], rng: np.random.Generator
) -> np.ndarray:
    """Complete a split by sampling the validation clusters from those that are not in test.

    Args:
        index: K clusters of N rows.
        is_test: A boolean mask over the K clusters.
        shares: The training, validation and test fractions.
        rng: The source of randomness.

    Returns:
        "train", "val" or "test" for each of the N rows.

    Raises:
        InputError: A part with a nonzero fraction would be empty.
    """
    is_validation = select_first_clusters(
        shares[1] / (shares[0] + shares[1]),
        order=rng.permutation(len(is_test)),
        sizes=index.sizes,
        strata=np.where(is_test, -1, index.strata),
    )
    part_indices = np.where(is_test, PARTS.index("test"), is_validation)
    for part_index, fraction in enumerate(shares):
        if fraction and part_index not in part_indices:
            raise InputError(
                f"{len(index.row_clusters)} images in {len(is_test)} clusters (lesions or "
                f"patients) are too few to split: the {PARTS[part_index]} set would be empty. "
                "Add images, or group them into smaller clusters."
            )
    return np.array(PARTS)[part_indices[index.row_clusters]]


def split_by_cluster(
    *, labels: ArrayLike, clusters: ArrayLike, shares: Sequence[float], seed: int
) -> np.ndarray:
    """Split rows at random, stratified by class, keeping each cluster in one part.

    Args:
        labels: N classes.
        clusters: N cluster ids.
        shares: The training, validation and test fractions.
        seed: The seed of the split.

    Returns:
        "train", "val" or "test" for each of the N rows.

    Raises:
        InputError: `shares` is invalid, or a part would be empty.
    """
    validate_shares(shares)
    index = build_cluster_index(labels, clusters)
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(index.sizes))
    is_test = select_first_clusters(shares[2], order=order, sizes=index.sizes, strata=index.strata)
    return assign_parts(index, is_test, shares, rng)


def assign_folds(clusters: ArrayLike, fold_count: int, seed: int) -> np.ndarray:
    """Assign clusters to folds at random, with equally many clusters in each fold.

    Args:
        clusters: N cluster ids.
        fold_count: The number of folds.
        seed: The seed of the assignment.

    Returns:
        N fold indices, from 0 to `fold_count` - 1.

    Raises:
        InputError: `fold_count` is under 1 or exceeds the number of clusters.
    """
    ids, row_clusters = np.unique(np.asarray(clusters), return_inverse=True)
    if not 1 <= fold_count <= len(ids):
        raise InputError(
            f"Cannot divide {len(ids)} clusters (lesions or patients) into {fold_count} folds. "
            f"Use 1 to {len(ids)} folds, or add images."
        )
    return np.random.default_rng(seed).permutation(len(ids))[row_clusters] % fold_count
