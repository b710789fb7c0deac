"""The standard table that every reader returns, and the function that builds it."""

from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from fairderm.data.clusters import qualify_lesion_ids
from fairderm.data.columns import find_column, get_column, get_table_name
from fairderm.data.files import (
    build_short_ids,
    is_image,
    is_in_mask_directory,
    is_mask,
    locate_files,
    match_masks,
)
from fairderm.data.patients import parse_ages, parse_sexes, parse_skin_types
from fairderm.data.source import Source
from fairderm.data.values import (
    count_missing_values,
    mask_missing,
    normalize_codes,
    normalize_groups,
)
from fairderm.errors import InputError

STANDARD_COLUMNS = (
    "image", "path", "label", "lesion", "patient", "sex", "age", "skin_tone", "site", "mask",
)  # fmt: skip
RESERVED = {*STANDARD_COLUMNS, "has_mask", "aspect", "content", "cluster"}

_PARSERS_BY_ROLE = {"sex": parse_sexes, "age": parse_ages, "skin_tone": parse_skin_types}


@dataclass(eq=False)
class Dataset:
    """A data set before decoding.

    Attributes:
        layout: Name of the detected layout, such as "isic2019" or "table".
        table: One row per image, sorted by id and indexed by its row number in the source table.
            It always has `image`, `path`, `label`, `lesion` and `patient`, and has `sex`, `age`,
            `skin_tone`, `site` and `mask` if the source does. `path` is null for a missing file.
            `lesion` is unique across patients, and `skin_tone` is as `parse_skin_types` returns it.
        root: Directory that prefixes every path in `table`.
        name: Display name.
        licence: Licence of the images.
        credit: Attribution text.
        kind: "dermoscopic", "clinical" or "unknown".
        phantom: Whether the images are synthetic.
        problems: Counts keyed as in `census.PROBLEM_DESCRIPTIONS`.
        headers: The source table's header for each role that was read from a column.
        missing_values: For each header, the count of each cell that was read as missing.
    """

    layout: str
    table: pd.DataFrame
    root: Path
    name: str
    licence: str = "not stated"
    credit: str = ""
    kind: str = "unknown"
    phantom: bool = False
    problems: dict[str, int] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict)
    missing_values: dict[str, dict[str, int]] = field(default_factory=dict)


def build_dataset(
    source: Source,
    source_table: pd.DataFrame,
    *,
    image_column: str,
    labels: pd.Series | None,
    files: list[str | None] | None = None,
    extra_columns: pd.DataFrame | None = None,
    **headers_by_role: str | None,
) -> Dataset:
    """Convert a source's table to a `Dataset` of the layout "table", named after its directory.

    Args:
        source: The directory that contains the images and masks.
        source_table: The table as the source stores it.
        image_column: Header of the image id column.
        labels: Diagnoses, indexed like `source_table`, or None if there are none.
        files: Each row's path relative to `source.root`. By default, files are located by id.
        extra_columns: Columns to append unchanged, indexed like `source_table`.
        **headers_by_role: Headers for `lesion`, `patient`, `sex`, `age`, `skin_tone` and `site`.
            A header that `source_table` lacks is ignored, and so is a role that `source` disables.

    Returns:
        The data set. Its problems are duplicate rows, unlisted images and unmatched masks.

    Raises:
        InputError: An id is blank or ambiguous, a value is invalid, or two rows conflict.
    """
    table_name = get_table_name(source_table)
    image_names = get_column(source_table, image_column)
    if image_names.isna().any():
        raise InputError(
            f"{table_name}, row {image_names.index[image_names.isna()][0]}: column "
            f"{image_names.name!r} is blank. Enter the image's file name, or remove the row."
        )
    image_files = [
        file for file in source.files if is_image(file) and not is_in_mask_directory(file)
    ]
    if files is None:
        files = locate_files(image_names.tolist(), image_files, source.root)
    table = pd.DataFrame(
        {"image": build_short_ids(image_names.tolist()), "path": files},
        index=source_table.index,
        dtype=object,
    )
    table["label"] = None if "label" in source.disabled_roles else labels
    table["lesion"] = table["patient"] = None
    headers = {
        role: header
        for role, name in headers_by_role.items()
        if name
        and role not in source.disabled_roles
        and (header := find_column(source_table, name))
    }
    for role, header in headers.items():
        table[role] = _parse_role(source_table, role, header)
    if {"lesion", "patient"} <= set(headers):
        table["lesion"] = qualify_lesion_ids(table["lesion"], table["patient"])
    if extra_columns is not None:
        table = table.join(extra_columns)
    listed_count = len(table)
    table = _drop_duplicate_rows(table, table_name)
    missing_values = {
        header: count_missing_values(source_table.loc[table.index, header], table[role])
        for role, header in headers.items()
    } | {
        name: count_missing_values(table[name], mask_missing(table[name]))
        for name in table.columns.drop(list(STANDARD_COLUMNS), errors="ignore")
    }
    listed_files = set(files)
    masks, unmatched_masks = match_masks(
        source.root,
        table["path"].where(table["path"].notna(), table["image"]).tolist(),
        [file for file in source.files if file not in listed_files and is_mask(file)],
    )
    if any(masks):
        table["mask"] = [mask and str(mask) for mask in masks]
    table["path"] = table["path"].map(lambda file: f"{source.root}/{file}", na_action="ignore")
    listed_basenames = {file.rpartition("/")[2] for file in listed_files if file}
    unlisted_basenames = {
        file.rpartition("/")[2]
        for file in image_files
        if file not in listed_files and not is_mask(file)
    }
    problems = {
        "repeated_rows": listed_count - len(table),
        "images_without_row": len(unlisted_basenames - listed_basenames),
        "masks_without_image": len(unmatched_masks),
    }
    table.attrs["path"] = table_name
    return Dataset(
        "table",
        table,
        source.root,
        name=source.root.resolve().name,
        problems=problems,
        headers={"image": str(image_names.name), **headers},
        missing_values={name: counts for name, counts in missing_values.items() if counts},
    )


def _drop_duplicate_rows(table: pd.DataFrame, table_name: str) -> pd.DataFrame:
    table = table.sort_values("image", kind="stable")
    # Two ids that resolve to the same file are the same image.
    keys = table["path"].where(table["path"].notna(), table["image"])
    table = table[~table.assign(image=keys).duplicated()]
    keys = keys[table.index]
    if keys.duplicated().any():
        duplicate_key = keys[keys.duplicated()].iloc[0]
        first_row, second_row = sorted(keys.index[keys == duplicate_key])[:2]
        raise InputError(
            f"{table_name}, rows {first_row} and {second_row}: image {duplicate_key!r} has "
            "conflicting values. Keep one row per image."
        )
    return table


def _parse_role(table: pd.DataFrame, role: str, header: str) -> pd.Series:
    if role in _PARSERS_BY_ROLE:
        return _PARSERS_BY_ROLE[role](table, header)
    return (normalize_groups if role == "site" else normalize_codes)(table[header])
