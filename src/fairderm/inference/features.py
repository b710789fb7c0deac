"""A frozen backbone's features, computed once for a few views."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fairderm.data.arrays import write_rows
from fairderm.vision.inputs import Images
from fairderm.vision.scorer import Scorer
from fairderm.vision.transforms import Symmetries

# The views are fixed, so that all heads on a backbone use the same features. They include no crop,
# which would remove the artifacts at the image's border from the artifact model's input.
STORED_VIEWS = Symmetries()
# The number of images that are held in memory at once.
CHUNK_SIZE = 1000


def iterate_features(
    encoder: Scorer, images: Iterable[np.ndarray], view_count: int
) -> Iterator[np.ndarray]:
    """Encode images, one batch at a time.

    Args:
        encoder: The scorer of an `Encoder`.
        images: Arrays of size x size x 3 uint8 RGB.
        view_count: Number of rotations and reflections of each image.

    Yields:
        Each batch's fp16 features, of shape (images, `view_count`, width).
    """
    for chunk in itertools.batched(images, CHUNK_SIZE):
        inputs = Images(np.stack(chunk), encoder.device, STORED_VIEWS)
        for batch in encoder.iterate_outputs(inputs, np.arange(len(chunk)), view_count):
            yield batch.half().cpu().numpy()


def write_features(encoder: Scorer, images: np.ndarray, view_count: int, path: Path) -> None:
    """Write the features of `images` to the `.npy` file `path`. See `iterate_features`."""
    rows = itertools.chain.from_iterable(iterate_features(encoder, images, view_count))
    progress = tqdm(rows, "features", len(images), unit="image", delay=2, mininterval=2)
    write_rows(path, progress, len(images))


def encode_images(
    encoder: Scorer, images: np.ndarray, view_count: int, rows: np.ndarray
) -> np.ndarray:
    """Return the features of `images[rows]` as one array. See `iterate_features`."""
    batches = iterate_features(encoder, (images[row] for row in rows), view_count)
    return np.concatenate(list(batches))
