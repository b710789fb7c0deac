"""Parse the sex, age and Fitzpatrick skin type columns of clinical tables."""

import re

import pandas as pd

from fairderm.data.columns import get_column, get_table_name, normalize_column_name
from fairderm.data.values import (
    MAX_PLACEHOLDER_COUNT,
    is_placeholder,
    normalize_codes,
    parse_numbers,
)
from fairderm.errors import InputError

SKIN_TYPE_BANDS = ("I-II", "III-IV", "V-VI")

_SEX_BY_CODE = {
    "f": "female", "w": "female", "woman": "female", "m": "male", "man": "male", "u": None,
    "other_or_unspecified": None,
}  # fmt: skip
_SKIN_TYPE_BY_CODE = {
    code: float(skin_type)
    for skin_type, numeral in enumerate(("i", "ii", "iii", "iv", "v", "vi"), 1)
    for code in (numeral, str(skin_type))
}
# DDI writes types I and II as 12.
_BAND_BY_CODE = {
    code: band
    for band, digits in zip(SKIN_TYPE_BANDS, ("12", "34", "56"), strict=True)
    for code in (band.lower(), digits, "-".join(digits))
}
_SKIN_TYPE_PREFIX_PATTERN = re.compile(r"^(fitzpatrick|fst|skin|type|[\s_])+", re.IGNORECASE)
# Other scales, whose levels can all lie between 1 and 6: MILK10k's and Monk's.
_OTHER_SCALE_PATTERN = re.compile(r"^skintoneclass$|monk")
_MAX_AGE_YEARS = 125


def holds_sexes(values: pd.Series) -> bool:
    """Return whether `values` is named sex or gender, or contains "female" or "male"."""
    categories = set(normalize_codes(values).dropna().map(str.lower))
    has_sex_header = normalize_column_name(str(values.name)) in ("sex", "gender")
    return has_sex_header or bool(categories & {"female", "male"})


def parse_sexes(table: pd.DataFrame, name: str) -> pd.Series:
    """Return column `name` of `table` in lower case, with codes such as F and M expanded."""
    codes = normalize_codes(get_column(table, name))
    return codes.map(lambda code: _SEX_BY_CODE.get(code.lower(), code.lower()), na_action="ignore")


def parse_ages(table: pd.DataFrame, name: str) -> pd.Series:
    """Return column `name` of `table` as float years, with NaN for missing and negative values.

    Raises:
        InputError: A value is not numeric, or exceeds 125.
    """
    ages = parse_numbers(table, name)
    if (ages > _MAX_AGE_YEARS).any():
        raise InputError(
            f"{get_table_name(table)}, row {ages.idxmax()}: {ages.max():g} in column {name!r} "
            f"exceeds the maximum age of {_MAX_AGE_YEARS} years. Leave an unknown age blank."
        )
    return ages.where(ages >= 0)


def parse_skin_types(table: pd.DataFrame, name: str) -> pd.Series:
    """Return column `name` of `table` as Fitzpatrick types, with NaN where unknown.

    Returns:
        Floats from 1 to 6, or one of `SKIN_TYPE_BANDS` per row if the column has pairs of types,
        such as 12, 34 and 56.

    Raises:
        InputError: The column is on another scale, or a value is neither a type nor missing.
    """
    column = get_column(table, name)
    codes = normalize_codes(column).map(_normalize_skin_type_code, na_action="ignore")
    distinct_codes = set(codes.dropna())
    # With both 0 and 6 there are seven levels, so 0 can only mark an unknown type.
    starts_at_zero = "0" in distinct_codes and distinct_codes.isdisjoint({"6", "ii", "iii"})
    if starts_at_zero or _OTHER_SCALE_PATTERN.search(normalize_column_name(name)):
        raise InputError(
            f"{get_table_name(table)}: column {name!r} "
            f"{'holds 0, so it is not' if starts_at_zero else 'is named after a scale that is not'}"
            " Fitzpatrick's scale of 1 to 6, and its lightest level is unknown. Group by its own "
            "levels, without --skin-types, or turn it off with --skin-tone-column none. If 0 "
            "means unknown, leave those cells blank."
        )
    has_bands = codes.isin(list(_BAND_BY_CODE)).sum() > codes.isin(list(_SKIN_TYPE_BY_CODE)).sum()
    value_by_code = _BAND_BY_CODE if has_bands else _SKIN_TYPE_BY_CODE
    other_codes = distinct_codes - {*value_by_code, "0"}
    # A Roman numeral out of range, or a range such as II-III, is no word for a missing value.
    invalid_codes = {
        code for code in other_codes if not is_placeholder(code) or re.search(r"\b[iv]+\b", code)
    }
    if other_codes == distinct_codes or len(other_codes) > MAX_PLACEHOLDER_COUNT:
        invalid_codes = other_codes
    if invalid_codes:
        row_number = codes.isin(invalid_codes).idxmax()
        raise InputError(
            f"{get_table_name(table)}, row {row_number}: {column[row_number]!r} in column {name!r} "
            "is not a Fitzpatrick type. Use 1 to 6 or I to VI, leave it blank, or turn the column "
            "off with --skin-tone-column none."
        )
    return codes.map(value_by_code).astype(object if has_bands else float)


def _normalize_skin_type_code(cell: str) -> str:
    """Return `cell` in lower case, without a prefix such as "Type", with a hyphen in a range."""
    code = re.sub(r"\s*[-–/]\s*", "-", _SKIN_TYPE_PREFIX_PATTERN.sub("", cell).lower())
    return re.sub(r"^0*(\d+)(\.0*)?$", r"\1", code)
