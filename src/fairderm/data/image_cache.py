"""Decoded images and masks, cached by the content of their files."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd

from fairderm import versions
from fairderm.data.arrays import write_rows
from fairderm.data.decoding import decode_images, decode_masks, hash_files
from fairderm.data.preprocessing import Preprocessing
from fairderm.data.row_cache import RowCache
from fairderm.data.store import Store, pack_masks
from fairderm.storage import compute_hash

# The decoding version of release 0.1, whose stores do not record theirs.
FORMAT_1_DECODING = "8b003cd458021007"


def hash_row_files(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with the cache keys of the files in its columns `path` and `mask`.

    The keys are `content` and `mask_key`, which are null without a readable file. `mask_key`
    includes `content`, because a mask is aligned with its image's orientation.
    """
    contents = hash_files(table["path"])
    mask_keys = [
        content and mask_content and compute_hash(content, mask_content)
        for content, mask_content in zip(contents, hash_files(table["mask"]), strict=True)
    ]
    return table.assign(content=contents, mask_key=pd.Series(mask_keys, table.index, dtype=object))


class ImageCache:
    """The rows of existing stores, and checkpoints of the files that were decoded since.

    Args:
        size: Side of the decoded images, in pixels.
        checkpoint_directory: Where newly decoded files are kept until a store contains them.
        preprocessing: An imported model's resize and crop. By default nothing is cropped.
    """

    def __init__(
        self, size: int, checkpoint_directory: Path, preprocessing: Preprocessing | None = None
    ) -> None:
        self.size, self.preprocessing = size, preprocessing
        self.decoding_version = versions.DECODING
        if preprocessing:
            self.decoding_version = compute_hash(versions.DECODING, asdict(preprocessing))
        prefix = compute_hash(size, self.decoding_version)
        self.pixels = RowCache(checkpoint_directory / f"{prefix}.pixels")
        self.aspect_ratios = RowCache(checkpoint_directory / f"{prefix}.aspect-ratios")
        self.masks = RowCache(checkpoint_directory / f"{prefix}.masks")

    def is_compatible(self, store: Store) -> bool:
        """Return whether `store` was decoded with this cache's size and decoding version."""
        decoding_version = store.meta.get("decoding", FORMAT_1_DECODING)
        return (store.meta["size"], decoding_version) == (self.size, self.decoding_version)

    def add_store(self, store: Store) -> None:
        """Add the images and masks of `store`, if it is compatible."""
        if not self.is_compatible(store):
            return
        table = store.table
        self.pixels.add_array(table["content"], store.images)
        self.aspect_ratios.add_array(table["content"], table["aspect"].to_numpy())
        if "mask_key" in table:  # Release 0.1 did not store it.
            self.masks.add_array(table["mask_key"], store.masks)

    def decode_missing(self, table: pd.DataFrame) -> tuple[pd.Series, int]:
        """Decode the images and masks that are not in the cache.

        Args:
            table: A result of `hash_row_files`.

        Returns:
            Each row's error message, which is null unless its image or mask is missing or
            corrupt, and the number of images that were decoded.
        """
        errors = pd.Series(None, index=table.index, dtype=object)
        is_new = [
            key not in self.pixels or key not in self.aspect_ratios for key in table["content"]
        ]
        new_rows = table.loc[is_new].drop(columns="mask")
        images = decode_images(new_rows, self.size, self.preprocessing)
        for row, decoded in zip(new_rows.index, images, strict=True):
            if isinstance(decoded, str):
                errors[row] = decoded
                continue
            keys = [decoded.content_hash]
            self.pixels.append_rows(keys, decoded.pixels[None])
            self.aspect_ratios.append_rows(keys, np.array([decoded.aspect_ratio]))
        decoded_count = len(new_rows) - int(errors.notna().sum())

        has_mask = table["mask"].notna() & errors.isna()
        new_rows = table[has_mask & ~table["mask_key"].map(self.masks.__contains__).astype(bool)]
        masks = decode_masks(new_rows, self.size, self.preprocessing)
        for (row, key), mask in zip(new_rows["mask_key"].items(), masks, strict=True):
            if isinstance(mask, str):
                errors[row] = mask
            else:
                self.masks.append_rows([key], mask[None])
        return errors, decoded_count

    def write_arrays(self, table: pd.DataFrame, output_directory: Path) -> None:
        """Write the rows of `table`, which are cached, to a store in `output_directory`."""
        empty_mask = pack_masks(np.zeros((self.size, self.size), bool))
        images = (self.pixels[key] for key in table["content"])
        masks = (self.masks[key] if key else empty_mask for key in table["mask_key"])
        write_rows(output_directory / "images.npy", images, len(table))
        write_rows(output_directory / "masks.npy", masks, len(table))
