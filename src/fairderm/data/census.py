"""Count a data set's classes, groups and problems, and format the counts."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

GROUP_COLUMNS = ("sex", "skin_tone")
PROBLEM_DESCRIPTIONS = {
    "missing_images": "Listed images without a file",
    "bad_images": "Missing or unreadable images, left out",
    "broken_images": "Unreadable images or masks",
    "unlabelled": "Images without a diagnosis",
    "other_diagnoses": "Other diagnoses, left out",
    "overlap": "Images that are also in the training data, left out",
    "repeated_rows": "Duplicate rows, counted once",
    "images_without_row": "Image files without a table row",
    "rows_without_metadata": "Images missing from a joined table",
    "masks_without_image": "Masks that match no image",
    "empty_masks": "Masks without a lesion",
    "artifact_rows_without_image": "Artifact rows that match no image",
    "images_without_artifact_row": "Images missing from the artifact table",
    "duplicate_files": "Duplicate files, kept on one side of each split",
    "conflicting_duplicates": "Sets of identical files whose diagnoses differ",
}


def count_values(values: pd.Series) -> dict[str, int]:
    """Return the count of each non-missing value in `values`, in sorted order, keyed by text."""
    counts = values.dropna().value_counts().sort_index()
    return {
        f"{value:g}" if isinstance(value, float) else str(value): int(count)
        for value, count in counts.items()
    }


def count_groups(table: pd.DataFrame) -> dict[str, dict[str, int]]:
    """Return the row count of each group, for each of `GROUP_COLUMNS` that `table` has."""
    return {name: count_values(table[name]) for name in GROUP_COLUMNS if name in table}


def count_duplicates(table: pd.DataFrame) -> dict[str, int]:
    """Count redundant files, and sets of them whose `label` differs, from `table["content"]`."""
    duplicates = table[table["content"].notna() & table["content"].duplicated(keep=False)]
    label_counts = duplicates.groupby("content")["label"].nunique()
    return {
        "duplicate_files": len(duplicates) - duplicates["content"].nunique(),
        "conflicting_duplicates": int((label_counts > 1).sum()),
    }


def list_conflicting_duplicates(table: pd.DataFrame) -> list[dict[str, str]]:
    """Return {image: label} for each set of rows with equal `content` and different labels."""
    labelled = table.dropna(subset=["content", "label"])
    conflicts = labelled[labelled.groupby("content")["label"].transform("nunique") > 1]
    return [
        dict(zip(rows["image"], rows["label"], strict=True))
        for _, rows in conflicts.groupby("content", sort=False)
    ]


def format_counts(counts: Mapping[str, int]) -> str:
    """Format `counts` as "female 1,200, male 900", or as "none known" if it is empty."""
    return ", ".join(f"{name} {count:,}" for name, count in counts.items()) or "none known"


def describe_problems(problems: Mapping[str, Any]) -> list[str]:
    """Return one line for each key of `PROBLEM_DESCRIPTIONS` with a nonzero count in `problems`."""
    return [
        f"{description}: {format_counts(count) if isinstance(count, dict) else f'{count:,}'}"
        for key, description in PROBLEM_DESCRIPTIONS.items()
        if (count := problems.get(key))
    ]
