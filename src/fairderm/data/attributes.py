"""Join artifact labels, artifact scores and confounders to a data set's table."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fairderm.data.columns import find_column, format_columns, get_column, normalize_column_name
from fairderm.data.dataset import RESERVED
from fairderm.data.files import NameIndex
from fairderm.data.roles import HEADERS_BY_ROLE
from fairderm.data.tables import read_table
from fairderm.data.values import normalize_groups, parse_column
from fairderm.errors import InputError

log = logging.getLogger(__name__)

DIAGNOSIS_COLUMNS = {
    normalize_column_name(header) for header in (*HEADERS_BY_ROLE["label"], "label_string")
}
PATIENT_DETAILS = ("sex", "age", "skin_tone", "site")
# Readers rename a header such as "gender" to its role, "sex". Both names must still resolve.
ROLE_BY_HEADER = {
    normalize_column_name(header): role
    for role in PATIENT_DETAILS
    for header in HEADERS_BY_ROLE[role]
}


def add_attributes(
    table: pd.DataFrame,
    names: Sequence[str],
    artifacts: Path | None,
    image_column: str | None,
    encoding: str | None = None,
) -> tuple[pd.DataFrame, dict[str, int]]:
    """Add a parsed column for each attribute to a copy of `table`.

    Args:
        table: A `Dataset.table`.
        names: Attribute names. One that neither table has becomes a column of NaN.
        artifacts: Path of an artifact table, whose values override those of `table`.
        image_column: Preferred header of the artifact table's image id column.
        encoding: The artifact table's encoding, as in `read_table`.

    Returns:
        The new table, and the counts of unmatched rows on each side of the join. The counts
        are empty if `artifacts` is None.

    Raises:
        InputError: A name is reserved or a value is invalid, or the artifact table has none of
            `names`, an ambiguous image id, or conflicting rows for one image.
    """
    table = table.copy()
    for name in names:
        if name in RESERVED and name not in PATIENT_DETAILS:
            raise InputError(f"Attribute name {name!r} is reserved. Rename that column.")
        header = find_attribute(table, name)
        table[name] = parse_column(table, header) if header else np.nan
        if header and header != name and header not in RESERVED:
            del table[header]
    for name in table.columns.difference([*RESERVED, *names]):
        table[name] = _parse_unused_column(table, name)
    if artifacts is None:
        return table, {}
    artifact_table = read_table(artifacts, encoding)
    joined_names = [
        name
        for name in names
        if find_column(artifact_table, name)
        and normalize_column_name(name) not in DIAGNOSIS_COLUMNS
    ]
    if names and not joined_names:
        raise InputError(
            f"{artifacts} has none of the attributes {', '.join(names)}. "
            f"Its columns are: {format_columns(artifact_table)}."
        )
    image_ids = get_image_ids(artifact_table, image_column)
    row_indices = _match_image_rows(image_ids, table["image"].tolist(), artifacts)
    values = pd.DataFrame(
        {name: parse_column(artifact_table, name) for name in joined_names},
        index=artifact_table.index,
    )
    values = values.assign(image=row_indices).dropna(subset="image").drop_duplicates()
    if values["image"].duplicated().any():
        row_number = values.index[values["image"].duplicated()][0]
        raise InputError(
            f"{artifacts}, row {row_number}: image {image_ids[row_number]!r} has an earlier row "
            "with different values. Keep one row per image."
        )
    values = values.set_index(values["image"].astype(int)).reindex(range(len(table)))
    for name in joined_names:
        joined = values[name].set_axis(table.index)
        joined = joined.where(joined.notna(), table[name])
        table[name] = joined if joined.dtype == float else normalize_groups(joined)
    return table, {
        "artifact_rows_without_image": int(row_indices.isna().sum()),
        "images_without_artifact_row": len(table) - row_indices.nunique(),
    }


def find_attribute(table: pd.DataFrame, name: str) -> str | None:
    """Return the header in `table` that matches attribute `name` or its role, or None."""
    return find_column(table, name, ROLE_BY_HEADER.get(normalize_column_name(name), name))


def get_image_ids(artifact_table: pd.DataFrame, image_column: str | None) -> pd.Series:
    """Return the image id column of `artifact_table`: `image_column`, else a standard header.

    Raises:
        InputError: The table has no such column.
    """
    header = find_column(artifact_table, image_column or "image", *HEADERS_BY_ROLE["image"])
    return get_column(artifact_table, header or "image")


def _parse_unused_column(table: pd.DataFrame, name: str) -> pd.Series:
    """Parse column `name`. No setting selects it yet, so an invalid number is only a warning."""
    try:
        return parse_column(table, name)
    except InputError as error:
        log.warning("%s Until then, the column is treated as categorical.", error)
        return normalize_groups(table[name])


def _match_image_rows(image_ids: pd.Series, images: list[str], table_path: Path) -> pd.Series:
    """Return the index in `images` of each of `image_ids`, or NaN where none matches."""
    matches = image_ids.fillna("").map(NameIndex(images).find_matches)
    for row_number, indices in matches[matches.map(len) > 1].items():
        raise InputError(
            f"{table_path}, row {row_number}: {image_ids[row_number]!r} matches both "
            f"{images[indices[0]]} and {images[indices[1]]}. Include the directory in the id."
        )
    return matches.map(lambda indices: indices[0] if indices else np.nan)
