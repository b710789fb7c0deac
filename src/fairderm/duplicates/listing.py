"""List the clusters and near-duplicates of a data set, or of a plain directory of images."""

import contextlib
import math
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fairderm.data.clusters import link_clusters
from fairderm.data.dataset import Dataset
from fairderm.data.decoding import decode_images
from fairderm.data.files import build_short_ids, is_image, is_mask, list_files
from fairderm.data.image_files import open_image
from fairderm.data.layouts import UnknownLayoutError, read_dataset
from fairderm.duplicates.detection import find_duplicate_pairs
from fairderm.duplicates.keypoints import MAX_SIDE
from fairderm.duplicates.links import label_clusters
from fairderm.errors import InputError

MIN_SIDE = 32


@dataclass(frozen=True)
class DuplicateListing:
    """The result of `list_duplicates`.

    Attributes:
        dataset: The data set that was searched.
        table: The rows of `dataset.table`, with two more columns of integers. `duplicate_group`
            is equal for near-duplicates, and `cluster` for images that must stay on one side of
            a split.
        errors: A message for each image that is missing or corrupt, and so was not compared.
    """

    dataset: Dataset
    table: pd.DataFrame
    errors: list[str]

    def list_groups(self) -> list[pd.DataFrame]:
        """Return the rows of each group of near-duplicates: label conflicts first, then by size."""
        rows = self.table[self.table["duplicate_group"].duplicated(keep=False)]
        groups = [group for _, group in rows.groupby("duplicate_group")]
        return sorted(groups, key=lambda group: (not list_conflicting_labels(group), -len(group)))

    def build_summary(self) -> dict[str, Any]:
        """Return the counts and the groups, in JSON's types."""
        groups = [
            {
                "cluster": int(group["cluster"].iloc[0]),
                "images": group["image"].tolist(),
                "conflicting_labels": list_conflicting_labels(group),
            }
            for group in self.list_groups()
        ]
        return {
            "name": self.dataset.name,
            "images": len(self.table),
            "clusters": self.table["cluster"].nunique(),
            "largest_cluster": int(self.table["cluster"].value_counts().max()),
            "duplicate_images": sum(len(group["images"]) for group in groups),
            "label_conflicts": sum(bool(group["conflicting_labels"]) for group in groups),
            "groups": groups,
            "unreadable": self.errors,
        }


def list_conflicting_labels(group: pd.DataFrame) -> list[str]:
    """Return the sorted labels of `group` if there are several, and otherwise an empty list."""
    labels = sorted(map(str, group["label"].dropna().unique()))
    return labels if len(labels) > 1 else []


def read_image_collection(
    path: Path, columns: Mapping[str, str | None], encoding: str | None = None
) -> Dataset:
    """Like `read_dataset`, but a directory in no known layout gives its images, without labels."""
    try:
        return read_dataset(path, columns, encoding)
    except UnknownLayoutError:
        files = [file for file in list_files(path) if is_image(file) and not is_mask(file)]
        if not files or any(columns.values()):
            raise
    table = pd.DataFrame(
        {"image": build_short_ids(files), "path": [str(path / file) for file in files]}
    ).assign(label=None, lesion=None, patient=None)
    return Dataset("images", table, path, name=path.resolve().name)


def list_duplicates(dataset: Dataset, *, use_ids: bool = True, **options: Any) -> DuplicateListing:
    """Decode `dataset`, detect its near-duplicates and assign its clusters.

    Args:
        dataset: The images to compare.
        use_ids: Whether equal lesion or patient ids also join clusters.
        **options: Keyword arguments of `find_duplicate_pairs`.

    Raises:
        InputError: No image is readable, or the pretrained weights are not available.
    """
    table = dataset.table.reset_index(drop=True)
    size = _choose_image_size(table["path"])
    rows, aspects, keys, errors = [], [], [], []
    with tempfile.TemporaryFile() as pixel_file:
        for row, decoded in enumerate(decode_images(table[["image", "path"]], size)):
            if isinstance(decoded, str):
                errors.append(decoded)
                continue
            pixel_file.write(decoded.pixels.tobytes())
            rows.append(row)
            aspects.append(decoded.aspect_ratio)
            keys.append(decoded.content_hash)
        if not rows:
            raise InputError(f"No image of {dataset.name} is readable. {' '.join(errors[:1])}")
        pixel_file.flush()
        images = np.memmap(pixel_file, np.uint8, "r", shape=(len(rows), size, size, 3))
        pairs = find_duplicate_pairs(images, np.array(aspects), keys, **options)
    groups = label_clusters(np.array(rows)[pairs], len(table))
    table = table.assign(duplicate_group=groups, cluster=groups)
    if use_ids:
        clusters = link_clusters(table["cluster"], table["lesion"], table["patient"])
        table["cluster"] = pd.factorize(clusters)[0]
    return DuplicateListing(dataset, table, errors)


def _choose_image_size(paths: pd.Series) -> int:
    """Return `MAX_SIDE`, or less if every image is smaller: upscaled noise matches by chance."""
    size = MIN_SIDE
    for path in paths.dropna():
        # Decoding reports an unreadable file.
        with contextlib.suppress(InputError), open_image(Path(path)) as image:
            size = max(size, math.isqrt(image.width * image.height))
        if size >= MAX_SIDE:
            return MAX_SIDE
    return size
