"""Incremental copying of images and masks into a snapshot, without their metadata."""

import logging
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
from tqdm import tqdm

from fairderm.data.sanitize import sanitize_image
from fairderm.errors import InputError
from fairderm.snapshots.hash_cache import HashCache
from fairderm.snapshots.usage import format_size
from fairderm.storage import hash_file, write_atomically

log = logging.getLogger(__name__)

MAX_WORKER_COUNT = 8
MAX_LISTED_ERRORS = 10
# Characters that some file system forbids, and prefixes of names that readers skip.
_UNSAFE_PATTERN = re.compile(r'[\x00-\x1f<>:"/\\|?*%]|^[.~]')


def get_file_stem(image_id: str, directory_name: str = "images") -> str:
    """Return the path in a snapshot, without a suffix, for `image_id` in `directory_name`."""
    return (
        f"{directory_name}/{_UNSAFE_PATTERN.sub(lambda match: f'%{ord(match[0]):02X}', image_id)}"
    )


class SnapshotFiles:
    """The imported files of the snapshot in `directory`, during one import.

    Args:
        directory: The snapshot's directory.
        previous_files: `SnapshotManifest.files` before the import.
        cache: The study's hash cache.
        scratch_directory: The directory for temporary files.
    """

    def __init__(
        self,
        directory: Path,
        previous_files: dict[str, str],
        cache: HashCache,
        scratch_directory: Path,
    ) -> None:
        self.directory, self.scratch_directory, self.cache = directory, scratch_directory, cache
        self.previous_files, self.files = previous_files, dict(previous_files)
        self._file_by_stem = {file.rpartition(".")[0]: file for file in previous_files}
        self._errors: list[str] = []

    def find_copy(self, stem: str, source_hash: str | None) -> str | None:
        """Return the existing file with `stem`, unless its original lacked `source_hash`.

        With `source_hash` None, the original is missing, and any earlier copy is returned.
        """
        file = self._file_by_stem.get(stem)
        if file is None or not (self.directory / file).exists():
            return None
        return file if source_hash in (None, self.previous_files[file].split()[0]) else None

    def copy_files(self, table: pd.DataFrame) -> pd.DataFrame:
        """Copy the new and changed files of `table`, and return it with the copies' paths.

        Raises:
            InputError: The disk is too small, or a file added by hand has the name of a copy.
        """
        self._check_disk_space(table)
        rows = table.reindex(columns=["image", "path", "mask"]).to_numpy().tolist()
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_WORKER_COUNT))
        try:
            results = pool.map(lambda row: self._copy_row(*row), rows)
            files = list(tqdm(results, "Copying", len(rows), False, unit="image", disable=None))
        finally:
            pool.shutdown(cancel_futures=True)
        if self._errors:
            log.warning(
                "%d unreadable files are left empty. Replace them, or set data.skip_bad_images.%s",
                len(self._errors),
                "".join(f"\n  {error}" for error in sorted(self._errors)[:MAX_LISTED_ERRORS]),
            )
        copies = pd.DataFrame(files, table.index, ["path", "mask"], dtype=object)
        return table.assign(**copies[copies.columns.intersection(table.columns)])

    def delete_unlisted(self, listed_files: set[str]) -> None:
        """Delete each imported file that is not in `listed_files` and was not changed by hand."""
        for file in self.files.keys() - listed_files:
            if self.cache.get_hash(self.directory / file) == self.files.pop(file).split()[1]:
                (self.directory / file).unlink()

    def _check_disk_space(self, table: pd.DataFrame) -> None:
        rows = table.dropna(subset="path")
        # DVC's cache holds a second copy.
        required_bytes = 2 * sum(
            Path(path).stat().st_size
            for image_id, path in zip(rows["image"], rows["path"], strict=True)
            if not self.find_copy(get_file_stem(image_id), None) and Path(path).exists()
        )
        if required_bytes > (free_bytes := shutil.disk_usage(self.scratch_directory).free):
            raise InputError(
                f"The snapshot in {self.directory} needs {format_size(required_bytes)} with DVC's "
                f"cache, and {format_size(free_bytes)} is free. Free some space, or leave the data "
                "outside the study with `fairderm init --no-copy`."
            )

    def _copy_row(self, image_id: str, image: object, mask: object) -> list[str | None]:
        mask_stem = get_file_stem(f"{image_id}_mask", "masks")
        # The masks of a missing image cannot be matched, so its earlier mask is kept.
        has_mask = isinstance(mask, str) or not isinstance(image, str)
        return [
            self._copy_file(get_file_stem(image_id), image),
            self._copy_file(mask_stem, mask) if has_mask else None,
        ]

    def _copy_file(self, stem: str, original: object) -> str | None:
        """Return the path of the copy of `original`, or of an earlier copy if it is missing."""
        source_hash = self.cache.get_hash(original) if isinstance(original, str) else None
        if (file := self.find_copy(stem, source_hash)) or not isinstance(original, str):
            return file
        try:
            content, suffix = sanitize_image(Path(original))
        except InputError as error:
            # The metadata of a corrupt file cannot be removed, and `prepare` reports an empty one.
            self._errors.append(str(error))
            content, suffix = b"", ".png"
        file = stem + suffix
        path = self.directory / file
        if file not in self.previous_files and path.exists() and path.read_bytes() != content:
            raise InputError(
                f"{path} was added by hand, and the original data now has another image with its "
                "name. Rename one of them."
            )
        with write_atomically(path, self.scratch_directory) as temporary_path:
            temporary_path.write_bytes(content)
        self.files[file] = f"{source_hash} {hash_file(path)}"
        return file
