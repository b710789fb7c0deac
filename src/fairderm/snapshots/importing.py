"""Import of one data set into its snapshot."""

import logging
from dataclasses import replace

import pandas as pd

from fairderm.config.used_columns import list_used_columns
from fairderm.data.manifest import DESCRIPTION_FIELDS, SnapshotManifest, is_snapshot, read_manifest
from fairderm.data.readers.snapshot import read_snapshot_table
from fairderm.data.selection import REQUIRED_COLUMNS
from fairderm.errors import InputError
from fairderm.snapshots.copying import SnapshotFiles
from fairderm.snapshots.hash_cache import HashCache
from fairderm.snapshots.source_records import get_snapshot_path
from fairderm.snapshots.sources import DataSource
from fairderm.snapshots.tables import build_source_table, select_used_columns, write_snapshot_table
from fairderm.study.study import Study

log = logging.getLogger(__name__)

MAX_REMOVED_FRACTION = 0.25


def import_dataset(
    study: Study, name: str, source: DataSource, cache: HashCache, *, force: bool = False
) -> None:
    """Make a snapshot match its source. Files and rows that were added by hand are kept.

    Args:
        study: The study that contains the snapshot.
        name: The data set's name in the study.
        source: The original data, which is only read.
        cache: The study's hash cache.
        force: Whether to remove a whole class, or more than `MAX_REMOVED_FRACTION` of the images.

    Raises:
        InputError: The source is invalid or cannot be copied, or the removal needs `force`.
    """
    directory, settings = study.root / get_snapshot_path(name), study.settings
    previous = read_manifest(directory)
    table, problems, artifact_columns = build_source_table(source, settings)
    previous_table = read_snapshot_table(directory) if is_snapshot(directory) else table.iloc[:0]
    is_imported = previous_table["path"].isin(previous.files) | previous_table["path"].isna()
    is_in_source = previous_table["image"].isin(table["image"])
    if not force:
        _check_removals(previous_table[is_imported], table, source)

    files = SnapshotFiles(directory, previous.files, cache, study.scratch)
    table = files.copy_files(table)
    # On another machine, the images may be available and their annotations not.
    for key in set(previous.annotations) - set(source.annotations):
        if key == "artifacts":
            artifact_columns = previous.artifact_columns
        table = _fill_columns(
            table, previous_table, ["mask"] if key == "masks" else artifact_columns
        )
    manual_rows = previous_table[~is_imported & ~is_in_source]
    table = select_used_columns(pd.concat([table, manual_rows], ignore_index=True), settings)
    write_snapshot_table(table, directory, study.scratch)
    files.delete_unlisted({*table["path"], *table.get("mask", ())})
    SnapshotManifest(
        description={key: getattr(source.dataset, key) for key in DESCRIPTION_FIELDS},
        problems=problems,
        reader_options=source.reader_options,
        requested_columns=list_used_columns(settings),
        annotations=sorted({*previous.annotations, *source.annotations}),
        artifact_columns=artifact_columns,
        files=dict(sorted(files.files.items())),
    ).save(directory)
    if previous.files:
        log.info(
            "%s: %d files copied, %d images removed, %d images in all.",
            get_snapshot_path(name),
            len(files.files.items() - previous.files.items()),
            (is_imported & ~is_in_source).sum(),
            len(table),
        )


def import_columns(study: Study, name: str, source: DataSource) -> None:
    """Add the columns that `study` has started to use to the snapshot `name`, from `source`.

    Its rows stay as they are, because they may be an earlier version that was checked out.
    """
    directory = study.root / get_snapshot_path(name)
    manifest, table = read_manifest(directory), read_snapshot_table(directory)
    source_table, _, artifact_columns = build_source_table(source, study.settings)
    new_columns = [header for header in source_table if header not in {*table, *REQUIRED_COLUMNS}]
    write_snapshot_table(_fill_columns(table, source_table, new_columns), directory, study.scratch)
    replace(
        manifest,
        requested_columns=sorted({*manifest.requested_columns, *list_used_columns(study.settings)}),
        artifact_columns=artifact_columns or manifest.artifact_columns,
    ).save(directory)
    log.info("%s: added the columns %s.", get_snapshot_path(name), new_columns)


def _fill_columns(table: pd.DataFrame, other: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Return `table` with its missing values in the columns `names` from `other`, by image id."""
    table, other = table.copy(), other.set_index("image")
    for name in other.columns.intersection(names):
        values = table["image"].map(other[name]).astype(object)
        table[name] = table[name].astype(object).fillna(values) if name in table else values
    return table


def _check_removals(previous_table: pd.DataFrame, table: pd.DataFrame, source: DataSource) -> None:
    """Raise `InputError` if `table` lacks so much of `previous_table` that files may be offline."""
    is_removed = ~previous_table["image"].isin(table["image"])
    removed_classes = sorted(
        set(previous_table["label"].dropna())
        - {*previous_table["label"][~is_removed], *table["label"]}
    )
    if removed_classes or is_removed.sum() > MAX_REMOVED_FRACTION * len(previous_table):
        classes = f", with all of {', '.join(removed_classes)}" if removed_classes else ""
        raise InputError(
            f"{source.path} lacks {is_removed.sum():,} of the snapshot's {len(previous_table):,} "
            f"images{classes}. The snapshot is unchanged. Restore or mount the files, or remove "
            "them from the snapshot with `fairderm data update --force`."
        )
