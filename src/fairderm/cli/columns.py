"""Readers of the columns that `split` and `audit` both take from a user's table."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from fairderm.cli.arguments import parse_names
from fairderm.data.columns import find_column, get_column, get_table_name
from fairderm.data.labels import find_label_columns, read_label_cells
from fairderm.data.roles import build_clusters, find_id_columns
from fairderm.data.values import normalize_labels
from fairderm.errors import InputError

DEFAULT_LABEL_COLUMN = "label"
# UNK is a class in ISIC 2019's test set.
PLACEHOLDER_CLASSES = {"unk"}
BOOLEAN_CLASSES = {"true": "1", "yes": "1", "1": "1", "false": "0", "no": "0", "0": "0"}
MAX_LISTED_VALUES = 8


def resolve_columns(table: pd.DataFrame, column_names: str) -> list[str]:
    """Return the distinct headers of `table` that match the comma-separated `column_names`.

    Raises:
        InputError: A name matches no column.
    """
    names = parse_names(column_names) or [column_names]
    return list(dict.fromkeys(str(get_column(table, name).name) for name in names))


def resolve_class_columns(table: pd.DataFrame, name: str) -> list[str]:
    """Return the header that matches `name`, or the headers of one-hot columns that it lists.

    If `name` is `DEFAULT_LABEL_COLUMN` and `table` has no such column, the label is detected.

    Raises:
        InputError: No column matches.
    """
    headers = find_label_columns(table, None if name == DEFAULT_LABEL_COLUMN else name)
    return headers or resolve_columns(table, name)


def read_clusters(
    table: pd.DataFrame, id_columns: str | None, exclude: Collection[str] = ()
) -> tuple[np.ndarray, list[str]]:
    """Assign rows that have an id in common to one cluster, as `build_clusters` does.

    Args:
        table: One row per image.
        id_columns: Comma-separated column names, "none", or None to detect the lesion and patient.
        exclude: Names of columns that are never ids, such as the label.

    Returns:
        The cluster ids, of shape (N,), and the headers of the lesion, patient or other id columns.
    """
    names = parse_names(id_columns) or None
    # Resolved first, so that a named column that `exclude` rejects is reported once.
    headers = find_id_columns(table, columns=names, exclude=exclude)
    return build_clusters(table, columns=names and headers, exclude=exclude), headers


def read_classes(table: pd.DataFrame, *column_names: str) -> list[pd.Series]:
    """Return each of `column_names` as class names, normalized jointly across the columns.

    Names are resolved by `resolve_class_columns`. If every value is a boolean, the classes are "0"
    and "1".

    Raises:
        InputError: A cell is empty, or is a missing value.
    """
    columns = []
    for name in column_names:
        other_headers = {find_column(table, other) for other in column_names} - {
            find_column(table, name),
            None,
        }
        headers = resolve_class_columns(table.drop(columns=list(other_headers)), name)
        columns.append(read_label_cells(table, headers))
    cells = pd.concat(columns, keys=range(len(columns)))
    classes = normalize_labels(cells, keep=PLACEHOLDER_CLASSES)
    if (is_missing := classes.isna()).any():
        column_index, row = is_missing.idxmax()
        value = "empty" if pd.isna(cells[column_index, row]) else repr(cells[column_index, row])
        raise InputError(
            f"{get_table_name(table)}, row {row}: {columns[column_index].name!r} is {value}; "
            f"expected a class. Fill in or remove such cells ({is_missing.sum()} in total)."
        )
    casefolded = classes.str.casefold()
    if casefolded.isin(BOOLEAN_CLASSES).all():
        classes = casefolded.map(BOOLEAN_CLASSES)
    return [classes[column_index] for column_index in range(len(columns))]


def format_values(values: pd.Series) -> str:
    """Return the most frequent of `values`, quoted and comma-separated, for a message."""
    quoted_values = [repr(value) for value in values.value_counts().index]
    suffix = ", ..." if len(quoted_values) > MAX_LISTED_VALUES else ""
    return ", ".join(quoted_values[:MAX_LISTED_VALUES]) + suffix
