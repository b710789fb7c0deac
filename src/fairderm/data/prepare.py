"""Decode a data set once and write it as a `Store`."""

import logging
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd

from fairderm.data.attributes import add_attributes
from fairderm.data.census import count_duplicates, count_groups, count_values, describe_problems
from fairderm.data.clusters import link_clusters
from fairderm.data.files import match_masks
from fairderm.data.image_cache import ImageCache, hash_row_files
from fairderm.data.layouts import read_dataset
from fairderm.data.preprocessing import Preprocessing
from fairderm.data.pseudonyms import pseudonymize_ids
from fairderm.data.selection import (
    drop_unused_columns,
    filter_labels,
    find_overlapping_contents,
    find_overlapping_ids,
    report_decoding_errors,
)
from fairderm.data.store import Store, find_store
from fairderm.errors import InputError
from fairderm.storage import compute_hash, to_jsonable, write_atomically, write_json

log = logging.getLogger(__name__)

DATASET_FIELDS = ("name", "layout", "licence", "credit", "kind", "phantom")


def prepare_dataset(
    path: Path,
    output_directory: Path,
    *,
    size: int,
    masks: Path | None = None,
    artifacts: Path | None = None,
    attributes: Sequence[str] = (),
    columns: Mapping[Any, str | None] | None = None,
    encoding: str | None = None,
    labels: Collection[str] | None = None,
    skip_bad: bool = False,
    exclude: Store | None = None,
    keep_columns: Collection[str] | None = None,
    pseudonym_key: str | None = None,
    preprocessing: Preprocessing | None = None,
    cache: ImageCache | None = None,
    scratch_directory: Path | None = None,
) -> Store:
    """Decode a data set, join its masks and attributes, and write the result as a store.

    Args:
        path: A data set's directory, its table, or a phantom configuration file.
        output_directory: The store's directory. Files that are up to date are not rewritten.
        size: Side of the stored images, in pixels.
        masks: Directory of masks that override those of the data set.
        artifacts: Path of a table of artifact labels or scores.
        attributes: Names of the attribute columns to parse and join.
        columns: The table's header for each role, as in `read_dataset`.
        encoding: The text encoding of the tables, as in `read_table`.
        labels: Diagnoses to keep. By default, all are kept.
        skip_bad: Whether to skip missing and corrupt images instead of raising an error.
        exclude: Store whose images are excluded, matched by global id or content hash.
        keep_columns: The columns to store besides `attributes` and those that every store has.
            By default, all are stored.
        pseudonym_key: The key that pseudonymizes patient and lesion ids. None stores the ids.
        preprocessing: An imported model's resize and crop. By default nothing is cropped.
        cache: Images that were decoded before, with the same `size` and `preprocessing`. By
            default, all are decoded.
        scratch_directory: Where files are written before their atomic rename.

    Returns:
        The new store.

    Raises:
        InputError: An input is invalid, an image is missing or corrupt and `skip_bad` is false,
            or no image remains.
    """
    dataset = read_dataset(path, columns, encoding)
    counts: dict[str, Any] = {"listed": len(dataset.table), **dataset.problems}
    table, join_counts = add_attributes(
        dataset.table,
        attributes,
        artifacts and Path(artifacts),
        (columns or {}).get("image"),
        encoding,
    )
    counts |= join_counts
    if join_counts.get("images_without_artifact_row") == len(table):
        log.warning("No image id in %s matches an image of %s.", artifacts, dataset.name)
    table["mask"], unmatched_mask_count = _resolve_mask_paths(table, masks)
    counts["masks_without_image"] = counts.get("masks_without_image", 0) + unmatched_mask_count
    if keep_columns is not None:
        table = drop_unused_columns(table, [*attributes, *keep_columns])
    # Link before filtering, because an excluded row may be the only link between two others.
    table["cluster"] = link_clusters(table["lesion"], table["patient"])
    if pseudonym_key is not None:
        for role in ("lesion", "patient"):
            table[role] = pseudonymize_ids(table[role], pseudonym_key)
    table, filter_counts = filter_labels(table, labels, path)
    counts |= filter_counts
    candidate_count = len(table)
    table = hash_row_files(table[~find_overlapping_ids(table, exclude)].reset_index(drop=True))
    table = table[~find_overlapping_contents(table, exclude)]
    counts["overlap"] = candidate_count - len(table)

    output_directory = Path(output_directory)
    scratch_directory = scratch_directory or output_directory.parent
    scratch_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=scratch_directory) as checkpoints:
        cache = cache or ImageCache(size, Path(checkpoints), preprocessing)
        errors, decoded_count = cache.decode_missing(table)
        failed_rows, table = table[errors.notna()], table[errors.isna()]
        report_decoding_errors(failed_rows, errors.dropna().tolist(), skip_bad)
        if table.empty:
            raise InputError(
                f"No image of {path} remains: {counts['overlap']} are also in the training data, "
                f"and {len(failed_rows)} are missing or unreadable. Use another data set."
            )
        table = _build_store_table(table, dataset.root, cache)
        counts["bad_images"] = len(failed_rows)
        counts["empty_masks"] = sum(not cache.masks[key].any() for key in table["mask_key"] if key)
        metadata = {key: getattr(dataset, key) for key in DATASET_FIELDS}
        metadata |= _describe_store(table, failed_rows, cache, counts | count_duplicates(table))
        _write_store(output_directory, table, metadata, cache, scratch_directory)
    log.info(
        "%s: decoded %d of %d images. %d have a mask.",
        *(dataset.name, decoded_count, len(table), metadata["masks"]),
    )
    for line in describe_problems(metadata["counts"]):
        log.info("  %s", line)
    return Store(output_directory)


def _resolve_mask_paths(
    table: pd.DataFrame, mask_directory: Path | None
) -> tuple[list[str | None], int]:
    """Return each row's mask, preferring `mask_directory`, and the count of unmatched masks."""
    dataset_masks = [
        mask if isinstance(mask, str) else None for mask in table.get("mask", [None] * len(table))
    ]
    if mask_directory is None:
        return dataset_masks, 0
    overrides, unmatched_masks = match_masks(Path(mask_directory), table["image"].tolist())
    if not any(overrides):
        log.warning(
            "No mask in %s matches an image. Name the mask of X.jpg X_mask.png.", mask_directory
        )
    mask_paths = [
        str(override) if override else default
        for override, default in zip(overrides, dataset_masks, strict=True)
    ]
    return mask_paths, len(unmatched_masks)


def _build_store_table(table: pd.DataFrame, root: Path, cache: ImageCache) -> pd.DataFrame:
    """Add the aspect ratios, merge the clusters of identical files, and set paths and dtypes."""
    table = table.reset_index(drop=True)
    table.attrs = {}  # Parquet would store them, and they hold the source's absolute path.
    table["aspect"] = [float(cache.aspect_ratios[key]) for key in table["content"]]
    table["has_mask"] = table.pop("mask").notna()
    table["path"] = [_get_stored_path(path, root) for path in table["path"]]
    table["cluster"] = link_clusters(table["cluster"], table["content"])
    text_columns = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    # Text columns have the object dtype, even if every value is null.
    table = table.astype(dict.fromkeys({*text_columns, "label", "lesion", "patient"}, object))
    return table.assign(
        **{name: table[name].where(table[name].notna(), None) for name in text_columns}
    )


def _get_stored_path(path: str, root: Path) -> str:
    """Return `path` relative to `root`, or only its file name if it is not below `root`."""
    relative_path = PurePosixPath(path.removeprefix(f"{root}/"))
    is_outside = relative_path.is_absolute() or ".." in relative_path.parts
    return relative_path.name if is_outside else str(relative_path)


def _describe_store(
    table: pd.DataFrame, failed_rows: pd.DataFrame, cache: ImageCache, counts: dict[str, Any]
) -> dict[str, Any]:
    """Return the entries of `meta.json` that depend on the decoded rows."""
    table_text = table.drop(columns="path").to_csv()
    return {
        "size": cache.size,
        "decoding": cache.decoding_version,
        "digest": compute_hash(cache.size, cache.decoding_version, table_text),
        "images": len(table),
        "masks": int(table["has_mask"].sum()),
        "classes": count_values(table["label"]),
        "counts": counts,
        "skipped": {
            "images": failed_rows["image"].tolist(),
            "classes": count_values(failed_rows["label"]),
            "groups": count_groups(failed_rows),
        },
    }


def _write_store(
    directory: Path,
    table: pd.DataFrame,
    metadata: dict[str, Any],
    cache: ImageCache,
    scratch_directory: Path,
) -> None:
    """Write a store. If the one in `directory` has the same arrays, write only what differs."""
    previous, table_bytes = find_store(directory), table.to_parquet(index=False)
    if previous is None or not (cache.is_compatible(previous) and _has_same_rows(previous, table)):
        with write_atomically(directory, scratch_directory) as temporary_directory:
            temporary_directory.mkdir()
            cache.write_arrays(table, temporary_directory)
            (temporary_directory / "table.parquet").write_bytes(table_bytes)
            write_json(temporary_directory / "meta.json", metadata)
        return
    if (directory / "table.parquet").read_bytes() != table_bytes:
        with write_atomically(directory / "table.parquet", scratch_directory) as temporary_path:
            temporary_path.write_bytes(table_bytes)
    if previous.meta != to_jsonable(metadata):
        write_json(directory / "meta.json", metadata)


def _has_same_rows(store: Store, table: pd.DataFrame) -> bool:
    """Return whether `store` holds the images and masks of `table`, in the same order."""
    columns = ["content", "has_mask", "mask_key"]
    return store.table.reindex(columns=columns).to_csv() == table[columns].to_csv()
