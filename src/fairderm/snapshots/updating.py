"""Keeping a study's snapshots, and `data.dvc`, in step with the original data."""

import logging
import secrets
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fairderm.config.editing import edit_yaml
from fairderm.config.params import PARAMS
from fairderm.config.settings import MAIN
from fairderm.config.used_columns import list_used_columns
from fairderm.data.manifest import is_snapshot, read_manifest
from fairderm.data.study_layout import DATA_DVC_FILE, SNAPSHOT_DIRECTORY
from fairderm.errors import InputError, format_suggestion
from fairderm.snapshots.git_excludes import exclude_from_git
from fairderm.snapshots.hash_cache import HashCache, open_hash_cache
from fairderm.snapshots.source_records import (
    get_snapshot_path,
    read_sources,
    record_source,
    uses_snapshot,
)
from fairderm.snapshots.sources import (
    DataSource,
    get_configured_source,
    get_dataset_settings,
)
from fairderm.study.dvc_files import track_directory
from fairderm.study.study import Study

log = logging.getLogger(__name__)


def create_pseudonym_key() -> str:
    """Return a random value for `data.pseudonym_key`."""
    return secrets.token_hex(16)


def import_changed_sources(study: Study, cache: HashCache) -> None:
    """Import each recorded source of `study` that has changed since it was last imported.

    A source is compared with its own last fingerprint in `cache` and never with the snapshot, so
    a snapshot from `git checkout` or `dvc pull` stays. An absent or empty source is skipped.

    Raises:
        InputError: A source is invalid, or lacks much of its snapshot.
    """
    changed_sources = {}
    for name, (source, last_fingerprint) in read_sources(study).items():
        fingerprint = source.compute_fingerprint(cache)
        manifest = read_manifest(study.root / get_snapshot_path(name))
        if fingerprint is None:
            log.warning(
                "%s is absent or empty, so %s stays as it is.",
                " or ".join(map(str, (source.path, *source.annotations.values()))),
                get_snapshot_path(name),
            )
        elif fingerprint != last_fingerprint or manifest.reader_options != source.reader_options:
            changed_sources[name] = source
        elif not set(list_used_columns(study.settings)) <= set(manifest.requested_columns):
            from fairderm.snapshots.importing import import_columns

            import_columns(study, name, source)
            track_directory(study.root / DATA_DVC_FILE, SNAPSHOT_DIRECTORY)
    if changed_sources:
        import_sources(study, changed_sources, cache)


def import_sources(
    study: Study, sources: Mapping[str, DataSource], cache: HashCache, *, force: bool = False
) -> None:
    """Import `sources` into the snapshots of their names, update `data.dvc`, and record them.

    The other arguments are those of `import_dataset`.

    Raises:
        InputError: A source is absent, empty or invalid, or `import_dataset` refuses it.
    """
    from fairderm.snapshots.importing import import_dataset

    study.scratch.mkdir(exist_ok=True)
    fingerprints = {}
    for name, source in sources.items():
        paths = [source.path, *source.annotations.values()]
        fingerprints[name] = source.compute_fingerprint(cache)
        if fingerprints[name] is None:
            raise InputError(
                f"{' or '.join(map(str, paths))} is absent or has no images. Mount it, or pass "
                "its new location to `fairderm data update`."
            )
        exclude_from_git(study.root, [source.directory, *paths])
        import_dataset(study, name, source, cache, force=force)
    track_directory(study.root / DATA_DVC_FILE, SNAPSHOT_DIRECTORY)
    # An import that was interrupted before this point is repeated.
    for name, source in sources.items():
        record_source(study, name, source, fingerprints[name])


def update_snapshots(
    study: Study,
    name: str = MAIN,
    path: Path | None = None,
    annotations: Mapping[str, Path] | None = None,
    *,
    force: bool = False,
) -> None:
    """Import the recorded sources of a study whether or not they changed, or a new source.

    Args:
        study: The study. If it reads `name` from elsewhere, `params.yaml` is pointed at the
            snapshot.
        name: The data set that `path` and `annotations` belong to.
        path: The data set's original directory or table. By default, the recorded one.
        annotations: Paths under `ANNOTATION_KEYS`, which replace the recorded ones.
        force: As in `import_dataset`.

    Raises:
        InputError: `name` is unknown, no source is recorded, or `import_sources` fails.
    """
    setting_by_name = get_dataset_settings(study.settings)
    if name not in setting_by_name:
        raise InputError(
            f"--set: {PARAMS} has no data set {name!r}. {format_suggestion(name, setting_by_name)}"
        )
    sources = {key: source for key, (source, _) in read_sources(study).items()}
    if path is None and (name not in sources if annotations else not sources):
        raise InputError(
            f"No original of the data set {name!r} is recorded on this machine. Pass its directory "
            "or table, to copy it under data.dvc: `fairderm data update PATH`."
        )
    if path and (study.root / SNAPSHOT_DIRECTORY) in (path, *path.parents):
        raise InputError(f"{path} is in the snapshot. Pass the original data set's path.")
    with study.acquire_lock(), open_hash_cache(study) as cache:
        if path is None and not annotations:
            import_sources(study, sources, cache, force=force)
            return
        source = sources.get(name) or get_configured_source(study, name)
        source = replace(
            source,
            path=path or source.path,
            annotations=source.annotations | dict(annotations or {}),
        )
        if not (
            study.settings.data.pseudonym_key or is_snapshot(study.root / get_snapshot_path(MAIN))
        ):
            with edit_yaml(study.root / PARAMS) as params:
                params.setdefault("data", {})["pseudonym_key"] = create_pseudonym_key()
            study = Study(study.root)
        import_sources(study, {name: source}, cache, force=force)
        _point_settings_at_snapshot(study, name, source)


def _point_settings_at_snapshot(study: Study, name: str, source: DataSource) -> None:
    imported_keys = set(source.annotations) & set(study.settings.inputs if name == MAIN else ())
    if uses_snapshot(study, name) and not imported_keys:
        return
    section, key = get_dataset_settings(study.settings)[name]
    with edit_yaml(study.root / PARAMS) as params:
        params[section][key] = get_snapshot_path(name)
        for input_name in imported_keys:
            del params["inputs"][input_name]
    log.info("%s: %s.%s is now %s.", PARAMS, section, key, get_snapshot_path(name))
