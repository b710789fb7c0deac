"""Detect each column's role, and cluster a table's rows by its id columns."""

import logging
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from fairderm.data.clusters import link_clusters, qualify_lesion_ids
from fairderm.data.columns import find_column, get_column, get_table_name
from fairderm.data.ids import normalize_image_ids
from fairderm.data.values import mask_missing, normalize_codes
from fairderm.errors import InputError

log = logging.getLogger(__name__)

# The headers that every command detects for each role, in order of precedence.
HEADERS_BY_ROLE = {
    "image": (
        "image", "image_path", "file_path", "path", "file_name", "file", "image_file",
        "image_name", "image_id", "img", "img_id", "isic_id", "photo", "photo_file",
        "photo_id", "picture", "id", "ddi_file", "md5hash",
    ),
    "label": ("label", "diagnosis", "dx", "diagnostic", "class", "target"),
    "lesion": ("lesion", "lesion_id", "lesion_no", "lesion_number"),
    "patient": (
        "patient", "patient_id", "patient_no", "patient_number", "subject", "subject_id", "mrn",
        "patient_mrn", "medical_record_number", "participant", "participant_id", "person_id",
    ),
    "sex": ("sex", "gender"),
    "age": ("age", "age_approx", "age_years"),
    "skin_tone": (
        "skin_tone", "skin_type", "fitzpatrick", "fitzpatrick_skin_type", "fitzpatrick_scale",
        "fitzpatrick_type", "fitspatrick", "phototype",
    ),
    "site": ("site", "anatom_site_general", "body_site", "localization"),
    "mask": ("mask", "mask_path", "mask_file"),
}  # fmt: skip
# The value of a column option that turns its role off.
DISABLED_COLUMN = "none"
# A column with fewer values than MIN_ID_COUNT in MIN_ROW_COUNT rows is unlikely to hold ids.
MIN_ID_COUNT = 5
MIN_ROW_COUNT = 50

# A header or None for each role, or a list of id columns.
type IdColumns = Mapping[str, str | None] | Sequence[str] | None


def find_role_column(table: pd.DataFrame, role: str, explicit: str | None = None) -> str | None:
    """Return the header of the column of `table` that has `role`, or None if there is none.

    Args:
        table: Any table.
        role: A key of `HEADERS_BY_ROLE`.
        explicit: The user's name for the column, `DISABLED_COLUMN`, or None to detect it.

    Raises:
        InputError: `explicit` matches no column.
    """
    if explicit is None:
        return find_column(table, *HEADERS_BY_ROLE[role])
    if explicit.casefold() == DISABLED_COLUMN:
        return None
    return str(get_column(table, explicit).name)


def normalize_column_overrides(columns: Mapping[str, str | None] | None) -> dict[str, str | None]:
    """Return `columns` with None for each role that is None or `DISABLED_COLUMN`.

    Raises:
        InputError: A key of `columns` is not a role.
    """
    if unknown_roles := set(columns or ()) - set(HEADERS_BY_ROLE):
        raise InputError(
            f"{min(unknown_roles)!r} is not a column role. Use: {', '.join(HEADERS_BY_ROLE)}."
        )
    return {
        role: header if header and header.casefold() != DISABLED_COLUMN else None
        for role, header in (columns or {}).items()
    }


def find_id_columns(
    table: pd.DataFrame, *, columns: IdColumns = None, exclude: Collection[str] = ()
) -> list[str]:
    """Return the headers of the lesion, patient and other id columns that `build_clusters` uses."""
    if columns is None or isinstance(columns, Mapping):
        headers = [
            header
            for role in ("lesion", "patient")
            for header in _list_role_columns(table, role, columns, exclude)
        ]
    else:
        named_headers = (find_role_column(table, "patient", name) for name in columns)
        headers = _drop_excluded_columns(table, list(filter(None, named_headers)), exclude)
    return list(dict.fromkeys(headers))


def build_clusters(
    table: pd.DataFrame, *, columns: IdColumns = None, exclude: Collection[str] = ()
) -> np.ndarray:
    """Assign the rows of one patient, lesion or image to one cluster.

    A lesion id counts within its patient.

    Args:
        table: N rows.
        columns: A header for any of the roles `patient`, `lesion` and `image`, where None turns
            the role off. Or a list of id columns, which replace the detected patient and lesion
            columns. By default, all are detected.
        exclude: Names of columns that are never ids, such as the label.

    Returns:
        int64 cluster indices of shape (N,), consecutive from 0.

    Raises:
        InputError: A name in `columns` matches no column.
    """
    table = table.reset_index(drop=True)
    ids_by_header = {
        header: table[header] for header in find_id_columns(table, columns=columns, exclude=exclude)
    }
    if patient_headers := _list_role_columns(table, "patient", columns, exclude):
        for header in _list_role_columns(table, "lesion", columns, exclude):
            if header in ids_by_header:
                ids_by_header[header] = qualify_lesion_ids(table[header], table[patient_headers[0]])
    for header, ids in ids_by_header.items():
        if _has_few_values(ids):
            log.warning(
                "%s: column %r is used as an id, but has only %d distinct values. If it is not an "
                "id, name the id columns explicitly.",
                get_table_name(table),
                header,
                normalize_codes(ids).nunique(),
            )
    id_columns = list(ids_by_header.values())
    image_ids = _read_image_ids(table, columns, exclude)
    if image_ids is not None and not _is_numbered_within_clusters(image_ids, id_columns):
        id_columns.append(image_ids)
    return link_clusters(*id_columns) if id_columns else np.arange(len(table))


def find_repeated_rows(
    table: pd.DataFrame, *, columns: IdColumns = None, exclude: Collection[str] = ()
) -> np.ndarray:
    """Return a boolean mask of the rows that repeat an earlier row's image and all of its values.

    Without an image column no row is a repeat. The arguments are those of `build_clusters`.
    """
    image_ids = _read_image_ids(table, columns, exclude)
    if image_ids is None:
        return np.zeros(len(table), bool)
    is_repeated = table.assign(**{str(image_ids.name): image_ids}).duplicated()
    return (is_repeated & image_ids.notna()).to_numpy()


def _list_role_columns(
    table: pd.DataFrame, role: str, columns: IdColumns, exclude: Collection[str]
) -> list[str]:
    """Return the header that `columns` gives for `role`, or else every detected one."""
    overrides = normalize_column_overrides(columns) if isinstance(columns, Mapping) else {}
    if role in overrides:
        header = find_role_column(table, role, overrides[role] or DISABLED_COLUMN)
        return _drop_excluded_columns(table, [header] if header else [], exclude)
    used_headers = {find_column(table, name) for name in (*exclude, *overrides.values()) if name}
    headers = (find_column(table, name) for name in HEADERS_BY_ROLE[role])
    return [header for header in headers if header and header not in used_headers]


def _drop_excluded_columns(
    table: pd.DataFrame, headers: list[str], exclude: Collection[str]
) -> list[str]:
    excluded_headers = {find_column(table, name) for name in exclude}
    for header in excluded_headers.intersection(headers):
        log.warning("Column %r is not used as an id, because it has another role.", header)
    return [header for header in headers if header not in excluded_headers]


def _read_image_ids(
    table: pd.DataFrame, columns: IdColumns, exclude: Collection[str]
) -> pd.Series | None:
    """Return the first image column that can hold ids, without file suffixes, or None."""
    for header in _list_role_columns(table, "image", columns, exclude):
        image_ids = mask_missing(normalize_image_ids(table[header]), is_coded=True)
        if image_ids.notna().any() and not _has_few_values(image_ids):
            return image_ids
    return None


def _has_few_values(ids: pd.Series) -> bool:
    return ids.count() >= MIN_ROW_COUNT and ids.nunique() < MIN_ID_COUNT


def _is_numbered_within_clusters(image_ids: pd.Series, id_columns: list[pd.Series]) -> bool:
    """Return whether most of `image_ids` occur under several values of one of `id_columns`."""
    return any(
        (normalize_codes(ids).groupby(image_ids).transform("nunique") > 1).mean() > 0.5
        for ids in id_columns
    )
