"""Candidate pairs from a network's embeddings, for images whose keypoints differ too much."""

import cv2
import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler, normalize

from fairderm.errors import InputError
from fairderm.vision.architecture import Architecture
from fairderm.vision.backbones import create_backbone
from fairderm.vision.speedups import select_device

BACKBONE = "mobilenetv3_small_100.lamb_in1k"
INPUT_SIZE = 112
# The last stage is semantic, and finds fewer duplicates than the texture of the earlier ones.
STAGE_COUNT = 5
COMPONENT_COUNT = 128
NEIGHBOR_COUNT = 8


class ImageEncoder:
    """Embed images with `BACKBONE`, averaged over rotations and reflections.

    Args:
        weights: Path of a local weights file that replaces the download.
        device: `cpu`, `cuda`, `mps` or `auto`.

    Raises:
        InputError: The weights cannot be downloaded or read, or `device` is not available.
    """

    def __init__(self, weights: str | None, device: str) -> None:
        self.device = select_device(device)
        try:
            backbone = create_backbone(Architecture(BACKBONE, INPUT_SIZE, weights=weights))
        except InputError as error:
            raise InputError(
                f"{error} Near-duplicate detection also runs without them: pass --no-pretrained "
                "to `fairderm data duplicates`. In a study, data.near_duplicates: false skips it."
            ) from error
        self.backbone = backbone.eval().to(self.device)
        self.mean, self.std = (
            torch.tensor(backbone.pretrained_cfg[name], device=self.device)[:, None, None]
            for name in ("mean", "std")
        )

    @torch.inference_mode()
    def embed_images(self, squares: list[np.ndarray], aspects: np.ndarray) -> np.ndarray:
        """Return float32 embeddings (N, D) of uint8 RGB `squares` with width / height `aspects`."""
        crops = np.stack([_crop_center(*image) for image in zip(squares, aspects, strict=True)])
        images = torch.from_numpy(crops).to(self.device).permute(0, 3, 1, 2) / 255
        images = (images - self.mean) / self.std
        views = torch.cat([images, images.flip(2, 3), images.mT, images.mT.flip(2, 3)])
        feature_map = views.contiguous(memory_format=torch.channels_last)
        feature_map = self.backbone.bn1(self.backbone.conv_stem(feature_map))
        features = []
        for stage in self.backbone.blocks[:STAGE_COUNT]:
            feature_map = stage(feature_map)
            features.append(feature_map.mean(dim=(2, 3)))
        return torch.cat(features, dim=1).unflatten(0, (-1, len(crops))).mean(dim=0).cpu().numpy()


def _crop_center(square: np.ndarray, aspect: float) -> np.ndarray:
    """Return the central square of the original image, resized to `INPUT_SIZE`."""
    side = len(square)
    top, left = (int(side * (1 - min(ratio, 1)) / 2) for ratio in (aspect, 1 / aspect))
    crop = np.ascontiguousarray(square[top : side - top, left : side - left])
    return cv2.resize(crop, (INPUT_SIZE, INPUT_SIZE), interpolation=cv2.INTER_AREA)


def find_embedding_candidates(embeddings: np.ndarray) -> set[tuple[int, int]]:
    """Pair each of the N >= 2 rows of `embeddings` with its nearest neighbors, whitened."""
    # Whitening with as many components as images would make all distances equal.
    component_count = min(COMPONENT_COUNT, len(embeddings) // 4 + 1)
    pca = PCA(component_count, whiten=True, svd_solver="covariance_eigh")
    vectors = normalize(pca.fit_transform(StandardScaler().fit_transform(embeddings)))
    search = NearestNeighbors(n_neighbors=min(NEIGHBOR_COUNT, len(vectors) - 1), algorithm="brute")
    neighbors = search.fit(vectors).kneighbors(return_distance=False).tolist()
    return {(index, other_index) for index, row in enumerate(neighbors) for other_index in row}
