"""Find and read a table's labels: one column of classes, or one-hot columns."""

import itertools
import logging
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from fairderm.data.columns import find_column, get_column, get_table_name, normalize_column_name
from fairderm.data.roles import HEADERS_BY_ROLE
from fairderm.data.values import BOOLEAN_VALUES, normalize_codes
from fairderm.errors import InputError

log = logging.getLogger(__name__)

# Columns are taken for one-hot labels if this fraction of the rows marks exactly one of them.
MIN_ONE_HOT_FRACTION = 0.75

_INVALID_FLAG = -1.0
_MAX_FLAG_SPELLINGS = 20
_FLAG_BY_TEXT = BOOLEAN_VALUES | {"0": 0.0, "1": 1.0, "x": 1.0}
# One-hot columns of another role, such as sex_female and sex_male.
_OTHER_ROLE_PATTERN = re.compile(
    r"(is_)?(fe)?male$|(sex|gender|age|site|anatom|skin.?t(one|ype)|fitzpatrick|split|fold)[\W_]"
    r"|(is_)?(train|val|test)$",
    re.IGNORECASE,
)


def find_label_columns(table: pd.DataFrame, explicit: str | None = None) -> list[str]:
    """Return the header of the label column, or the headers of the one-hot labels, or nothing.

    Args:
        table: Any table.
        explicit: The user's name for the column, or comma-separated one-hot columns. By default a
            standard header is detected, and else a set of one-hot columns.

    Raises:
        InputError: Several columns, or several sets of one-hot columns, could be the label.
    """
    if explicit is not None:
        if header := find_column(table, explicit):
            return [header]
        headers = [find_column(table, name.strip()) for name in explicit.split(",")]
        return list(filter(None, headers)) if all(headers) else []
    if header := find_column(table, "label"):
        return [header]
    candidates = [name for name in table if normalize_column_name(name) in HEADERS_BY_ROLE["label"]]
    if len(candidates) > 1:
        raise InputError(
            f"{get_table_name(table)}: the label column could be any of {', '.join(candidates)}. "
            "Select one with --label-column, or with --label in `split` and `audit`."
        )
    return candidates or _find_one_hot_columns(table)


def read_label_cells(table: pd.DataFrame, headers: Sequence[str]) -> pd.Series:
    """Return each row's label text, from the `headers` that `find_label_columns` returned.

    A one-hot column's class is its header, without a prefix that all have, such as "dx_".

    Raises:
        InputError: A row marks several one-hot columns.
    """
    if len(headers) == 1:
        return table[headers[0]]
    log.info("%s: the labels are one-hot in %s.", get_table_name(table), ", ".join(headers))
    prefixes = {re.sub(r"(?<=[_:=]).*", "", header) for header in headers}
    prefix = prefixes.pop() if len(prefixes) == 1 else ""
    return decode_one_hot(
        table, {header: header.removeprefix(prefix).strip() or header for header in headers}
    )


def decode_one_hot(
    table: pd.DataFrame, label_by_column: Mapping[str, str], *, allow_unlabelled: bool = True
) -> pd.Series:
    """Return the label of the column that each row of `table` marks with 1, true, yes or x.

    Args:
        table: Any table.
        label_by_column: The label for each one-hot column.
        allow_unlabelled: Whether a row may mark no column. Its label is then null.

    Raises:
        InputError: A row marks several columns, or a cell is neither 0 nor 1.
    """
    flags = pd.DataFrame(
        {name: _parse_flags(get_column(table, name)) for name in label_by_column}
    ).fillna(0)
    marked_counts = (flags == 1).sum(axis=1)
    is_invalid = ~flags.isin([0, 1]).all(axis=1) | ~marked_counts.between(1 - allow_unlabelled, 1)
    if is_invalid.any():
        raise InputError(
            f"{get_table_name(table)}, row {is_invalid.idxmax()}: exactly one of "
            f"{', '.join(label_by_column)} must be 1, and the others 0."
        )
    labels = flags.idxmax(axis=1).map(dict(label_by_column)).where(marked_counts == 1)
    return labels.astype(object).rename(",".join(label_by_column))


def _parse_flags(cells: pd.Series) -> pd.Series:
    """Return `cells` as 0.0 and 1.0, with NaN if missing and `_INVALID_FLAG` for anything else."""
    distinct_cells = pd.Series(cells.dropna().unique(), dtype=object)
    texts = normalize_codes(distinct_cells).dropna()
    flag_by_cell = {
        distinct_cells[index]: _FLAG_BY_TEXT.get(text.casefold(), _INVALID_FLAG)
        for index, text in texts.items()
    }
    return cells.map(flag_by_cell).astype(float)


def _find_one_hot_columns(table: pd.DataFrame) -> list[str]:
    """Return the run of consecutive binary columns in which most rows mark exactly one."""
    role_headers = {find_column(table, *names) for names in HEADERS_BY_ROLE.values()}
    flags = pd.DataFrame(
        {
            header: column
            for header in table
            if header not in role_headers
            and not _OTHER_ROLE_PATTERN.match(header)
            and table[header].nunique() <= _MAX_FLAG_SPELLINGS
            # A typo must not hide a column, or its class would be dropped without an error.
            and (column := _parse_flags(table[header])).dropna().isin([0, 1]).mean()
            >= MIN_ONE_HOT_FRACTION
        }
    ).dropna(how="all")
    if flags.empty:
        return []
    is_marked = (flags == 1).to_numpy()
    cumulative_counts = np.pad(is_marked.cumsum(axis=1), ((0, 0), (1, 0))).T.copy()
    scored_runs = []
    for start, stop in itertools.combinations(range(flags.shape[1] + 1), 2):
        fraction = np.mean(cumulative_counts[stop] - cumulative_counts[start] == 1)
        if fraction >= MIN_ONE_HOT_FRACTION and is_marked[:, start:stop].any(axis=0).sum() > 1:
            scored_runs.append((fraction, stop - start, list(flags.columns[start:stop])))
    if not scored_runs:
        return []
    best_fraction, _, headers = max(scored_runs)
    for fraction, _, other_headers in scored_runs:
        if fraction == best_fraction and not set(other_headers) <= set(headers):
            raise InputError(
                f"{get_table_name(table)}: the one-hot labels could be {','.join(other_headers)} "
                f"or {','.join(headers)}. Pass one of these lists as the label column."
            )
    return headers
