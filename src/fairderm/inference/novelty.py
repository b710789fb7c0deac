"""Detection of images that are unlike a model's training data."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.numpy import load_file, save_file

NOVELTY_FILE = "novelty.safetensors"
MAX_COMPONENTS = 128
HELD_OUT_QUANTILE = 0.99
MARGIN = 2.0
"""Widens the limit, so that another clinic's images of the same kind are mostly answered."""


@dataclass(frozen=True)
class NoveltyDetector:
    """The Mahalanobis distance of an embedding under a probabilistic PCA of the training data."""

    mean: np.ndarray
    scale: np.ndarray
    """With `mean`, standardizes each of the embedding's D features."""
    components: np.ndarray
    """K x D."""
    variances: np.ndarray
    """Along each of the K components, and last along each remaining direction."""
    limit: np.ndarray

    @classmethod
    def fit_embeddings(cls, embeddings: np.ndarray, held_out_embeddings: np.ndarray) -> Self:
        """Fit the density to N x D `embeddings`, and the limit to other clusters' embeddings."""
        from sklearn.utils.extmath import randomized_svd  # Prediction does without scikit-learn.

        mean, deviation = embeddings.mean(0), embeddings.std(0)
        scale = 1 / (deviation + 0.01 * deviation.mean() + 1e-6)
        standardized = (embeddings - mean) * scale
        count, width = standardized.shape
        rank = max(1, min(MAX_COMPONENTS, count // 4, width // 2))
        _, singular_values, components = randomized_svd(standardized, rank, random_state=0)
        variances = singular_values**2 / count
        residual_variance = (standardized.var(0).sum() - variances.sum()) / (width - rank)
        variances = np.append(variances, residual_variance).clip(1e-6)
        detector = cls(mean, scale, components, variances, np.zeros(1))
        distances = detector.compute_distances(held_out_embeddings)
        return replace(detector, limit=MARGIN * np.quantile(distances, [HELD_OUT_QUANTILE]))

    @classmethod
    def load_from(cls, directory: Path) -> Self | None:
        """Read the detector of the model in `directory`, if it has one."""
        path = directory / NOVELTY_FILE
        return cls(**load_file(path)) if path.exists() else None

    def save_to(self, directory: Path) -> None:
        """Write the detector into the model directory `directory`."""
        arrays = {name: np.ascontiguousarray(array) for name, array in vars(self).items()}
        save_file(arrays, directory / NOVELTY_FILE)

    def compute_distances(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the squared distance per feature of each of N x D `embeddings`."""
        standardized = (embeddings - self.mean) * self.scale
        projected = np.square(standardized @ self.components.T)
        residual = np.square(standardized).sum(1) - projected.sum(1)
        return np.column_stack([projected, residual]) @ (1 / self.variances) / len(self.mean)

    def find_novel(self, embeddings: np.ndarray) -> np.ndarray:
        """Return whether each of N x D `embeddings` lies beyond the limit."""
        return self.compute_distances(embeddings) > self.limit
