"""Read a study's snapshot of a data set, whose table has the standard columns already."""

from pathlib import Path

import pandas as pd

from fairderm.data.dataset import Dataset
from fairderm.data.files import is_image, list_files, locate_files
from fairderm.data.manifest import TABLE_FILE, is_snapshot, read_manifest
from fairderm.data.patients import parse_ages, parse_sexes, parse_skin_types
from fairderm.data.selection import REQUIRED_COLUMNS
from fairderm.errors import InputError

_PARSERS_BY_COLUMN = {"sex": parse_sexes, "age": parse_ages, "skin_tone": parse_skin_types}


def read_snapshot(path: Path) -> Dataset | None:
    """Return the snapshot whose directory or table is `path`, or None if `path` is neither.

    Raises:
        InputError: The table was edited by hand, and is invalid.
    """
    root = path.parent if path.name == TABLE_FILE else path
    if not is_snapshot(root):
        return None
    manifest, table = read_manifest(root), read_snapshot_table(root)
    for name in table.columns.intersection(list(_PARSERS_BY_COLUMN)):
        table[name] = _PARSERS_BY_COLUMN[name](table, name)
    for name in table.columns.intersection(["path", "mask"]):
        table[name] = table[name].map(lambda file: f"{root}/{file}", na_action="ignore")
    return Dataset(table=table, root=root, problems=manifest.problems, **manifest.description)


def read_snapshot_table(root: Path) -> pd.DataFrame:
    """Return the table of the snapshot in `root` as text, sorted by `image`.

    Paths are relative to `root`. A blank `path` is looked up among the files that no row lists, so
    that a row added by hand needs only `image` and `label`.

    Raises:
        InputError: The file is not CSV, lacks a column, or has a blank or repeated image id.
    """
    table_path = root / TABLE_FILE
    hint = f"Correct it, or restore it with `dvc checkout --force {table_path}`."
    try:
        table = pd.read_csv(table_path, dtype=object, keep_default_na=False, na_values=[""])
    except ValueError as error:
        raise InputError(f"{table_path} is not a UTF-8 CSV table ({error}). {hint}") from error
    if missing_columns := [name for name in REQUIRED_COLUMNS if name not in {*table, "mask"}]:
        raise InputError(f"{table_path} has no column {missing_columns[0]!r}. {hint}")
    table.index += 2
    if (is_invalid := table["image"].isna() | table["image"].duplicated()).any():
        raise InputError(
            f"{table_path}, row {is_invalid.idxmax()}: the image id is blank or repeated. {hint}"
        )
    files = set(list_files(root))
    table["path"] = table["path"].where(table["path"].isin(files))
    unlisted_files = sorted(filter(is_image, files - {*table["path"], *table.get("mask", ())}))
    has_no_file = table["path"].isna()
    table.loc[has_no_file, "path"] = locate_files(
        table["image"][has_no_file].tolist(), unlisted_files, root
    )
    table.attrs["path"] = str(table_path)
    return table.sort_values("image")
