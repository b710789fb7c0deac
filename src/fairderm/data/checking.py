"""Compute the summary that `fairderm data check` prints."""

from typing import Any

import pandas as pd

from fairderm.data.census import (
    count_duplicates,
    count_groups,
    count_values,
    list_conflicting_duplicates,
)
from fairderm.data.dataset import STANDARD_COLUMNS, Dataset
from fairderm.data.decoding import decode_images
from fairderm.data.files import find_unsupported_images, list_files
from fairderm.data.missingness import find_predictive_missingness
from fairderm.data.values import mask_missing

# JPEGs decode fastest at 1/8 scale, and a corrupt file fails at any scale.
_PROBE_SIZE = 8


def check_dataset(dataset: Dataset, *, decode: bool = True) -> dict[str, Any]:
    """Count a data set's rows, classes, groups and problems.

    Args:
        dataset: The data set to check.
        decode: Whether to decode every image, which detects corrupt and duplicate files.

    Returns:
        The JSON object of `fairderm data check --json`. `images` is the row count, `files` counts
        the rows whose file exists, and `usable` those whose file was not found to be corrupt.
        Ids, classes and groups are counted over the usable rows, or over all if there are none.
    """
    table = dataset.table
    usable_rows = rows_with_file = table[table["path"].notna()]
    problems: dict[str, Any] = {
        "missing_images": len(table) - len(rows_with_file),
        "unlabelled": int(table["label"].isna().sum()),
        **dataset.problems,
    }
    errors: list[str] = []
    conflicts = []
    if decode:
        content_hashes = []
        for decoded in decode_images(rows_with_file, _PROBE_SIZE):
            if isinstance(decoded, str):
                errors.append(decoded)
            content_hashes.append(None if isinstance(decoded, str) else decoded.content_hash)
        hashed_rows = rows_with_file.assign(content=content_hashes).dropna(subset="content")
        problems |= {"broken_images": len(errors), **count_duplicates(hashed_rows)}
        conflicts = list_conflicting_duplicates(hashed_rows)
        usable_rows = hashed_rows.drop(columns="content")
    counted_rows = usable_rows if len(usable_rows) else table
    listed_paths = set(rows_with_file["path"])
    unlisted_files = [
        file for file in list_files(dataset.root) if f"{dataset.root}/{file}" not in listed_paths
    ]
    return {
        "layout": dataset.layout,
        "name": dataset.name,
        "licence": dataset.licence,
        "kind": dataset.kind,
        "phantom": dataset.phantom,
        "images": len(table),
        "files": len(rows_with_file),
        "usable": len(usable_rows),
        "masks": int(counted_rows["mask"].notna().sum()) if "mask" in table else 0,
        "lesions": counted_rows["lesion"].nunique(),
        "patients": counted_rows["patient"].nunique(),
        "classes": count_values(counted_rows["label"]),
        "listed_classes": count_values(table["label"]),
        "groups": count_groups(counted_rows),
        "not_given": {
            name: int(counted_rows[name].isna().sum())
            for name in ("lesion", "patient", "sex", "age", "skin_tone")
            if name in table
        },
        "read_as_missing": dataset.missing_values,
        "predictive_missingness": _check_missingness(table, counted_rows),
        "columns": dataset.headers,
        "other_columns": [name for name in table.columns if name not in STANDARD_COLUMNS],
        "problems": problems,
        "missing": table["image"][table["path"].isna()].tolist(),
        "broken": errors,
        "conflicts": conflicts,
        "unsupported": find_unsupported_images(dataset.root, unlisted_files),
    }


def _check_missingness(table: pd.DataFrame, counted_rows: pd.DataFrame) -> list[dict[str, Any]]:
    """Test each attribute of `counted_rows`, and the absence of an image file in `table`."""
    attributes = counted_rows.drop(columns=["image", "path", "label"])
    is_missing = pd.DataFrame(
        {
            name: (cells if name in STANDARD_COLUMNS else mask_missing(cells)).isna()
            for name, cells in attributes.items()
        }
    )
    return [
        *find_predictive_missingness(is_missing, counted_rows["label"]),
        *find_predictive_missingness(table["path"].isna().to_frame("the file"), table["label"]),
    ]
