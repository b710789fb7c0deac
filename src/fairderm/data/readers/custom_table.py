"""Read a custom data set whose images are listed in a CSV or Excel table."""

import logging

import pandas as pd

from fairderm.data.columns import (
    find_column,
    format_columns,
    get_column,
    get_table_name,
    normalize_column_name,
)
from fairderm.data.dataset import RESERVED, Dataset, build_dataset
from fairderm.data.directory_levels import LEVEL_PREFIX, read_directory_levels
from fairderm.data.files import is_image, locate_files
from fairderm.data.joins import find_join_keys, join_table
from fairderm.data.labels import find_label_columns, read_label_cells
from fairderm.data.readers.class_directories import DIRECTORY_LABEL_COLUMN, split_levels
from fairderm.data.roles import HEADERS_BY_ROLE, find_role_column
from fairderm.data.source import Source
from fairderm.data.values import count_missing_values, normalize_labels
from fairderm.errors import InputError

log = logging.getLogger(__name__)

COLUMN_FLAGS = "--image-column, --label-column, --lesion-column and --patient-column"
# A second table is joined if it supplies one of these roles.
JOINED_ROLES = ("lesion", "patient", "sex", "age", "skin_tone")


def read_layout(source: Source) -> Dataset | None:
    """Return the data set that a table in `source` lists, or None if no table applies.

    Labels, ids and patient details may be in other tables. Columns without a role are kept, with
    the prefix "own " if their name is in `RESERVED` or is that of a disabled role.

    Raises:
        InputError: The table or its image or label column is ambiguous or missing, or a value is
            invalid.
    """
    if not source.tables or "image" in source.disabled_roles:
        return None
    metadata = _select_image_table(source)
    if metadata is None:
        return None
    metadata, unmatched_count = _join_other_tables(metadata, source)
    label_headers = _resolve_label_headers(metadata, source)
    headers = _resolve_headers(metadata, label_headers, source)
    extra_columns = _select_extra_columns(metadata, {*headers.values(), *label_headers}, source)
    image_column, mask_column = headers.pop("image"), headers.pop("mask", None)
    if mask_column:
        extra_columns["own mask"] = metadata[mask_column]
    label_cells = read_label_cells(metadata, label_headers) if label_headers else None
    labels = None if label_cells is None else normalize_labels(label_cells)
    dataset = build_dataset(
        source,
        metadata,
        image_column=image_column,
        labels=labels,
        files=None,
        extra_columns=extra_columns,
        **headers,
    )
    if label_cells is not None and (counts := count_missing_values(label_cells, labels)):
        dataset.missing_values[str(label_cells.name)] = counts
    if label_headers:
        dataset.headers["label"] = ",".join(label_headers)
    elif "label" not in source.disabled_roles:
        _assign_directory_labels(dataset.table, source)
    if mask_column:
        dataset.problems["masks_without_image"] = 0
        image_paths = set(dataset.table["path"])
        dataset.table["mask"] = _locate_masks(dataset.table.pop("own mask"), image_paths, source)
    if unmatched_count:
        dataset.problems["rows_without_metadata"] = unmatched_count
    return dataset


def _select_image_table(source: Source) -> pd.DataFrame | None:
    """Return the table that lists the images, or None if directory names are sufficient."""
    image_tables = [table for table in source.tables if _has_role(table, "image", source)]
    if not image_tables and _needs_no_label_column(source, source.tables[0]):
        names = source.column_overrides.values()
        if all(map(_is_directory_level, names)):
            return None
    candidates = (
        [table for table in image_tables if _has_role(table, "label", source)]
        or [table for table in image_tables if _has_labels(table, source)]
        or image_tables
    )
    # Without any candidate, the first table's columns are listed in the error message.
    return source.select_unique_table(candidates) if candidates else source.tables[0]


def _has_role(table: pd.DataFrame, role: str, source: Source) -> bool:
    overrides = source.column_overrides
    names = [overrides[role]] if role in overrides else HEADERS_BY_ROLE[role]
    return role not in source.disabled_roles and bool(find_column(table, *names))


def _has_labels(table: pd.DataFrame, source: Source) -> bool:
    return _has_role(table, "label", source) or bool(
        find_label_columns(table, source.column_overrides.get("label"))
    )


def _is_directory_level(name: str) -> bool:
    return name == DIRECTORY_LABEL_COLUMN or name.removeprefix(LEVEL_PREFIX).isdigit()


def _needs_no_label_column(source: Source, table: pd.DataFrame) -> bool:
    """Return whether the label is turned off, or is a directory level that `table` lacks."""
    name = source.column_overrides.get("label", "")
    return "label" in source.disabled_roles or (
        _is_directory_level(name) and not find_column(table, name)
    )


def _join_other_tables(metadata: pd.DataFrame, source: Source) -> tuple[pd.DataFrame, int]:
    """Join the tables that supply a role that `metadata` lacks.

    Returns:
        The joined table, and the largest count of its rows that one of the others lacks.
    """
    image_table, unmatched_counts = metadata, [0]
    needs_labels = not _needs_no_label_column(source, metadata) and not _has_labels(
        metadata, source
    )
    for role in ("label", *JOINED_ROLES) if needs_labels else JOINED_ROLES:
        if _has_role(metadata, role, source):
            continue
        candidates = [
            (table, keys)
            for table in (source.related_tables if needs_labels else source.tables)
            if table is not image_table
            and (_has_labels(table, source) if role == "label" else _has_role(table, role, source))
            and (keys := find_join_keys(metadata, table, source.column_overrides))
        ]
        if not candidates:
            continue
        table, keys = candidates[0]
        if any(not other_table.equals(table) for other_table, _ in candidates[1:]):
            message = (
                f"{get_table_name(image_table)} has no {role} column, and several tables could "
                f"supply it: {', '.join(get_table_name(table) for table, _ in candidates)}. Merge "
                "them, or move all but one out of the directory."
            )
            if role == "label":
                raise InputError(message)
            log.warning(message)
            continue
        log.info("Joined %s by %s.", get_table_name(table), ", ".join(key for key, _ in keys))
        if role == "label":
            table = _collapse_one_hot_labels(table, source.column_overrides.get("label"))
        metadata, unmatched_count = join_table(metadata, table, keys)
        unmatched_counts.append(unmatched_count)
    return metadata, max(unmatched_counts)


def _collapse_one_hot_labels(table: pd.DataFrame, label_column: str | None) -> pd.DataFrame:
    """Replace one-hot labels in `table` by one column, so that errors name rows of `table`."""
    headers = find_label_columns(table, label_column)
    if len(headers) < 2:
        return table
    labels = read_label_cells(table, headers)
    return table.drop(columns=headers).assign(**{label_column or "label": labels})


def _resolve_label_headers(table: pd.DataFrame, source: Source) -> list[str]:
    """Return the label's headers in `table`, or none if the labels are not in a table."""
    if _needs_no_label_column(source, table):
        return []
    overrides = source.column_overrides
    if "label" in overrides:
        return find_label_columns(table, overrides["label"]) or [
            str(get_column(table, overrides["label"]).name)
        ]
    assigned_headers = [get_column(table, name).name for name in overrides.values()]
    if headers := find_label_columns(table.drop(columns=assigned_headers)):
        return headers
    raise _build_detection_error(table, "label" if _has_role(table, "image", source) else "image")


def _resolve_headers(
    table: pd.DataFrame, label_headers: list[str], source: Source
) -> dict[str, str]:
    """Return the header in `table` for each role but the label: as specified, else detected."""
    headers = {
        role: str(get_column(table, name).name)
        for role, name in source.column_overrides.items()
        if role != "label"
    }
    for role in ("lesion", "patient"):
        if headers.get(role) in label_headers:
            raise InputError(
                f"Column {headers[role]!r} is both the label and the {role} id. Name another "
                f"column, or pass --{role}-column none."
            )
    unassigned = table.drop(columns=list({*headers.values(), *label_headers}))
    for role in HEADERS_BY_ROLE:
        is_detected = role not in {*headers, *source.disabled_roles, "label"}
        if is_detected and (header := find_role_column(unassigned, role)):
            headers[role] = header
    if "image" not in headers:
        raise _build_detection_error(table, "image")
    return headers


def _build_detection_error(table: pd.DataFrame, role: str) -> InputError:
    return InputError(
        f"{get_table_name(table)}: cannot detect the {role} column. Its columns are: "
        f"{format_columns(table)}. Specify them with {COLUMN_FLAGS}. For one-hot labels, list "
        "their columns with commas. To use directory names as labels, pass --label-column "
        f"{DIRECTORY_LABEL_COLUMN}."
    )


def _select_extra_columns(
    table: pd.DataFrame, assigned_headers: set[str], source: Source
) -> pd.DataFrame:
    disabled_names = {normalize_column_name(role) for role in source.disabled_roles}
    return table.drop(columns=list(assigned_headers)).rename(
        columns=lambda header: (
            f"own {header}"
            if header in RESERVED or normalize_column_name(header) in disabled_names
            else header
        )
    )


def _assign_directory_labels(table: pd.DataFrame, source: Source) -> None:
    """Set the labels of `table` from its paths, and add a column for each outer directory level."""
    paths = table["path"].dropna().astype(str).str.removeprefix(f"{source.root}/")
    levels = read_directory_levels(paths.tolist()).set_axis(paths.index)
    if levels.empty:
        raise InputError(
            f"{source.root}: the listed images are not in class directories. Use one directory "
            "per class, or pass a table column as --label-column."
        )
    table["label"], outer_levels = split_levels(levels, source.column_overrides["label"])
    for level, names in outer_levels.items():
        table[level] = names


def _locate_masks(mask_names: pd.Series, image_paths: set[str], source: Source) -> pd.Series:
    """Resolve `mask_names` to paths. An unmatched name is kept, so that decoding reports it."""
    mask_names = mask_names.dropna()
    candidates = [
        file
        for file in source.files
        if is_image(file) and f"{source.root}/{file}" not in image_paths
    ]
    files = locate_files(mask_names.tolist(), candidates, source.root)
    paths = [f"{source.root}/{file or name}" for file, name in zip(files, mask_names, strict=True)]
    return pd.Series(paths, index=mask_names.index, dtype=object)
