"""Hash and decode the files of a table, in a thread pool and in bounded memory."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

from fairderm.data.images import hash_image_file, read_mask, read_square
from fairderm.data.preprocessing import Preprocessing
from fairderm.data.store import pack_masks
from fairderm.errors import InputError

_BATCH_SIZE = 16


@dataclass
class DecodedImage:
    """One image, resized to a square.

    Attributes:
        pixels: uint8 RGB of shape (size, size, 3).
        mask: Bit-packed lesion mask of shape (size, ceil(size / 8)); zero if there is no mask.
        aspect_ratio: Width divided by height, before resizing.
        content_hash: The file's `hash_image_file`.
    """

    pixels: np.ndarray
    mask: np.ndarray
    aspect_ratio: float
    content_hash: str


def decode_images(
    table: pd.DataFrame, size: int, preprocessing: Preprocessing | None = None
) -> Iterator[DecodedImage | str]:
    """Decode the rows of `table` in order.

    Args:
        table: Rows with the columns `image`, `path` and, optionally, `mask` and `content`, the
            hash of the image file.
        size: Side of the decoded images, in pixels.
        preprocessing: An imported model's resize and crop. By default nothing is cropped.

    Yields:
        A `DecodedImage`, or an error message if the image or its mask is missing or corrupt.
    """

    def decode_row(image_id: str, path: object, mask_path: object, content: object) -> DecodedImage:
        if not isinstance(path, str):
            raise InputError(f"{image_id} is missing: no file has that name.")
        pixels, aspect_ratio = read_square(Path(path), size, preprocessing)
        content_hash = content if isinstance(content, str) else hash_image_file(Path(path))
        mask = _decode_mask(mask_path, path, size, preprocessing)
        return DecodedImage(pixels, mask, aspect_ratio, content_hash)

    jobs = table.reindex(columns=["image", "path", "mask", "content"]).to_numpy().tolist()
    return _map_jobs(decode_row, jobs, "Decoding")


def decode_masks(
    table: pd.DataFrame, size: int, preprocessing: Preprocessing | None = None
) -> Iterator[np.ndarray | str]:
    """Yield `DecodedImage.mask` or an error message for each row. See `decode_images`."""
    jobs = [(*paths, size, preprocessing) for paths in table[["mask", "path"]].to_numpy()]
    return _map_jobs(_decode_mask, jobs, "Decoding masks")


def hash_files(paths: pd.Series) -> pd.Series:
    """Return the content hash of each of `paths`, or None if it is null or cannot be read."""

    def compute_content_hash(path: object) -> str | None:
        try:
            return hash_image_file(Path(path)) if isinstance(path, str) else None
        except (OSError, InputError):
            return None  # Decoding the file reports the cause.

    hashes = _map_jobs(compute_content_hash, [(path,) for path in paths], "Hashing")
    return pd.Series(list(hashes), index=paths.index, dtype=object)


def _decode_mask(
    mask_path: object, image_path: str, size: int, preprocessing: Preprocessing | None
) -> np.ndarray:
    if not isinstance(mask_path, str):
        return pack_masks(np.zeros((size, size), bool))
    return pack_masks(read_mask(Path(mask_path), Path(image_path), (size, size), preprocessing))


def _map_jobs[Result](
    function: Callable[..., Result], jobs: Sequence[Sequence[object]], description: str
) -> Iterator[Result | str]:
    """Yield `function(*job)` for each of `jobs` in order, or the message of its `InputError`."""

    def run_batch(batch: Sequence[Sequence[object]]) -> list[Result | str]:
        results: list[Result | str] = []
        for job in batch:
            try:
                results.append(function(*job))
            except InputError as error:
                results.append(str(error))
        return results

    worker_count = min(os.cpu_count() or 1, 16)
    with (
        ThreadPoolExecutor(worker_count) as pool,
        tqdm(desc=description, total=len(jobs), unit="file", disable=None, leave=False) as progress,
    ):
        for batches in itertools.batched(itertools.batched(jobs, _BATCH_SIZE), 8 * worker_count):
            for results in pool.map(run_batch, batches):
                progress.update(len(results))
                yield from results
