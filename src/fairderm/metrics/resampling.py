"""Bootstrap resamples and permutations of the fairness counts, at the cluster level.

Clusters and groups are ordered by a hash of their rows, so a seed gives the same resamples for
any row order, cluster ids and group names.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from fairderm.metrics.fairness import EncodedOutcomes
from fairderm.metrics.intervals import compute_batch_sizes

MAX_MATCHED_BLOCK_SIZE = 5


def iterate_bootstrap_counts(
    model_outcomes: Sequence[EncodedOutcomes],
    clusters: np.ndarray,
    resample_count: int,
    rng: np.random.Generator,
) -> Iterator[list[np.ndarray]]:
    """Resample clusters with replacement, using the same resamples for every model.

    Args:
        model_outcomes: Each model's outcomes on the same N rows.
        clusters: N cluster indices, consecutive from 0.
        resample_count: The total number of resamples.
        rng: The source of randomness.

    Yields:
        For each batch, one batch x groups x 3 x classes array of counts per model.
    """
    groups = model_outcomes[0].groups
    row_hashes = _hash_rows(
        *(column for model in model_outcomes for column in (model.labels, model.predictions))
    )
    group_hashes = _hash_groups(groups, clusters, row_hashes)
    cluster_hashes = _sum_hashes(_hash_rows(row_hashes, group_hashes[groups]), clusters)
    # Clusters with equal hashes are interchangeable, so only their multiplicity is sampled.
    _, distinct_clusters, multiplicities = np.unique(
        cluster_hashes, return_index=True, return_counts=True
    )
    cluster_count, group_count = len(cluster_hashes), len(model_outcomes[0].group_names)
    count_matrices = [
        model.count_by_key(clusters * group_count + groups, cluster_count * group_count)
        .reshape((cluster_count, -1))
        .tocsr()[distinct_clusters]
        .T
        for model in model_outcomes
    ]
    elements_per_resample = len(distinct_clusters) + count_matrices[0].shape[0]
    for batch_size in compute_batch_sizes(resample_count, elements_per_resample):
        weights = rng.multinomial(cluster_count, multiplicities / cluster_count, batch_size)
        weights = weights.T.astype(np.float32, order="C")
        yield [
            (matrix @ weights).T.reshape(batch_size, *model.counts_shape)
            for matrix, model in zip(count_matrices, model_outcomes, strict=True)
        ]


def iterate_permutation_counts(
    outcomes: EncodedOutcomes,
    clusters: np.ndarray,
    permutation_count: int,
    rng: np.random.Generator,
) -> Iterator[np.ndarray]:
    """Permute the groups among clusters that have the same number of labels of each class.

    Args:
        outcomes: A model's outcomes on N rows.
        clusters: N cluster indices, consecutive from 0.
        permutation_count: The total number of permutations.
        rng: The source of randomness.

    Yields:
        For each batch, a batch x groups x 3 x classes array of counts.
    """
    units = _assign_permutation_units(outcomes.groups, clusters)
    row_hashes = _hash_rows(outcomes.labels, outcomes.predictions)
    first_rows = np.unique(units, return_index=True)[1]
    group_count, _, class_count = outcomes.counts_shape
    group_ranks = _hash_groups(outcomes.groups, clusters, row_hashes).argsort().argsort()
    unit_groups = group_ranks[outcomes.groups[first_rows]]
    unit_counts = outcomes.count_by_key(units, len(first_rows))
    label_hashes = _sum_hashes(_hash_rows(outcomes.labels), units)
    blocks = _assign_blocks(label_hashes, unit_counts[:, :class_count])

    order = np.lexsort((unit_groups, _sum_hashes(row_hashes, units), blocks))
    unit_groups, count_matrix = unit_groups[order], unit_counts[order].T.tocsr()
    block_boundaries = np.flatnonzero(np.diff(blocks[order])) + 1
    elements_per_permutation = len(order) + group_count * count_matrix.shape[0]
    for batch_size in compute_batch_sizes(permutation_count, elements_per_permutation):
        permuted = np.tile(unit_groups, (batch_size, 1))
        for block in np.split(permuted, block_boundaries, axis=1):
            rng.permuted(block, axis=1, out=block)
        permuted = permuted.astype(np.min_scalar_type(group_count)).T.copy()
        counts = [(count_matrix @ (permuted == rank)).T for rank in range(group_count)]
        yield np.stack(counts, axis=1).reshape(batch_size, *outcomes.counts_shape)


def _assign_permutation_units(groups: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Return each row's unit index. A unit is the rows of one cluster that are in one group."""
    return pd.factorize(clusters * (groups.max() + 1) + groups)[0]


def _assign_blocks(label_hashes: np.ndarray, label_counts: sparse.csr_array) -> np.ndarray:
    """Return each unit's exchangeability block, given the units x classes `label_counts`.

    Units with equal label counts form a block. That preserves each group's class sizes and
    cluster sizes, and makes the test exact. A unit with unique label counts would never be
    permuted, and its gap would remain in the null distribution, so such units are matched with
    the most similar ones into blocks of at most `MAX_MATCHED_BLOCK_SIZE`.
    """
    _, first_units, blocks, block_sizes = np.unique(
        label_hashes, return_index=True, return_inverse=True, return_counts=True
    )
    singletons = first_units[block_sizes == 1]
    features = np.sqrt(label_counts[singletons].toarray())
    strata = np.where((features > 0).sum(axis=1) == 1, features.argmax(axis=1), -1)
    stack = [np.flatnonzero(strata == stratum) for stratum in np.unique(strata)]
    while stack:
        members = stack.pop()
        if len(members) <= MAX_MATCHED_BLOCK_SIZE:
            blocks[singletons[members]] = blocks[singletons[members[0]]]
        else:
            split_column = features[members].var(axis=0).argmax()
            order = features[members, split_column].argsort(kind="stable")
            stack += np.array_split(members[order], 2)
    return blocks


def _hash_groups(groups: np.ndarray, clusters: np.ndarray, row_hashes: np.ndarray) -> np.ndarray:
    """Return one hash per group, of its rows and of the clusters that contain them."""
    cluster_hashes = _sum_hashes(row_hashes, clusters)
    return _sum_hashes(_hash_rows(row_hashes, cluster_hashes[clusters]), groups)


def _hash_rows(*columns: np.ndarray) -> np.ndarray:
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes = pd.util.hash_array(hashes + column.astype(np.uint64) + np.uint64(1))
    return hashes


def _sum_hashes(hashes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return one hash per integer key in `keys`, independent of the row order."""
    sums = np.zeros(keys.max() + 1, np.uint64)
    np.add.at(sums, keys, hashes)
    return sums
