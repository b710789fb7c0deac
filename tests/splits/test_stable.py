import contextlib

import numpy as np
import pandas as pd
import pytest

from fairderm.errors import InputError
from fairderm.splits.disjoint import PARTS, split_by_cluster
from fairderm.splits.stable import MIN_CLASS_COUNTS, hash_clusters, split_by_hash

SHARES = (0.6, 0.1, 0.3)


def compute_split(labels, clusters=None, seed=0, previous_parts=None):
    clusters = np.arange(len(labels)) if clusters is None else np.asarray(clusters)
    return split_by_hash(
        labels=labels,
        clusters=clusters,
        test_hashes=hash_clusters(clusters, clusters, [seed, "test"]),
        validation_hashes=hash_clusters(clusters, clusters, [seed, "val"]),
        shares=SHARES,
        previous_parts=previous_parts,
    )


def is_usable(labels, split):
    class_counts = [len(set(labels[split == part])) for part in PARTS]
    return (np.array(class_counts) >= MIN_CLASS_COUNTS).all()


def test_parts_have_expected_fractions_and_ignore_other_clusters():
    labels = np.arange(4000) % 2
    split = compute_split(labels)
    fractions = pd.Series(split).value_counts(normalize=True)
    assert fractions[["train", "val", "test"]].tolist() == pytest.approx(SHARES, abs=0.025)
    assert np.array_equal(compute_split(labels[:500]), split[:500])


def test_merged_cluster_has_maximum_hash_of_its_origins():
    separate = hash_clusters([0, 1, 2], list("abc"), 0)
    merged = hash_clusters([7, 7, 2], list("abc"), 0)
    assert merged.tolist() == [max(separate[:2]), max(separate[:2]), separate[2]]


def test_previous_parts_are_kept_and_merged_clusters_leave_test():
    rows = [
        *[(0, "test"), (0, "train"), (1, "test"), (1, "val"), (2, "val"), (2, "train")],
        *[(3, "test"), (3, None)],
    ]
    clusters, previous_parts = zip(*rows, strict=True)
    split = compute_split([0, 1] * 4, clusters, previous_parts=previous_parts)
    assert split.tolist() == ["train", "train", "val", "val", "train", "train", "test", "test"]


@pytest.mark.parametrize("class_fractions", [[0.85, 0.15], [0.6, 0.3, 0.1]])
def test_small_data_is_split_at_least_as_completely_as_by_stratification(class_fractions):
    compared_count = 0
    for seed in range(150):
        rng = np.random.default_rng(seed)
        clusters = rng.integers(cluster_count := rng.integers(10, 40), size=60)
        labels = rng.choice(len(class_fractions), cluster_count, p=class_fractions)[clusters]
        labels[rng.random(60) < 0.03] = 1  # Some clusters have two classes.
        split = compute_split(labels, clusters, seed)
        assert (pd.Series(split).groupby(clusters).nunique() == 1).all()
        for label, label_clusters in pd.Series(clusters).groupby(labels):
            if label_clusters.nunique() >= 3:
                assert set(split[labels == label]) == set(PARTS), seed
        with contextlib.suppress(InputError):
            stratified = split_by_cluster(labels=labels, clusters=clusters, shares=SHARES, seed=0)
            if is_usable(labels, stratified):
                assert is_usable(labels, split), seed
                compared_count += 1
    assert compared_count > 50


def test_class_with_two_clusters_is_in_validation_only_if_it_is_needed_there():
    for seed in range(20):
        assert set(compute_split([1, 1] + [0] * 10, seed=seed)[:2]) == {"train", "val"}
        labels = [2, 2] + [0, 1] * 5
        assert set(compute_split(labels, seed=seed)[:2]) == {"train", "test"}


def test_known_cluster_moves_only_into_unusable_part():
    previous_parts = ["train"] * 6 + ["val"] * 2 + ["test"] * 2
    labels = [0, 1, 2] * 2 + [0, 1] * 2
    assert compute_split(labels, previous_parts=previous_parts).tolist() == previous_parts

    labels = [0, 1] * 3 + [0, 0, 0, 1]
    split = compute_split(labels, previous_parts=previous_parts)
    (moved_row,) = np.flatnonzero(split != previous_parts)
    assert (previous_parts[moved_row], split[moved_row], labels[moved_row]) == ("train", "val", 1)
