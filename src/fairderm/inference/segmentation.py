"""Lesion masks from a trained segmenter."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import torch

from fairderm.data.images import read_square
from fairderm.errors import InputError
from fairderm.training.criterion import threshold_masks
from fairderm.training.run_directory import Run
from fairderm.vision.inputs import Images
from fairderm.vision.scorer import Scorer


class Segmentation:
    """Predicts lesion masks with the segmenter in `run_directory`, on `device`.

    Raises:
        InputError: `run_directory` is not a segmenter's.
    """

    def __init__(self, run_directory: Path, device: torch.device) -> None:
        self.run = Run(run_directory)
        if not self.run.architecture.decoder:
            raise InputError(
                f"{run_directory} is not a segmenter. A study stores one in outputs/masks/model."
            )
        self.scorer = Scorer(self.run.load_network(), device)

    def iterate_masks(self, images: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield batches of boolean masks for the square `images[rows]`, at the images' size."""
        if not len(rows):
            return
        inputs = Images(images, self.scorer.device, self.run.augmentation)
        for logits in self.scorer.iterate_outputs(inputs, rows):
            yield threshold_masks(logits[:, 0].sigmoid().cpu().numpy(), images.shape[1])

    def predict_masks(self, images: np.ndarray) -> np.ndarray:
        """Return N x size x size boolean masks for N x size x size x 3 uint8 `images`."""
        return np.concatenate(list(self.iterate_masks(images, np.arange(len(images)))))

    def predict_file_mask(self, image_path: Path, shape: tuple[int, int]) -> np.ndarray:
        """Return the boolean mask of the file `image_path`, resized to `shape` (height, width)."""
        square, _ = read_square(image_path, self.run.image_size)
        mask = self.predict_masks(square[None])[0].astype(np.float32)
        return cv2.resize(mask, shape[::-1]) > 0.5
