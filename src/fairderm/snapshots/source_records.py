"""The original location of each snapshot. It is stored in a local file that git ignores."""

from pathlib import Path

from fairderm.data.study_layout import SNAPSHOT_DIRECTORY, SOURCES_FILE
from fairderm.snapshots.sources import DataSource, get_dataset_settings, get_reader_options
from fairderm.storage import read_json, write_json
from fairderm.study.study import Study


def get_snapshot_path(name: str) -> str:
    """Return the directory of the snapshot of the data set `name`, relative to the study."""
    return f"{SNAPSHOT_DIRECTORY}/{name}"


def uses_snapshot(study: Study, name: str) -> bool:
    """Return whether the settings of `study` read the data set `name` from its snapshot."""
    section, key = get_dataset_settings(study.settings)[name]
    return Path(getattr(study.settings, section)[key]) == Path(get_snapshot_path(name))


def format_setting_path(path: Path, study_root: Path) -> str:
    """Return the absolute `path` as text, relative to `study_root` if it is inside the study."""
    return str(path.relative_to(study_root) if path.is_relative_to(study_root) else path)


def read_sources(study: Study) -> dict[str, tuple[DataSource, str | None]]:
    """Return the source of each snapshot that `study` uses, and its fingerprint when imported."""
    path = study.root / SOURCES_FILE
    records = read_json(path) if path.exists() else {}
    sources = {}
    for name, record in records.get("sources", {}).items():
        if name in get_dataset_settings(study.settings) and uses_snapshot(study, name):
            source = DataSource(
                study.root / record["path"],
                get_reader_options(study.settings.data, name),
                {key: study.root / value for key, value in record["annotations"].items()},
            )
            sources[name] = source, record["fingerprint"]
    return sources


def record_source(study: Study, name: str, source: DataSource, fingerprint: str | None) -> None:
    """Record that the snapshot `name` of `study` was imported from `source` at `fingerprint`."""
    path = study.root / SOURCES_FILE
    records = read_json(path)["sources"] if path.exists() else {}
    records[name] = {
        "path": format_setting_path(source.path, study.root),
        "annotations": {
            key: format_setting_path(value, study.root) for key, value in source.annotations.items()
        },
        "fingerprint": fingerprint,
    }
    write_json(path, {"sources": records})
