"""Look up a table's columns by name, ignoring case, whitespace and punctuation."""

import difflib
import re

import pandas as pd

from fairderm.errors import InputError

_MAX_LISTED_COLUMNS = 40


def normalize_column_name(name: str) -> str:
    """Return `name` case-folded, with only its letters and digits."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def find_column(table: pd.DataFrame, *names: str) -> str | None:
    """Return the header in `table` of the first of `names` that matches one, or None.

    Raises:
        InputError: A name has no exact match, and several matches after normalization.
    """
    for name in names:
        if name in table.columns:
            return name
        key = normalize_column_name(name)
        matches = [header for header in table.columns if normalize_column_name(header) == key]
        if len(matches) > 1:
            raise InputError(
                f"{get_table_name(table)}: the columns {matches} all match {name!r}. Rename one."
            )
        if matches:
            return matches[0]
    return None


def get_table_name(table: pd.DataFrame) -> str:
    """Return the name of `table` for error messages: its file path, if it has one."""
    return table.attrs.get("path", "The table")


def format_columns(table: pd.DataFrame) -> str:
    """Return the first headers of `table` as a comma-separated list, for error messages."""
    return ", ".join(map(str, table.columns[:_MAX_LISTED_COLUMNS]))


def get_column(table: pd.DataFrame, name: str) -> pd.Series:
    """Return the column of `table` whose header matches `name`.

    Raises:
        InputError: No header matches, or several do. The message suggests the most similar one.
    """
    match = find_column(table, name)
    if match is None:
        headers = {normalize_column_name(header): str(header) for header in table.columns}
        similar_keys = difflib.get_close_matches(normalize_column_name(name), headers, n=1)
        suggestion = f" Did you mean {headers[similar_keys[0]]!r}?" if similar_keys else ""
        raise InputError(
            f"{get_table_name(table)} has no column {name!r}.{suggestion} "
            f"Its columns are: {format_columns(table)}."
        )
    return table[match]


def select_columns(table: pd.DataFrame, *names: str) -> pd.DataFrame:
    """Return the columns of `table` that match `names`, omitting the names that match none."""
    return table[[header for name in names if (header := find_column(table, name))]]
