"""Conversion of a user's table to the arguments of `fairderm.trap_split`."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fairderm.cli.columns import (
    BOOLEAN_CLASSES,
    format_values,
    read_classes,
    read_clusters,
    resolve_columns,
)
from fairderm.cli.printing import print_message
from fairderm.data.columns import get_table_name
from fairderm.data.ids import normalize_image_ids
from fairderm.data.roles import find_role_column
from fairderm.data.values import (
    count_missing_values,
    describe_missing_values,
    normalize_categories,
    normalize_codes,
    parse_column,
)
from fairderm.errors import InputError


def read_binary_labels(
    table: pd.DataFrame, label_column: str, positive_classes: Sequence[str]
) -> pd.Series:
    """Return 1 for each row of a positive class, and 0 for every other row.

    Args:
        table: One row per image.
        label_column: The column of classes, as for `resolve_class_columns`.
        positive_classes: Case-insensitive. If empty, "1" for numeric binary labels, and else
            the rarer of two classes.

    Raises:
        InputError: There is only one class, one of `positive_classes` does not occur, or it is
            empty and there are more than two classes.
    """
    (classes,) = read_classes(table, label_column)
    counts = classes.value_counts().sort_index()
    prefix = f"{get_table_name(table)}: column {label_column!r} has {format_values(classes)}"
    if len(counts) < 2:
        raise InputError(f"{prefix}; expected at least two classes. Check --label.")
    is_positive = pd.Series(False, index=classes.index)
    for positive_class in positive_classes:
        normalized = normalize_categories(pd.Series([positive_class.strip()]))
        name = normalized.fillna("").iloc[0].casefold()
        is_match = classes.str.casefold().isin({name, BOOLEAN_CLASSES.get(name)})
        if not is_match.any():
            raise InputError(
                f"{prefix}, but not {positive_class!r}. Set --positive to one of them."
            )
        is_positive |= is_match
    if positive_classes:
        return is_positive.astype(int)
    if len(counts) > 2:
        raise InputError(f"{prefix}. With more than two classes, --positive is required.")
    if "1" in counts and ("0" in counts or "-1" in counts):
        return (classes == "1").astype(int)
    print_message(
        f"The positive class is the rarer one, {counts.idxmin()!r}. Set --positive to change it."
    )
    return (classes == counts.idxmin()).astype(int)


def read_confounders(table: pd.DataFrame, column_names: str) -> pd.DataFrame:
    """Return the comma-separated `column_names` of `table`, each as numbers or as categories.

    Raises:
        InputError: Every column is constant.
    """
    columns = {}
    for header in resolve_columns(table, column_names):
        values = parse_column(table, header)
        _report_missing_values(table[header], values)
        if values.nunique() < 2:
            print_message(f"Warning: {header!r} is constant, so it does not affect the split.")
        columns[header] = values
    confounders = pd.DataFrame(columns)
    if (confounders.nunique() < 2).all():
        raise InputError(
            f"{get_table_name(table)}: columns {list(columns)} are constant. "
            "Set --attributes to at least one column that varies."
        )
    return confounders


def read_stable_clusters(
    table: pd.DataFrame,
    id_columns: str | None,
    label_headers: list[str],
    labels: pd.Series,
    confounders: pd.DataFrame,
) -> tuple[np.ndarray, list[str]]:
    """Return cluster ids that are invariant to row order and to renaming lesions.

    Args:
        table: One row per image. Rows with the same image id are in one cluster.
        id_columns: As for `read_clusters`.
        label_headers: The label's columns, which are never ids.
        labels: A sort key for numbering the clusters, indexed like `table`.
        confounders: Its numeric columns are further sort keys.

    Returns:
        The cluster ids, of shape (N,), and the id columns used.
    """
    clusters, headers = read_clusters(table, id_columns, label_headers)
    for header in headers:
        _report_missing_values(table[header], normalize_codes(table[header]))
    key_columns = [labels, confounders.select_dtypes("number"), table]
    if image_column := find_role_column(table, "image"):
        key_columns.insert(0, normalize_image_ids(table[image_column]))
    sort_keys = pd.concat(key_columns, axis=1, ignore_index=True).reset_index(drop=True)
    order = sort_keys.sort_values(list(sort_keys.columns)).index.to_numpy()
    return pd.factorize(clusters[order])[0][order.argsort()], headers


def _report_missing_values(cells: pd.Series, parsed: pd.Series) -> None:
    if counts := count_missing_values(cells, parsed):
        print_message(
            f"{describe_missing_values(str(cells.name), counts)} (of {len(cells):,} rows)."
        )
