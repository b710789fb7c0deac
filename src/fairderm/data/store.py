"""Read a prepared data set: a table, with its decoded images and masks."""

from pathlib import Path

import numpy as np
import pandas as pd

from fairderm import versions
from fairderm.errors import InputError
from fairderm.storage import compute_hash, read_json


class Store:
    """A directory written by `prepare_dataset`.

    Attributes:
        meta: The content of `meta.json`.
        table: N rows. Row `i` describes `images[i]` and `masks[i]`.
        images: Memory-mapped uint8 RGB of shape (N, size, size, 3).
        masks: Memory-mapped bit-packed masks of shape (N, size, ceil(size / 8)).

    Raises:
        InputError: `directory` is not a store, or its format version is unsupported.
    """

    def __init__(self, directory: Path | str) -> None:
        self.folder = Path(directory)
        if not (self.folder / "meta.json").is_file():
            raise InputError(f"{directory} has no prepared images. Run the prepare stage first.")
        self.meta = read_json(self.folder / "meta.json")
        self.table = pd.read_parquet(self.folder / "table.parquet")
        self.images = np.load(self.folder / "images.npy", mmap_mode="r")
        self.masks = np.load(self.folder / "masks.npy", mmap_mode="r")

    def compute_pixels_key(self) -> str:
        """Hash the images alone, so that new masks or labels do not invalidate their features."""
        return compute_hash(self.table["content"].tolist(), self.meta["size"], versions.DECODING)


def find_store(directory: Path) -> Store | None:
    """Open the store in `directory` for reuse. Return None if it is missing or unreadable."""
    try:
        return Store(directory)
    except (InputError, OSError, ValueError, EOFError):
        return None


def pack_masks(masks: np.ndarray) -> np.ndarray:
    """Pack boolean `masks` of shape (..., width) into uint8 of shape (..., ceil(width / 8))."""
    return np.packbits(masks, axis=-1)


def unpack_masks(packed: np.ndarray, size: int) -> np.ndarray:
    """Invert `pack_masks`: return `packed` as booleans of shape (..., size)."""
    return np.unpackbits(packed, axis=-1, count=size).view(bool)
