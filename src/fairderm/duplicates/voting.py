"""Candidate pairs from keypoints: an inverted-file search, then geometrically consistent votes."""

from collections import Counter
from collections.abc import Callable

import numpy as np
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors

from fairderm.duplicates.keypoints import MAX_KEYPOINTS, MIRROR_PERMUTATION, Keypoints

CODE_LENGTH = 48
CELL_SIZE = 1500
MAX_CELL_SIZE = 4 * CELL_SIZE
NEIGHBOR_COUNT = 5
MAX_CANDIDATES = 10
SAMPLE_IMAGE_COUNT = 200
SAMPLES_PER_CELL = 40
BATCH_SIZE = 8192
# Each match is compared with this many others of its image pair, which bounds the cost of a copy.
MAX_COMPARISONS = 12


class DescriptorEncoder:
    """Compress descriptors to int8 codes that are equal for a patch and its mirror image.

    Args:
        sample: Descriptors of shape (K, 128) to fit on, with K >= 2.
    """

    def __init__(self, sample: np.ndarray) -> None:
        sample = sample.astype(np.float32)
        # Mirroring negates the projection on this axis, so its sign selects one of the two forms.
        differences = sample - sample[:, MIRROR_PERMUTATION]
        self.mirror_axis = np.linalg.eigh(differences.T @ differences).eigenvectors[:, -1]
        pca = PCA(min(CODE_LENGTH, len(sample)), svd_solver="covariance_eigh")
        pca.fit(self._canonicalize_descriptors(sample)[0])
        self.mean = pca.mean_
        # Partial whitening: full whitening amplifies noise.
        self.projection = pca.components_.T / (pca.explained_variance_ + 1) ** 0.25

    def encode_descriptors(self, descriptors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the codes of the K x 128 `descriptors`, and which of them were mirrored."""
        descriptors, is_mirrored = self._canonicalize_descriptors(descriptors.astype(np.float32))
        codes = (descriptors - self.mean) @ self.projection
        codes *= 127 / np.linalg.norm(codes, axis=1, keepdims=True).clip(1e-6)
        return codes.round().astype(np.int8), is_mirrored

    def _canonicalize_descriptors(self, descriptors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_mirrored = descriptors @ self.mirror_axis < 0
        mirrored = descriptors[:, MIRROR_PERMUTATION]
        return np.where(is_mirrored[:, None], mirrored, descriptors), is_mirrored


def find_keypoint_candidates(
    load_keypoints: Callable[[int], Keypoints], image_count: int
) -> set[tuple[int, int]]:
    """Return the image pairs in which at least two keypoint matches agree on a transform.

    Args:
        load_keypoints: Returns the keypoints of an image index.
        image_count: Number of images.

    Returns:
        Pairs of image indices, at most `MAX_CANDIDATES` for each first index.
    """
    sample_indices = range(0, image_count, max(image_count // SAMPLE_IMAGE_COUNT, 1))
    sample = np.concatenate([load_keypoints(index).descriptors for index in sample_indices])
    if len(sample) <= NEIGHBOR_COUNT:
        return set()
    encoder = DescriptorEncoder(sample)
    table, offsets = _build_keypoint_table(load_keypoints, image_count, encoder)
    neighbors = _search_neighbors(table["code"])
    return {
        (index, other_index)
        for index in range(image_count)
        for other_index, _ in _count_votes(
            table, neighbors, np.arange(offsets[index], offsets[index + 1])
        ).most_common(MAX_CANDIDATES)
    }


def _build_keypoint_table(
    load_keypoints: Callable[[int], Keypoints], image_count: int, encoder: DescriptorEncoder
) -> tuple[np.ndarray, list[int]]:
    """Return a structured array of all keypoints, and the N + 1 offsets of the images in it."""
    dtype = [
        ("image", np.int32),
        ("position", np.complex64),
        ("frame", np.complex64),
        ("is_mirrored", bool),
        ("code", np.int8, encoder.projection.shape[1]),
    ]
    table, offsets = np.empty(image_count * MAX_KEYPOINTS, dtype), [0]
    for index in range(image_count):
        keypoints = load_keypoints(index)
        offsets.append(offsets[-1] + len(keypoints.positions))
        rows = table[offsets[-2] : offsets[-1]]
        rows["image"], rows["position"], rows["frame"] = (
            index,
            keypoints.positions,
            keypoints.frames,
        )
        rows["code"], rows["is_mirrored"] = encoder.encode_descriptors(keypoints.descriptors)
    return table[: offsets[-1]], offsets


def _search_neighbors(codes: np.ndarray) -> np.ndarray:
    """Return the indices of each code's nearest neighbors in its k-means cell, of shape (K, k).

    Where a cell has too few codes, a code's own index fills its row.
    """
    neighbors = np.arange(len(codes), dtype=np.int32)[:, None].repeat(NEIGHBOR_COUNT, axis=1)
    for cell in _partition_codes(codes):
        if len(cell) > NEIGHBOR_COUNT:
            search = NearestNeighbors(n_neighbors=NEIGHBOR_COUNT, algorithm="brute")
            search.fit(codes[cell].astype(np.float32))
            neighbors[cell] = cell[search.kneighbors(return_distance=False)]
    return neighbors


def _partition_codes(codes: np.ndarray) -> list[np.ndarray]:
    """Return the indices of the codes in each k-means cell, split to at most `MAX_CELL_SIZE`."""
    sample = np.unique(codes[:: CELL_SIZE // SAMPLES_PER_CELL], axis=0).astype(np.float32)
    cell_count = max(len(sample) // SAMPLES_PER_CELL, 1)
    kmeans = KMeans(cell_count, init="random", n_init=1, max_iter=6, random_state=0).fit(sample)
    labels = np.concatenate(
        [
            kmeans.predict(codes[start : start + BATCH_SIZE].astype(np.float32))
            for start in range(0, len(codes), BATCH_SIZE)
        ]
    )
    # Within a cell, the first component orders the codes, so that a split separates few neighbors.
    cells = np.split(np.lexsort((codes[:, 0], labels)), np.bincount(labels).cumsum()[:-1])
    return [part for cell in cells for part in np.array_split(cell, len(cell) // MAX_CELL_SIZE + 1)]


def _count_votes(table: np.ndarray, neighbors: np.ndarray, indices: np.ndarray) -> Counter[int]:
    """Count, by other image, the consistent pairs of matches of one image's keypoints `indices`."""
    source, target = table[indices.repeat(NEIGHBOR_COUNT)], table[neighbors[indices].ravel()]
    is_mirrored = source["is_mirrored"] != target["is_mirrored"]
    groups = 2 * target["image"] + is_mirrored
    positions = np.where(is_mirrored, source["position"].conj(), source["position"])
    ratios = target["frame"] / np.where(is_mirrored, source["frame"].conj(), source["frame"])
    order = np.argsort(groups, kind="stable")
    order = order[(source["image"] != target["image"])[order]]
    first = np.concatenate([order[:-shift] for shift in range(1, MAX_COMPARISONS + 1)])
    second = np.concatenate([order[shift:] for shift in range(1, MAX_COMPARISONS + 1)])
    is_same_group = groups[first] == groups[second]
    first, second = first[is_same_group], second[is_same_group]

    offsets = target["position"][second] - target["position"][first]
    predictions = (ratios[first] + ratios[second]) / 2 * (positions[second] - positions[first])
    is_consistent = np.abs(ratios[first] - ratios[second]) < 0.3 * np.abs(ratios[first])
    is_consistent &= np.abs(offsets - predictions) < 0.2 * np.abs(offsets) + 1
    # SIFT repeats a position for each of its orientations, and those are not independent votes.
    is_consistent &= np.abs(offsets) > 5
    return Counter(target["image"][first[is_consistent]].tolist())
