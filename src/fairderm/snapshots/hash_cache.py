"""Content hashes of files, cached so that an unchanged file is read only once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from fairderm.storage import hash_file, read_json, write_json
from fairderm.study.study import Study

CACHE_FILE = "file-hashes.json"


@dataclass
class HashCache:
    """The content of a study's `CACHE_FILE`, which is local and may be deleted.

    Attributes:
        hashes: For each absolute path, its file status and hash, separated by a space.
        unlisted_files: For each data set's path, a hash of its directory listing, followed by the
            images and masks that its table names and that listing lacks.
    """

    hashes: dict[str, str] = field(default_factory=dict)
    unlisted_files: dict[str, list[str]] = field(default_factory=dict)

    def get_hash(self, path: Path | str) -> str | None:
        """Return `hash_file(path)`, or None if the file is missing or unreadable."""
        try:
            status = Path(path).stat()
            # The inode and change time detect renames and edits that restore size and mtime.
            signature = (
                f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
            )
            cached_signature, _, content_hash = self.hashes.get(str(path), "").partition(" ")
            if cached_signature != signature:
                content_hash = hash_file(path)
                self.hashes[str(path)] = f"{signature} {content_hash}"
        except OSError:
            return None
        return content_hash


@contextmanager
def open_hash_cache(study: Study) -> Iterator[HashCache]:
    """Yield the cache of `study`, and save it afterwards if it has changed."""
    path = study.scratch / CACHE_FILE
    content = read_json(path) if path.exists() else {}
    cache = HashCache(**{name: dict(entries) for name, entries in content.items()})
    try:
        yield cache
    finally:
        if vars(cache) != content:
            write_json(path, asdict(cache))
