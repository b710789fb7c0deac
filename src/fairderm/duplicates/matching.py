"""Geometric matching: the transforms that map the keypoints of one image to those of another."""

from collections.abc import Iterator

import cv2
import numpy as np

from fairderm.duplicates.keypoints import MIRROR_PERMUTATION, Keypoints

MAX_MATCHES = 128
MIN_INLIERS = 4
# A similarity fits a copy. A full affine map also fits a changed viewpoint or a stretched copy.
ESTIMATORS = (cv2.estimateAffinePartial2D, cv2.estimateAffine2D)
INLIER_DISTANCE = 3.0
# A watermark or ruler can supply the best transform, and the skin the second best.
MAX_TRANSFORMS = 2


def find_alignments(source: Keypoints, target: Keypoints) -> Iterator[np.ndarray]:
    """Yield plausible 2 x 3 affine maps from `source` to `target` pixels, mirrored ones last."""
    if min(len(source.positions), len(target.positions)) < MIN_INLIERS:
        return
    source_descriptors = source.descriptors.astype(np.float32)
    target_descriptors = target.descriptors.astype(np.float32)
    for is_mirrored in (False, True):
        positions, frames = source.positions, source.frames
        if is_mirrored:
            positions, frames = positions.conj(), frames.conj()
            source_descriptors = source_descriptors[:, MIRROR_PERMUTATION]
        source_indices, target_indices = _match_descriptors(source_descriptors, target_descriptors)
        for matrix in _fit_transforms(
            positions[source_indices],
            target.positions[target_indices],
            target.frames[target_indices] / frames[source_indices],
        ):
            yield matrix * (1, -1 if is_mirrored else 1, 1)


def _match_descriptors(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the source and target indices of the most similar one-to-one matches."""
    similarities = source @ target.T
    nearest_indices = similarities.argmax(axis=1)
    order = np.argsort(-similarities[np.arange(len(source)), nearest_indices], kind="stable")
    first_occurrences = np.unique(nearest_indices[order], return_index=True)[1]
    source_indices = order[np.sort(first_occurrences)[:MAX_MATCHES]]
    return source_indices, nearest_indices[source_indices]


def _fit_transforms(
    source: np.ndarray, target: np.ndarray, ratios: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield transforms that map the matched positions `source` to `target`.

    Each match predicts a scale and rotation: its complex element of `ratios`. RANSAC runs only on
    matches that agree with one prediction, so most unrelated pairs never reach it.
    """
    target_offsets = target - target[:, None]
    distances = np.abs(target_offsets)
    errors = np.abs(target_offsets - ratios[:, None] * (source - source[:, None]))
    agrees = np.abs(ratios - ratios[:, None]) < 0.35 * np.abs(ratios[:, None])
    agrees &= errors < 0.2 * distances + INLIER_DISTANCE
    for _ in range(MAX_TRANSFORMS):
        is_supporter = agrees[agrees.sum(axis=1).argmax()]
        if is_supporter.sum() < MIN_INLIERS:
            return
        points = _to_points(source[is_supporter]), _to_points(target[is_supporter])
        min_inliers = MIN_INLIERS
        for estimate_transform in ESTIMATORS:
            matrix, is_inlier = estimate_transform(
                *points, ransacReprojThreshold=INLIER_DISTANCE, maxIters=100
            )
            inlier_positions = np.unique(source[is_supporter][is_inlier.ravel() > 0])
            if matrix is not None and len(inlier_positions) >= min_inliers:
                yield matrix
            # The next estimator has more parameters, and so must explain more matches.
            min_inliers = max(len(inlier_positions), MIN_INLIERS + 1) + 1
        agrees = agrees & ~is_supporter & ~is_supporter[:, None]


def _to_points(positions: np.ndarray) -> np.ndarray:
    return positions.view(np.float32).reshape(-1, 2)
