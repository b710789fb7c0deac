"""Cluster-disjoint, unstratified folds for the artifact model and the segmenter."""

import numpy as np
import pandas as pd

from fairderm.splits.disjoint import assign_folds

MIN_CLUSTER_COUNT = 10
SINGLE_FOLD_PARTITION_COUNT = 5


def build_holdout_folds(
    table: pd.DataFrame, fold_count: int, max_images: int | None, seed: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Partition a table's clusters into cross-validation folds.

    Args:
        table: The labelled images, with the column `cluster`, indexed by store row.
        fold_count: The number of folds. 1 holds out a fifth of the clusters.
        max_images: The size of a random subsample of `table` to use. None uses all rows.
        seed: Seeds the subsample and the partition.

    Returns:
        The training rows and held-out rows of each fold. Empty if there are too few clusters.
    """
    if max_images and len(table) > max_images:
        table = table.sample(max_images, random_state=seed).sort_index()
    if table["cluster"].nunique() < max(MIN_CLUSTER_COUNT, fold_count):
        return []
    partition_count = fold_count if fold_count > 1 else SINGLE_FOLD_PARTITION_COUNT
    fold_indices = assign_folds(table["cluster"].to_numpy(), partition_count, seed)
    rows = table.index.to_numpy()
    return [(rows[fold_indices != fold], rows[fold_indices == fold]) for fold in range(fold_count)]
