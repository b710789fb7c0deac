"""The files of a data set, and a fingerprint of their names and contents.

Neither pandas nor an image library is imported unless the files have changed.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fairderm.config.settings import MAIN, DataSettings, Settings
from fairderm.data.files import is_image, list_files
from fairderm.data.manifest import is_snapshot
from fairderm.data.result_tables import is_result_table
from fairderm.errors import InputError
from fairderm.snapshots.hash_cache import HashCache
from fairderm.storage import compute_hash
from fairderm.study.study import Study

if TYPE_CHECKING:
    from fairderm.data.dataset import Dataset

ANNOTATION_KEYS = ("masks", "artifacts")
PHANTOM_SUFFIXES = (".yaml", ".yml")


@dataclass
class DataSource:
    """The location of a data set. All paths are absolute.

    Attributes:
        path: The data set's directory or table, or a phantom configuration.
        reader_options: The arguments `columns` and `encoding` of `read_dataset`.
        annotations: A directory of masks and an artifact table, under `ANNOTATION_KEYS`.
    """

    path: Path
    reader_options: dict[str, Any]
    annotations: dict[str, Path] = field(default_factory=dict)

    @cached_property
    def dataset(self) -> Dataset:
        """The result of `read_dataset`."""
        from fairderm.data.layouts import read_dataset

        return read_dataset(self.path, **self.reader_options)

    @property
    def directory(self) -> Path:
        """The directory that is searched for images."""
        return self.path if self.path.is_dir() else self.path.parent

    def compute_fingerprint(self, cache: HashCache) -> str | None:
        """Hash the data set and its annotations. Return None if any of them is absent or empty."""
        fingerprints = [self._hash_dataset(cache)]
        fingerprints += [hash_path(path, cache) for _, path in sorted(self.annotations.items())]
        return compute_hash(fingerprints) if all(fingerprints) else None

    def _hash_dataset(self, cache: HashCache) -> str | None:
        if self.path.suffix.lower() in PHANTOM_SUFFIXES or is_snapshot(self.path):
            return hash_path(self.path, cache)
        # Derm7pt's `clinic` selects a kind of image in its parent directory, and does not exist.
        is_virtual = (self.directory / "meta" / "meta.csv").is_file()
        if not (self.path.exists() or is_virtual):
            return None
        files = [file for file in list_files(self.directory) if not self._is_result(file)]
        if self.path.is_file():
            # Some layouts read a second table beside the first.
            files = [file for file in files if is_image(file) or "/" not in file]
        hashes = _hash_files(self.directory, files, cache)
        unlisted_files = self._find_unlisted_files(hashes, cache)
        unlisted_hashes = [cache.get_hash(path) for path in unlisted_files]
        if not (any(map(is_image, hashes)) or any(unlisted_hashes)):
            return None
        sibling_names = [
            sorted(path.name for path in parent.glob("*") if is_image(path.name))
            for parent in sorted({Path(path).parent for path in unlisted_files})
        ]
        return compute_hash(hashes, unlisted_hashes, sibling_names)

    def _is_result(self, file: str) -> bool:
        """Return whether a command may have written `file`, relative to `directory`."""
        path = self.directory / file if file.endswith(".csv") else None
        return file.endswith(".html") or bool(path and path.is_file() and is_result_table(path))

    def _find_unlisted_files(self, hashes: dict[str, str], cache: HashCache) -> list[str]:
        """Return the table's files that are not images in `hashes`, such as `../a.jpg`."""
        key = compute_hash(hashes, self.reader_options)
        entry = cache.unlisted_files.get(str(self.path), [""])
        if entry[0] != key:
            try:
                table = self.dataset.table
            except InputError:
                # The stage that reads the data set reports the error.
                return entry[1:]
            listed_paths = {f"{self.directory}/{file}" for file in hashes if is_image(file)}
            paths = [*table["path"], *table.get("mask", ())]
            entry = cache.unlisted_files[str(self.path)] = [
                key,
                *(path for path in paths if isinstance(path, str) and path not in listed_paths),
            ]
        return entry[1:]


def get_reader_options(settings: DataSettings, name: str) -> dict[str, Any]:
    """Return the `DataSource.reader_options` that `settings` imply for the data set `name`."""
    return {"columns": settings.columns if name == MAIN else {}, "encoding": settings.encoding}


def get_dataset_settings(settings: Settings) -> dict[str, tuple[str, str]]:
    """Return the section and the key in `params.yaml` of the path of each data set, by name."""
    return {MAIN: ("inputs", "images")} | {
        name: (section, name)
        for section in ("outside", "other_data")
        for name in getattr(settings, section)
    }


def get_configured_source(study: Study, name: str) -> DataSource:
    """Return the data set `name` and its annotations at the paths in the settings of `study`."""
    settings = study.settings
    section, key = get_dataset_settings(settings)[name]
    annotations: dict[str, Path] = {
        input_name: study.root / path
        for input_name, path in settings.inputs.items()
        if name == MAIN and input_name in ANNOTATION_KEYS
    }
    path = study.root / getattr(settings, section)[key]
    return DataSource(path, get_reader_options(settings.data, name), annotations)


def hash_path(path: Path, cache: HashCache) -> str | None:
    """Hash a file, or a directory's file names and contents. Return None if there is no file."""
    if not path.is_dir():
        return cache.get_hash(path)
    hashes = _hash_files(path, list_files(path), cache)
    return compute_hash(hashes) if hashes else None


def _hash_files(directory: Path, files: Iterable[str], cache: HashCache) -> dict[str, str]:
    hashes = {file: cache.get_hash(f"{directory}/{file}") for file in files}
    return {file: content_hash for file, content_hash in hashes.items() if content_hash}
