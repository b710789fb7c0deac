"""Augmentation settings, and the transforms that are sampled from them. This needs no torch.

A transform is a vector of 18 numbers: a 2x3 affine warp, then a 3x4 color matrix. An epoch's
transforms are sampled on the host in advance, so a training step needs no synchronization.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from annotated_types import Interval

RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
IDENTITY = np.concatenate([np.eye(2, 3).ravel(), np.eye(3, 4).ravel()], dtype=np.float32)
MAX_CROP_ASPECT = 4 / 3


@dataclass(frozen=True)
class Augmentation:
    """Flips, and random changes up to these limits."""

    min_area: Annotated[float, Interval(gt=0, le=1)] = 0.75
    """Minimum fraction of the image that a random crop keeps."""
    rotation: Annotated[float, Interval(ge=0, le=180)] = 45.0
    """Maximum rotation, in degrees."""
    hue: Annotated[float, Interval(ge=0, le=0.5)] = 0.1
    """Maximum hue shift, in turns."""
    jitter: Annotated[float, Interval(ge=0, lt=1)] = 0.0
    """Maximum relative change of brightness, contrast and saturation."""

    def sample_transforms(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample `count` transforms from `rng`, as a `count` x 18 float32 array."""
        matrices = [self._sample_warps(count, rng), self._sample_color_matrices(count, rng)]
        return np.hstack([matrix.reshape(count, -1) for matrix in matrices], dtype=np.float32)

    def get_view_transform(self, view_index: int) -> np.ndarray:
        """Return the test-time transform `view_index`, of shape (18,). View 0 is the identity.

        All images use the same transform, so a prediction does not depend on its batch.
        """
        if view_index == 0:
            return IDENTITY
        return self.sample_transforms(1, np.random.default_rng(view_index))[0]

    def _sample_warps(self, count: int, rng: np.random.Generator) -> np.ndarray:
        areas = rng.uniform(self.min_area, 1, count)
        aspects = np.minimum(MAX_CROP_ASPECT, 1 / areas) ** rng.uniform(-1, 1, count)
        side_lengths = np.sqrt(np.stack([areas * aspects, areas / aspects], axis=1))
        centers = (1 - side_lengths) * rng.uniform(-1, 1, (count, 2))
        flips = rng.choice([-1, 1], (count, 2))
        rotations = _build_rotations(np.radians(self.rotation) * rng.uniform(-1, 1, count))
        return np.dstack([(side_lengths * flips)[:, :, None] * rotations, centers])

    def _sample_color_matrices(self, count: int, rng: np.random.Generator) -> np.ndarray:
        brightness, contrast, saturation = 1 + self.jitter * rng.uniform(-1, 1, (3, count, 1, 1))
        # In the chroma plane of YIQ, hue is the angle and saturation is the radius.
        yiq_matrices = np.tile(np.eye(3), (count, 1, 1))
        rotations = _build_rotations(2 * np.pi * self.hue * rng.uniform(-1, 1, count))
        yiq_matrices[:, 1:, 1:] = saturation * rotations
        matrices = brightness * contrast * (np.linalg.inv(RGB_TO_YIQ) @ yiq_matrices @ RGB_TO_YIQ)
        return np.dstack([matrices, np.tile((1 - contrast) / 2, (1, 3, 1))])


class Symmetries(Augmentation):
    """Lossless test-time views: the eight rotations and reflections of a square."""

    def get_view_transform(self, view_index: int) -> np.ndarray:
        """Return `view_index` quarter rotations, with a reflection for views 4 to 7."""
        rotation = _build_rotations(np.array([view_index * np.pi / 2]))[0].round()
        reflection = [-1 if view_index // 4 % 2 else 1, 1]
        transform = IDENTITY.copy()
        transform[:6].reshape(2, 3)[:, :2] = rotation * reflection
        return transform


def _build_rotations(angles: np.ndarray) -> np.ndarray:
    """Return N x 2 x 2 rotation matrices for N `angles` in radians."""
    cos, sin = np.cos(angles), np.sin(angles)
    return np.stack([cos, -sin, sin, cos], axis=1).reshape(-1, 2, 2)
