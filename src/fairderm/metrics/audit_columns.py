"""Convert the audit's array arguments to aligned columns, and those to groups and clusters."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fairderm.data.class_names import format_values
from fairderm.data.clusters import link_clusters
from fairderm.data.columns import get_table_name
from fairderm.data.groups import assign_groups
from fairderm.data.roles import find_role_column
from fairderm.data.values import count_missing_values, describe_missing_values, normalize_groups
from fairderm.errors import InputError

log = logging.getLogger(__name__)

MIN_GROUP_SIZE = 10


def align_columns(arguments: Mapping[str, ArrayLike]) -> dict[str, pd.Series]:
    """Return each of `arguments` as a named Series, all with one unique index.

    An N x 1 array is a column. A Series keeps its name, and others are named after their key.

    Raises:
        InputError: An argument is not one column, or the lengths or the indexes differ.
    """
    columns = {name: _convert_to_series(name, values) for name, values in arguments.items()}
    first_name, first_column = next(iter(columns.items()))
    if first_column.empty:
        raise InputError(f"{first_name} is empty; expected one value per image.")
    for name, column in columns.items():
        if len(column) != len(first_column):
            raise InputError(
                f"Got {len(first_column)} {first_name}, {len(column)} {name}; expected equal "
                "lengths. Pass one of each per image."
            )
    indexed_names = [
        name for name, values in arguments.items() if isinstance(values, pd.Series | pd.DataFrame)
    ]
    index = columns[next(iter(indexed_names), first_name)].index
    for name in indexed_names:
        if not columns[name].index.equals(index):
            raise InputError(
                f"The index of {name} differs from that of {indexed_names[0]}. Align them with "
                "reindex(), or pass to_numpy() arrays to pair the values by position."
            )
    if not index.is_unique:
        index = pd.RangeIndex(len(index))
    return {name: column.set_axis(index) for name, column in columns.items()}


def parse_groups(
    columns: Mapping[str, pd.Series], cut: float | Sequence[float] | None, skin_types: bool
) -> pd.DataFrame:
    """Return each row's group for each attribute in `columns`, or a missing value.

    Of several attributes, `cut` applies to the numeric ones that it divides, and `skin_types` to
    the one with a skin tone's header, or else to the first that has only Fitzpatrick types.

    Raises:
        InputError: `cut` or `skin_types` fits no column, or a column has fewer than two groups.
    """
    thresholds = np.unique(np.asarray(() if cut is None else cut, dtype=float)).tolist()
    if not np.isfinite(thresholds).all():
        raise InputError(f"--cut is {cut}; expected finite numbers.")
    if len(columns) == 1:
        if thresholds and skin_types:
            raise InputError("--cut and --skin-types both define the groups. Pass only one.")
        skin_type_name, cut_names = next(iter(columns)) if skin_types else None, list(columns)
    else:
        skin_type_name = _find_skin_type_column(columns) if skin_types else None
        other_columns = {name: columns[name] for name in columns if name != skin_type_name}
        cut_names = _find_cut_columns(other_columns, thresholds)
    groups = {}
    for name, values in columns.items():
        groups[name] = assign_groups(
            values, thresholds if name in cut_names else None, skin_types=name == skin_type_name
        )
        _validate_groups(values, groups[name])
    return pd.DataFrame(groups)


def encode_clusters(ids: pd.Series) -> np.ndarray:
    """Return a cluster index for each of `ids`. A row with a missing id is its own cluster."""
    if pd.api.types.is_integer_dtype(ids) and not ids.hasnans and ids.min() >= 0:
        return ids.to_numpy(dtype=np.int64)
    return link_clusters(ids)


def _convert_to_series(name: str, values: ArrayLike) -> pd.Series:
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    if isinstance(values, pd.Series):
        column = values.rename(name if values.name is None else str(values.name))
        return column.astype(object) if isinstance(column.dtype, pd.CategoricalDtype) else column
    array = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
    if array.shape[1:] == (1,):
        array = array[:, 0]
    if array.ndim != 1:
        raise InputError(f"{name} has shape {array.shape}; expected one value per image.")
    return pd.Series(array, name=name).infer_objects()


def _find_skin_type_column(columns: Mapping[str, pd.Series]) -> str:
    if name := find_role_column(pd.DataFrame(columns), "skin_tone"):
        return name
    for name, values in columns.items():
        codes = normalize_groups(values).dropna().astype(str)
        if codes.str.fullmatch(r"[1-6]|[iv]{1,3}", case=False).all() and codes.nunique() > 2:
            return name
    raise InputError(
        f"--skin-types fits none of the columns {list(columns)}. Name the column skin_type."
    )


def _find_cut_columns(columns: Mapping[str, pd.Series], thresholds: list[float]) -> list[str]:
    """Return the names of the `columns` that have numbers on both sides of one of `thresholds`."""
    names = []
    for name, values in columns.items():
        texts = normalize_groups(values).dropna().astype(str).str.replace(",", ".")
        numbers = pd.to_numeric(texts, errors="coerce")
        if any(numbers.min() < threshold <= numbers.max() for threshold in thresholds):
            names.append(name)
    if thresholds and not names:
        raise InputError(
            f"--cut is {thresholds}, which divides none of the columns {list(columns)}. "
            "Choose a value within a numeric column's range."
        )
    return names


def _validate_groups(values: pd.Series, groups: pd.Series) -> None:
    """Require two `groups`, and log the `values` that were read as missing and the small groups."""
    table_name = get_table_name(values)
    if groups.nunique() < 2:
        raise InputError(
            f"{table_name}: column {values.name!r} has {format_values(groups) or 'no known group'}"
            "; expected at least two groups. Check --group and --cut."
        )
    if missing_counts := count_missing_values(values, groups):
        log.warning("%s.", describe_missing_values(str(values.name), missing_counts))
    small_groups = groups[groups.map(groups.value_counts()) < MIN_GROUP_SIZE]
    if len(small_groups):
        log.warning(
            "Warning: %s, row %s: fewer than %d images are in %s. Small groups reduce the test's "
            "power: merge them, or leave their cells blank.",
            *(table_name, small_groups.index[0], MIN_GROUP_SIZE, format_values(small_groups)),
        )
