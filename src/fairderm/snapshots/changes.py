"""The changes to a study's data since its last run."""

from pathlib import Path
from typing import Any

import pandas as pd

from fairderm.config.settings import MAIN
from fairderm.data.attributes import add_attributes
from fairderm.data.images import hash_image_file
from fairderm.data.manifest import read_manifest
from fairderm.snapshots.copying import SnapshotFiles, get_file_stem
from fairderm.snapshots.hash_cache import HashCache, open_hash_cache
from fairderm.snapshots.input_hashes import PATH_SECTIONS, hash_input
from fairderm.snapshots.source_records import get_snapshot_path, read_sources
from fairderm.snapshots.sources import DataSource, get_configured_source, get_dataset_settings
from fairderm.snapshots.tables import build_source_table, select_used_columns
from fairderm.storage import read_json
from fairderm.study.data_version import get_fingerprint_path
from fairderm.study.study import Study

MAX_LISTED_IMAGES = 5
CHANGE_DESCRIPTIONS = {
    "added": "Images added",
    "removed": "Images removed",
    "modified": "Images with different content",
    "relabelled": "Images with a different label",
    "updated": "Images with a different id or attribute",
}


def describe_changes(study: Study) -> dict[str, Any]:
    """Compare the data that the next `dvc repro` in `study` would use with that of the last one.

    Returns:
        A JSON object. `has_run` is false if there is nothing to compare with, and `changed` says
        whether anything differs. Each key of `CHANGE_DESCRIPTIONS` lists ids in the main data set.
        `inputs` lists the settings whose files changed, such as `outside.ph2`. `lines` is the same
        as text.

    Raises:
        InputError: The data set is absent or invalid.
    """
    if not study.has_run("prepare"):
        lines = ["The study has not run yet. Run `dvc repro`."]
        return {"has_run": False, "changed": True, "inputs": [], "lines": lines} | {
            key: [] for key in CHANGE_DESCRIPTIONS
        }
    with open_hash_cache(study) as cache:
        pending_sources = {
            name: source
            for name, (source, last_fingerprint) in read_sources(study).items()
            if source.compute_fingerprint(cache) not in (None, last_fingerprint)
        }
        changed_inputs = _list_changed_inputs(study, cache) | {
            ".".join(get_dataset_settings(study.settings)[name]) for name in pending_sources
        }
        image_ids = _compare_images(study, pending_sources.get(MAIN), cache)
    lines = [
        f"  {CHANGE_DESCRIPTIONS[key]}: {len(ids):,} ({', '.join(ids[:MAX_LISTED_IMAGES])}"
        f"{', ...' * (len(ids) > MAX_LISTED_IMAGES)})"
        for key, ids in image_ids.items()
        if ids
    ]
    if changed_inputs:
        lines.append(f"  Inputs whose files changed: {', '.join(sorted(changed_inputs))}")
    return {
        "has_run": True,
        "changed": bool(lines),
        **image_ids,
        "inputs": sorted(changed_inputs),
        "lines": ["Changes since the last run:", *lines, "Run `dvc repro` to use them."]
        if lines
        else ["The data has not changed since the last run."],
    }


def _list_changed_inputs(study: Study, cache: HashCache) -> set[str]:
    return {
        f"{section}.{key}"
        for section in PATH_SECTIONS
        for key in getattr(study.settings, section)
        if (path := get_fingerprint_path(study, section, key)).exists()
        and read_json(path)["digest"] != hash_input(study, section, key, cache)
    }


def _compare_images(
    study: Study, pending_source: DataSource | None, cache: HashCache
) -> dict[str, list[str]]:
    """Return the ids for each of `CHANGE_DESCRIPTIONS`, from `pending_source` if there is one."""
    store = study.load_store(MAIN)
    previous = store.table.set_index("image")
    current = _read_current_table(study, pending_source, cache).set_index("image")
    # `prepare` stores neither unlabelled nor skipped images.
    is_stored = current["label"].notna() & ~current.index.isin(store.meta["skipped"]["images"])
    common_ids = previous.index.intersection(current.index)
    columns = previous.columns.intersection(current.columns).difference(["path"])
    before, after = (table.loc[common_ids, columns].astype(object) for table in (previous, current))
    differs = (before != after) & (before.notna() | after.notna())
    is_modified = differs.pop("content")
    # The hash in a store also covers how an unusual bit depth is decoded.
    for image_id, path in current["path"][common_ids[is_modified]].dropna().items():
        is_modified[image_id] = hash_image_file(Path(path)) != before["content"][image_id]
    ids_by_change = {
        "added": current.index[is_stored].difference(previous.index),
        "removed": previous.index.difference(current.index),
        "modified": common_ids[is_modified],
        "relabelled": common_ids[differs.pop("label")],
        "updated": common_ids[differs.any(axis=1)],
    }
    return {key: sorted(ids) for key, ids in ids_by_change.items()}


def _read_current_table(
    study: Study, pending_source: DataSource | None, cache: HashCache
) -> pd.DataFrame:
    """Return the main table as `prepare` would parse it, with each file's hash as `content`."""
    configured_source = get_configured_source(study, MAIN)
    table, _, _ = build_source_table(pending_source or configured_source, study.settings)
    if pending_source:
        table = _substitute_copies(study, table, configured_source, cache)
    table, _ = add_attributes(table, (), None, None)
    table["content"] = table["path"].map(cache.get_hash, na_action="ignore")
    return table


def _substitute_copies(
    study: Study, table: pd.DataFrame, snapshot: DataSource, cache: HashCache
) -> pd.DataFrame:
    """Return the original's `table` as if imported, with the paths of up-to-date copies."""
    directory = study.root / get_snapshot_path(MAIN)
    files = SnapshotFiles(directory, read_manifest(directory).files, cache, study.scratch)

    def find_current_path(image_id: str, path: object) -> object:
        source_hash = cache.get_hash(path) if isinstance(path, str) else None
        file = files.find_copy(get_file_stem(image_id), source_hash)
        return f"{directory}/{file}" if file else path

    table = table.assign(
        path=[find_current_path(*row) for row in table[["image", "path"]].to_numpy()]
    )
    rows = snapshot.dataset.table.dropna(subset="path")
    is_imported = rows["path"].str.removeprefix(f"{directory}/").isin(files.previous_files)
    manual_rows = select_used_columns(rows[~is_imported], study.settings)
    return pd.concat([table, manual_rows], ignore_index=True).drop_duplicates("image")
