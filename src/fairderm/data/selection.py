"""Select the rows and columns that a store excludes, and report them."""

import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pandas as pd

from fairderm.data.census import count_groups, count_values, format_counts
from fairderm.data.ids import normalize_image_ids
from fairderm.data.store import Store
from fairderm.errors import InputError

log = logging.getLogger(__name__)

# Ids that are unique across data sets: ISIC ids, PAD-UFES-20 ids and MD5 hashes.
GLOBAL_ID_PATTERN = re.compile(r"ISIC_\d{7}|PAT_\d+_\d+_\d+|[0-9a-f]{32}", re.IGNORECASE)
MAX_LISTED_ERRORS = 100
REQUIRED_COLUMNS = ("image", "path", "label", "lesion", "patient", "mask")


def drop_unused_columns(table: pd.DataFrame, used_columns: Collection[str]) -> pd.DataFrame:
    """Return `table` with only `REQUIRED_COLUMNS` and `used_columns`, which match in any case."""
    names = {name.casefold() for name in used_columns}
    return table.drop(
        columns=[
            header
            for header in table
            if header not in REQUIRED_COLUMNS and str(header).casefold() not in names
        ]
    )


def filter_labels(
    table: pd.DataFrame, labels: Collection[str] | None, path: Path
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Keep the rows whose diagnosis is in `labels`, ignoring case.

    Args:
        table: A `Dataset.table`.
        labels: Diagnoses to keep. None keeps every labelled row, or all rows if none is labelled.
        path: The data set's path, for the error message.

    Returns:
        The kept rows, with `label` spelled as in `labels`, and the counts of excluded rows.

    Raises:
        InputError: No row has one of `labels`.
    """
    is_labelled = table["label"].notna()
    if labels is None and not is_labelled.any():
        return table, {}
    matched_labels = table["label"]
    if labels is not None:
        label_by_key = {str(label).casefold(): str(label) for label in labels}
        matched_labels = matched_labels.map(
            lambda label: label_by_key.get(label.casefold()), na_action="ignore"
        )
    if matched_labels.isna().all():
        raise InputError(
            f"{path} has no image labelled {', '.join(map(str, labels or ()))}. Its diagnoses are: "
            f"{', '.join(count_values(table['label'])) or 'none'}. Use those labels in params.yaml."
        )
    return table.assign(label=matched_labels)[matched_labels.notna()], {
        "unlabelled": int((~is_labelled).sum()),
        "other_diagnoses": count_values(table["label"][matched_labels.isna()]),
    }


def find_overlapping_ids(table: pd.DataFrame, store: Store | None) -> pd.Series:
    """Return a boolean mask of the rows of `table` whose global image id is also in `store`."""
    if store is None:
        return pd.Series(False, index=table.index)
    global_ids = {key for key in _build_id_keys(store.table) if GLOBAL_ID_PATTERN.fullmatch(key)}
    return _build_id_keys(table).isin(global_ids)


def find_overlapping_contents(table: pd.DataFrame, store: Store | None) -> pd.Series:
    """Return a boolean mask of the rows of `table` whose `content` hash is also in `store`."""
    return table["content"].isin([] if store is None else store.table["content"])


def _build_id_keys(table: pd.DataFrame) -> pd.Series:
    return normalize_image_ids(table["image"]).map(lambda key: key.rpartition("/")[2].lower())


def report_decoding_errors(failed_rows: pd.DataFrame, errors: list[str], skip_bad: bool) -> None:
    """Raise or log the errors of the images that could not be decoded.

    Args:
        failed_rows: The table rows of those images.
        errors: One message per row.
        skip_bad: Whether to log the errors, with counts by class and group, instead of raising.

    Raises:
        InputError: `errors` is not empty and `skip_bad` is false.
    """
    if not errors:
        return
    lines = errors[:MAX_LISTED_ERRORS]
    if (omitted_count := len(errors) - MAX_LISTED_ERRORS) > 0:
        lines.append(f"and {omitted_count} more: see `fairderm data check --json`.")
    error_list = "".join(f"\n  {line}" for line in lines)
    if not skip_bad:
        raise InputError(
            f"{len(errors)} of the images cannot be decoded:{error_list}\n"
            "Replace the files, or set data.skip_bad_images to true to skip them."
        )
    log.warning("Skipping %d of the images:%s", len(errors), error_list)
    counts_by_column = {"class": count_values(failed_rows["label"]), **count_groups(failed_rows)}
    for name, counts in counts_by_column.items():
        log.warning("  Skipped by %s: %s", name, format_counts(counts))
