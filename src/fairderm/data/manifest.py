"""The manifest of a snapshot: a data set that a study has copied without identifiers."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fairderm.storage import read_json, write_json

MANIFEST_FILE = "snapshot.json"
TABLE_FILE = "table.csv"
DESCRIPTION_FIELDS = ("layout", "name", "licence", "credit", "kind", "phantom")


@dataclass
class SnapshotManifest:
    """The content of `MANIFEST_FILE`. The field names are its keys.

    Attributes:
        description: The `DESCRIPTION_FIELDS` of the original `Dataset`.
        problems: The original's problem counts.
        reader_options: The `columns` and `encoding` that the original was read with.
        requested_columns: The attribute names that the settings used. Some may not exist.
        annotations: Which of `masks` and `artifacts` were imported from a path of their own.
        artifact_columns: The columns that were imported from the artifact table.
        files: For the relative path of each imported file, the hashes of its original and of
            itself, separated by a space. Any other file was added by hand.
    """

    description: dict[str, Any] = field(default_factory=dict)
    problems: dict[str, int] = field(default_factory=dict)
    reader_options: dict[str, Any] = field(default_factory=dict)
    requested_columns: list[str] = field(default_factory=list)
    annotations: list[str] = field(default_factory=list)
    artifact_columns: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)

    def save(self, directory: Path) -> None:
        """Write the manifest into the snapshot in `directory`."""
        write_json(directory / MANIFEST_FILE, asdict(self))


def is_snapshot(directory: Path) -> bool:
    """Return whether `directory` has a manifest and a table."""
    return all((directory / name).is_file() for name in (MANIFEST_FILE, TABLE_FILE))


def read_manifest(directory: Path) -> SnapshotManifest:
    """Return the manifest of the snapshot in `directory`, or an empty one if there is none."""
    content = read_json(directory / MANIFEST_FILE) if is_snapshot(directory) else {}
    return SnapshotManifest(**content)
