"""Stored files: atomic writes, versioned JSON and content hashes."""

import hashlib
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fairderm.errors import InputError

FORMAT = 1
PACKAGE_DIRECTORY = Path(__file__).parent
HASH_LENGTH = 16


def to_jsonable(value: Any) -> Any:
    """Return `value` in JSON's types. NaN and infinity become None."""
    if isinstance(value, dict):
        return {str(key): to_jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_jsonable(item) for item in value]
    if isinstance(value, Path):
        return value.as_posix()
    if hasattr(value, "tolist"):
        return to_jsonable(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


@contextmanager
def write_atomically(path: Path, scratch_directory: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` on success.

    Args:
        path: The destination. An existing file or directory there is replaced.
        scratch_directory: Where the temporary path lies, on the same file system. By default
            beside `path`. A killed process leaves it behind, so pass this when the parent of
            `path` must hold only complete outputs.
    """
    directory = scratch_directory or path.parent
    directory.mkdir(parents=True, exist_ok=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = directory / f".draft-{uuid.uuid4().hex[:8]}-{path.name}"
    try:
        yield temporary_path
        if path.is_dir() and temporary_path.is_dir():
            shutil.rmtree(path)
        temporary_path.replace(path)
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write `content` to `path` atomically, with the key `format`."""
    text = json.dumps({"format": FORMAT, **to_jsonable(content)}, indent=1, ensure_ascii=False)
    write_text(path, text + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file of `write_json`. Raise `InputError` if it is corrupt or of a later format."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is damaged: {error}") from error
    check_format(content.pop("format", FORMAT), path)
    return content


def check_format(version: int, path: Path, latest_version: int = FORMAT) -> None:
    """Raise `InputError` if the file at `path` has a `version` above `latest_version`."""
    if version > latest_version:
        raise InputError(
            f"{path} has format version {version}, and this fairderm reads up to "
            f"{latest_version}. Upgrade fairderm to open it."
        )


def compute_hash(*parts: Any) -> str:
    """Return a short hash of JSON-like values, buffers and numeric arrays."""
    state = hashlib.sha256()
    for part in parts:
        if hasattr(part, "tobytes"):
            part = part.tobytes()
        if not isinstance(part, bytes):
            part = json.dumps(to_jsonable(part), sort_keys=True).encode()
        state.update(len(part).to_bytes(8) + part)
    return state.hexdigest()[:HASH_LENGTH]


def hash_file(path: str | os.PathLike[str]) -> str:
    """Return a short hash of a file's content."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:HASH_LENGTH]
