"""Join a second table, such as one of labels, to the table that lists the images."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from fairderm.data.columns import find_column, get_column, get_table_name
from fairderm.data.ids import normalize_image_ids
from fairderm.data.roles import HEADERS_BY_ROLE
from fairderm.data.values import normalize_codes
from fairderm.errors import InputError

# Pairs of a header in the left table and the corresponding header in the right table.
type JoinKeys = Sequence[tuple[str, str]]

_ID_HEADER_PATTERN = re.compile(r"(id|no|number|case|accession|specimen)\W*$", re.IGNORECASE)


def join_table(left: pd.DataFrame, right: pd.DataFrame, keys: JoinKeys) -> tuple[pd.DataFrame, int]:
    """Append the columns of `right` that `left` lacks, matching rows by `keys`.

    Ids match regardless of case, directory separator and image suffix.

    Returns:
        A table with the rows and index of `left`, and the count of its rows without a match.

    Raises:
        InputError: `right` has two different rows for one key.
    """
    left_ids = _build_row_keys(left, [left_header for left_header, _ in keys])
    right_ids = _build_row_keys(right, [right_header for _, right_header in keys])
    key_headers = {find_column(right, right_header) for _, right_header in keys}
    new_headers = [
        header for header in right if header not in key_headers and not find_column(left, header)
    ]
    is_kept = right_ids.notna() & ~pd.concat([right_ids, right[new_headers]], axis=1).duplicated()
    right_ids = right_ids[is_kept]
    if right_ids.duplicated().any():
        row_number, header = right_ids.duplicated().idxmax(), keys[0][1]
        raise InputError(
            f"{get_table_name(right)}, row {row_number}: {header} "
            f"{get_column(right, header)[row_number]!r} is listed twice, with different values. "
            "Keep one row for it."
        )
    new_columns = right.loc[is_kept, new_headers].set_axis(right_ids).reindex(left_ids)
    table = left.join(new_columns.set_axis(left.index))
    table.attrs["path"] = f"{get_table_name(left)} (joined with {Path(get_table_name(right)).name})"
    return table, int((~left_ids.isin(right_ids)).sum())


def find_join_keys(
    left: pd.DataFrame, right: pd.DataFrame, overrides: Mapping[str, str]
) -> JoinKeys | None:
    """Return the most specific id columns by which some rows of `left` and `right` match, or None.

    Args:
        left: The table that lists the images.
        right: A table with a row per image, lesion, patient, or other id, such as `case_id`.
        overrides: The user's header for each role.
    """
    for keys in _iterate_candidate_keys(left, right, overrides):
        left_ids = _build_row_keys(left, [left_header for left_header, _ in keys])
        right_ids = _build_row_keys(right, [right_header for _, right_header in keys])
        if left_ids.isin(right_ids.dropna()).any():
            return keys
    return None


def _iterate_candidate_keys(
    left: pd.DataFrame, right: pd.DataFrame, overrides: Mapping[str, str]
) -> Iterator[JoinKeys]:
    def find_pairs(role: str) -> list[tuple[str, str]]:
        names = (overrides[role],) if role in overrides else ()
        left_header, right_header = (
            find_column(table, *names, *HEADERS_BY_ROLE[role]) for table in (left, right)
        )
        return [(left_header, right_header)] if left_header and right_header else []

    lesion_keys, patient_keys = find_pairs("lesion"), find_pairs("patient")
    # A lesion id counts within its patient.
    yield from filter(None, (find_pairs("image"), lesion_keys and lesion_keys + patient_keys))
    role_headers = {right_header for _, right_header in lesion_keys + patient_keys}
    for header in right:
        is_other_id = _ID_HEADER_PATTERN.search(header) and header not in role_headers
        if is_other_id and (left_header := find_column(left, header)):
            yield [(left_header, header)]
    if patient_keys:
        yield patient_keys


def _build_row_keys(table: pd.DataFrame, headers: list[str]) -> pd.Series:
    """Return one normalized string per row from `headers`, or a null if one of them is missing."""
    parts = [
        normalize_codes(normalize_image_ids(get_column(table, header))).astype("string")
        for header in headers
    ]
    row_keys = parts[0].str.cat(parts[1:], sep="\t") if parts[1:] else parts[0]
    return row_keys.str.casefold().str.replace("\\", "/").astype(object)
