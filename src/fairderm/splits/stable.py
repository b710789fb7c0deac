"""Random splits that are stable as data is added: a cluster's part is a hash of its identity."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fairderm.splits.disjoint import PARTS, validate_shares
from fairderm.storage import HASH_LENGTH, compute_hash

TRAIN, VAL, TEST = range(len(PARTS))
# By part: the number of classes without which a split cannot be used.
MIN_CLASS_COUNTS = (2, 2, 1)


def hash_clusters(clusters: ArrayLike, origins: ArrayLike, salt: object) -> np.ndarray:
    """Map each cluster to a pseudo-random number that depends only on its identity and `salt`.

    Args:
        clusters: N cluster ids.
        origins: N names, each the identity of the cluster that the row was first in.
        salt: A JSON-like value, such as a seed.

    Returns:
        N numbers from 0 to 1, equal within a cluster. A cluster with several origins has their
        maximum, so it is below a threshold only if each cluster that was merged into it was.
    """
    codes, names = pd.factorize(np.asarray(origins))
    values = np.array([int(compute_hash(salt, name), 16) / 16**HASH_LENGTH for name in names])
    return pd.Series(values[codes]).groupby(np.asarray(clusters)).transform("max").to_numpy()


def split_by_hash(
    *,
    labels: ArrayLike,
    clusters: ArrayLike,
    test_hashes: np.ndarray,
    validation_hashes: np.ndarray,
    shares: Sequence[float],
    previous_parts: ArrayLike | None = None,
) -> np.ndarray:
    """Split rows by their cluster's hashes, keeping the parts of an earlier split.

    A cluster with rows from several earlier parts goes to the first of train, val and test that
    any was in. If a part lacks a class, it receives a new cluster of that class. A cluster that has
    an earlier part is moved only into a part with fewer than `MIN_CLASS_COUNTS` classes.

    Args:
        labels: N classes.
        clusters: N cluster ids.
        test_hashes: N results of `hash_clusters`. Those below `shares[2]` select the test set.
        validation_hashes: N results with another salt, which divide the other clusters.
        shares: The training, validation and test fractions, which hold in expectation.
        previous_parts: "train", "val" or "test" for each of the N rows, or null for a new row.

    Returns:
        "train", "val" or "test" for each of the N rows.

    Raises:
        InputError: `shares` is invalid.
    """
    validate_shares(shares)
    _, first_rows, row_clusters = np.unique(
        np.asarray(clusters), return_index=True, return_inverse=True
    )
    hashes = test_hashes[first_rows]
    is_validation = validation_hashes[first_rows] < shares[VAL] / (shares[TRAIN] + shares[VAL])
    parts = np.select([hashes < shares[TEST], is_validation], [TEST, VAL], TRAIN)

    known_parts = np.full(len(parts), len(PARTS))
    if previous_parts is not None:
        row_parts = pd.Index(PARTS).get_indexer(pd.Index(np.asarray(previous_parts, dtype=object)))
        np.minimum.at(known_parts, row_clusters[row_parts >= 0], row_parts[row_parts >= 0])
    is_known = known_parts < len(PARTS)
    parts[is_known] = known_parts[is_known]

    classes = pd.factorize(np.asarray(labels), sort=True)[0]
    has_class = np.zeros((len(parts), classes.max() + 1), bool)
    has_class[row_clusters, classes] = True
    # In order of priority: a class with two clusters is trained on and tested.
    target_parts = [part for part in (TRAIN, TEST, VAL) if shares[part]]
    for rank, part in enumerate(target_parts):
        for class_index in np.argsort(-has_class.sum(axis=0), kind="stable"):
            present_classes = has_class[parts == part].any(axis=0)
            if present_classes[class_index]:
                continue
            is_unusable = present_classes.sum() < MIN_CLASS_COUNTS[part]
            # These parts give up even their last cluster of a class.
            donor_parts = [*target_parts[rank + 1 :], *([TEST] if is_unusable else [])]
            is_spare = _find_spare_clusters(parts, has_class)
            is_candidate = has_class[:, class_index] & (~is_known | is_unusable)
            is_candidate &= is_spare | np.isin(parts, donor_parts)
            # The test set gives up its largest hashes, so that it retains a smaller test set.
            order = np.lexsort((np.abs(hashes - shares[TEST]), parts, is_known, ~is_spare))
            parts[order[is_candidate[order]][:1]] = part
    return np.array(PARTS)[parts[row_clusters]]


def _find_spare_clusters(parts: np.ndarray, has_class: np.ndarray) -> np.ndarray:
    """Return a mask of the K clusters without which their part would keep all its classes."""
    counts = np.stack([has_class[parts == part].sum(axis=0) for part in range(len(PARTS))])
    return ~(has_class & (counts == 1)[parts]).any(axis=1)
