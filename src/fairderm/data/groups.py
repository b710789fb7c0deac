"""Assign rows to the groups of a sensitive attribute."""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from fairderm.data.columns import get_table_name
from fairderm.data.patients import SKIN_TYPE_BANDS, holds_sexes, parse_sexes, parse_skin_types
from fairderm.data.values import normalize_groups, parse_numbers
from fairderm.errors import InputError

MAX_GROUP_COUNT = 50
GROUP_BY_SKIN_TYPE = (
    dict.fromkeys((1, 2, 3), "light (1-3)")
    | dict.fromkeys((4, 5, 6), "dark (4-6)")
    | {band: band for band in SKIN_TYPE_BANDS}
)


def assign_groups(
    values: pd.Series, cut: float | Sequence[float] | None = None, *, skin_types: bool = False
) -> pd.Series:
    """Return each row's group name, or a missing value where the attribute is unknown.

    Args:
        values: The sensitive attribute's column. Codes for sexes are expanded.
        cut: Thresholds that split a numeric column into "under A", "A to under B" and
            "B and over". If there are none, each distinct value is a group. `SKIN_TYPE_BANDS`
            are groups already, and are never cut.
        skin_types: Whether to group Fitzpatrick types as 1-3 and 4-6.

    Raises:
        InputError: `cut` is set and a value is not numeric, `skin_types` is set and a value is
            not a Fitzpatrick type, or there are more than `MAX_GROUP_COUNT` groups.
    """
    header = str(values.name)
    table, groups = values.to_frame(header), normalize_groups(values)
    if skin_types:
        return parse_skin_types(table, header).map(GROUP_BY_SKIN_TYPE).astype(object)
    thresholds = np.unique(() if cut is None else cut)
    if len(thresholds) and not groups.dropna().isin(SKIN_TYPE_BANDS).all():
        names = [
            f"under {thresholds[0]:g}",
            *(f"{low:g} to under {high:g}" for low, high in itertools.pairwise(thresholds)),
            f"{thresholds[-1]:g} and over",
        ]
        numbers = parse_numbers(table, header).where(groups.notna())
        return pd.cut(numbers, [-np.inf, *thresholds, np.inf], right=False, labels=names).astype(
            object
        )
    if holds_sexes(values):
        groups = parse_sexes(table, header).astype(object)
    if groups.nunique() > MAX_GROUP_COUNT:
        raise InputError(
            f"{get_table_name(table)}: column {header!r} has {groups.nunique()} groups; expected "
            f"at most {MAX_GROUP_COUNT}. Split a numeric column such as age with --cut, or with "
            "`cut` in params.yaml."
        )
    return groups
