"""Download, verify and extract the public data sets of the catalogue."""

import itertools
import logging
import shutil
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pooch
import requests
from filelock import FileLock, Timeout
from tqdm import tqdm

from fairderm.errors import InputError
from fairderm.storage import check_format, write_atomically
from fairderm.yaml_files import read_yaml

log = logging.getLogger(__name__)

CATALOGUE = Path(__file__).with_name("catalogue.yaml")
_CHUNK_BYTES = 2**16
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class CatalogueEntry:
    """One data set of the catalogue. The field names are the catalogue's YAML keys.

    Attributes:
        title: Display name.
        licence: Licence of the files.
        credit: Attribution text.
        address: Base URL of `files`, or the page on which to request access.
        files: File specifications. Each has `path`, and may have `checksum`, `bytes`, and `each`,
            which lists the values of every placeholder in `path`.
        request: Instructions for a data set that cannot be downloaded automatically.
    """

    title: str
    licence: str
    credit: str
    address: str
    files: list[dict[str, Any]] = field(default_factory=list)
    request: str = ""


def read_catalogue(path: Path = CATALOGUE) -> dict[str, CatalogueEntry]:
    """Return the entries of the catalogue file at `path`, keyed by data set name.

    Raises:
        InputError: The file is not a valid catalogue.
    """
    try:
        content = read_yaml(path)
        check_format(content["format"], path)
        return {name: CatalogueEntry(**entry) for name, entry in content["sources"].items()}
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{path} is not a valid catalogue ({error}). Use {CATALOGUE} as a template."
        ) from error


def download_entry(entry: CatalogueEntry, output_directory: Path) -> None:
    """Download, verify and extract the files of `entry`. A repeated call resumes.

    Args:
        entry: The data set to download.
        output_directory: Destination, which is created if necessary.

    Raises:
        InputError: A request or a verification fails, or another download holds the lock.
    """
    pooch.get_logger().setLevel(logging.WARNING)
    output_directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(output_directory / ".download.lock", timeout=0):
            for file_spec in entry.files:
                placeholders = file_spec.get("each", {})
                for values in itertools.product(*placeholders.values()):
                    substitutions = dict(zip(placeholders, values, strict=True))
                    relative_path = file_spec["path"].format(**substitutions)
                    _download_file(entry.address, relative_path, file_spec, output_directory)
    except Timeout as error:
        raise InputError(
            f"Another download is writing to {output_directory}. Wait until it finishes."
        ) from error


def _download_file(
    base_url: str, relative_path: str, file_spec: dict[str, Any], output_directory: Path
) -> None:
    target = output_directory / relative_path
    if not target.resolve().is_relative_to(output_directory.resolve()):
        raise InputError(
            f"Catalogue path {relative_path!r} resolves outside {output_directory}. "
            "Use a relative path without '..'."
        )
    is_archive = target.suffix == ".zip"
    if is_archive and target.with_suffix("").is_dir():
        return
    url = f"{base_url.rstrip('/')}/{relative_path}"
    partial_path = target.with_name(f"{target.name}.part")

    def run_download(url: str, output_path: str, _: object) -> None:
        _resume_download(url, partial_path)
        partial_path.replace(output_path)

    try:
        pooch.retrieve(
            url, file_spec.get("checksum"), target.name, target.parent, downloader=run_download
        )
    except requests.RequestException as error:
        raise InputError(f"Could not download {url}: {error}. Run this again to resume.") from error
    except ValueError as error:
        raise InputError(f"{url} does not match its checksum. Run this again. {error}") from error
    if (byte_count := target.stat().st_size) != file_spec.get("bytes", byte_count):
        target.unlink()
        raise InputError(
            f"{url} has {byte_count:,} bytes; expected {file_spec['bytes']:,}. Run this again."
        )
    if is_archive:
        _extract_archive(target)


def _resume_download(url: str, partial_path: Path) -> None:
    """Append the remaining bytes of `url` to `partial_path`, or restart if `Range` is ignored."""
    offset = partial_path.stat().st_size if partial_path.exists() else 0
    # Range offsets refer to the encoded response, so compression must be disabled.
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        if offset and response.status_code == requests.codes.range_not_satisfiable:
            return
        response.raise_for_status()
        if response.status_code != requests.codes.partial_content:
            offset = 0
        total_bytes = offset + int(response.headers.get("Content-Length", 0))
        with (
            partial_path.open("ab" if offset else "wb") as file,
            tqdm(
                desc=partial_path.stem,
                initial=offset,
                total=total_bytes,
                unit="B",
                unit_scale=True,
                disable=None,
                leave=False,
            ) as progress,
        ):
            for chunk in response.iter_content(_CHUNK_BYTES):
                progress.update(file.write(chunk))


def _extract_archive(archive_path: Path) -> None:
    """Extract `X.zip` to the directory `X` atomically, then delete the archive."""
    log.info("Extracting %s", archive_path.name)
    directory = archive_path.with_suffix("")
    try:
        with (
            zipfile.ZipFile(archive_path) as archive,
            write_atomically(directory) as temporary_directory,
        ):
            members = archive.infolist()
            required_bytes = sum(member.file_size for member in members)
            free_bytes = shutil.disk_usage(archive_path.parent).free
            if required_bytes > free_bytes:
                raise InputError(
                    f"Extracting {archive_path} requires {required_bytes:,} bytes, but "
                    f"{free_bytes:,} are free. Free disk space, then run this again."
                )
            for member in members:
                # zipfile removes `..` and drive letters, and creates no symbolic links.
                member.filename = member.filename.removeprefix(f"{directory.name}/") or "./"
            archive.extractall(temporary_directory, members)
    except zipfile.BadZipFile as error:
        archive_path.unlink()
        raise InputError(f"{archive_path} was corrupt ({error}). Run this again.") from error
    archive_path.unlink()
