"""The table of a snapshot: the columns that a study uses, with pseudonyms in place of ids."""

from pathlib import Path

import pandas as pd

from fairderm.config.settings import Settings
from fairderm.config.used_columns import list_used_columns
from fairderm.data.attributes import add_attributes, find_attribute
from fairderm.data.files import match_masks
from fairderm.data.manifest import TABLE_FILE
from fairderm.data.pseudonyms import pseudonymize_ids
from fairderm.data.selection import drop_unused_columns
from fairderm.snapshots.sources import DataSource
from fairderm.storage import write_atomically


def select_used_columns(table: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    """Return the columns of `table` that `settings` use, with pseudonyms in place of ids."""
    names, key = list_used_columns(settings), settings.data.pseudonym_key
    table = drop_unused_columns(table, [find_attribute(table, name) or name for name in names])
    return table.assign(
        **{role: pseudonymize_ids(table[role], key) for role in ("lesion", "patient")}
    )


def build_source_table(
    source: DataSource, settings: Settings
) -> tuple[pd.DataFrame, dict[str, int], list[str]]:
    """Join the annotations of `source` to its table, and keep what `settings` use.

    Returns:
        The table, in which `path` and `mask` are the original files; the problem counts; and the
        columns that the artifact table supplied.

    Raises:
        InputError: The data set or an annotation is invalid.
    """
    table = select_used_columns(source.dataset.table, settings)
    problems, artifact_columns = dict(source.dataset.problems), []
    if artifact_path := source.annotations.get("artifacts"):
        options = source.reader_options
        table, join_counts = add_attributes(
            table,
            settings.artifacts.names,
            artifact_path,
            options["columns"].get("image"),
            options["encoding"],
        )
        artifact_columns = [name for name in settings.artifacts.names if table[name].notna().any()]
        table = table.drop(columns=list({*settings.artifacts.names} - {*artifact_columns}))
        problems |= join_counts
    if mask_directory := source.annotations.get("masks"):
        paths, unmatched_files = match_masks(mask_directory, table["image"].tolist())
        masks = pd.Series([path and str(path) for path in paths], table.index, dtype=object)
        table["mask"] = masks.where(masks.notna(), table.get("mask"))
        problems["masks_without_image"] = problems.get("masks_without_image", 0) + len(
            unmatched_files
        )
    return table, problems, artifact_columns


def write_snapshot_table(table: pd.DataFrame, directory: Path, scratch_directory: Path) -> None:
    """Write `table` into the snapshot in `directory`, through a file in `scratch_directory`."""
    with write_atomically(directory / TABLE_FILE, scratch_directory) as temporary_path:
        table.sort_values("image").to_csv(temporary_path, index=False, lineterminator="\n")
