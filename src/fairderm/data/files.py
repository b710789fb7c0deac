"""Resolve image names to files, and match masks to images."""

import filecmp
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from fairderm.data.study_layout import OWNED_PATHS
from fairderm.errors import InputError

# A data set may have each image twice: as its original in these formats, and as an export.
_ORIGINAL_SUFFIXES = (".jfif", ".jpe", ".heic", ".heif", ".dcm", ".dicom")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", *_ORIGINAL_SUFFIXES)
IMAGE_SUFFIX_PATTERN = re.compile(
    rf"(_downsampled)?({'|'.join(map(re.escape, IMAGE_SUFFIXES))})$|_downsampled$", re.IGNORECASE
)
_MASK_DIRECTORY_PATTERN = re.compile(
    r"(^|/)([^\W_]+[ _-])?(masks?|segmentations?)([ _-][^/]*)?/", re.IGNORECASE
)
_MASK_SUFFIX_PATTERN = re.compile(r"[_\-. ](mask|seg|segmentation)(?=\.\w+$)", re.IGNORECASE)
_UNSUPPORTED_SUFFIX_PATTERN = re.compile(
    r"\.(3fr|apng|arw|avif|cr[23w]|czi|dib|dng|exr|gif|hdr|hif|ima|j2[ck]|jp[2fx]|jpe?g_\w+|jxl|jxr"
    r"|mha|mpo|ndpi|ne[fw]|nii(\.gz)?|nrrd|nrw|orf|p[bgnp]m|pcx|pef|pjp(eg)?|ps[bd]|qoi|ra[fw]|rw2"
    r"|srw|svs|tga|xcf)$",
    re.IGNORECASE,
)
_IMAGE_SIGNATURE_PATTERN = re.compile(
    rb"\xff\xd8\xff|\x89PNG|II\*\x00|MM\x00\*|RIFF....WEBP|....ftyp(hei|mif1|avif)|.{128}DICM",
    re.DOTALL,
)
_MAX_LISTED_FILES = 5


def list_files(directory: Path) -> list[str]:
    """Return the sorted relative POSIX paths of the files below `directory`.

    Symbolic links are followed. Hidden files, Office lock files and nested studies are skipped.
    If `directory` itself is a study, so are the paths that the study owns.
    """
    files: list[str] = []
    visited: set[str] = set()
    owned_paths = OWNED_PATHS if _is_study(directory) else ()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        real_path = os.path.realpath(parent)
        # A study's outputs include images and tables that are not part of the data set.
        if real_path in visited or (visited and _is_study(Path(parent))):
            subdirectories.clear()
            continue
        visited.add(real_path)
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(directory).parts)
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith((".", "__MACOSX")) and prefix + name not in owned_paths
        )
        files += [prefix + name for name in names if not name.startswith((".", "~$"))]
    return sorted(file for file in files if file not in owned_paths)


def _is_study(directory: Path) -> bool:
    return all(Path(directory, name).is_file() for name in ("dvc.yaml", "params.yaml"))


def is_image(path: str) -> bool:
    """Return whether `path` ends in one of `IMAGE_SUFFIXES`, ignoring case."""
    return path.lower().endswith(IMAGE_SUFFIXES)


def find_unsupported_images(directory: Path, files: Iterable[str] | None = None) -> list[str]:
    """Return the files that look like images, by suffix or content, but that `is_image` rejects.

    Args:
        directory: The directory to search.
        files: The result of `list_files(directory)`, if the caller has it.
    """
    return [
        file
        for file in (list_files(directory) if files is None else files)
        if not is_image(file)
        and (_UNSUPPORTED_SUFFIX_PATTERN.search(file) or _has_image_signature(directory / file))
    ]


def _has_image_signature(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return bool(_IMAGE_SIGNATURE_PATTERN.match(file.read(132)))


def describe_unsupported_images(files: Sequence[str]) -> str:
    """Return a message that counts `files` by suffix and names the first few of each."""
    files_by_suffix = defaultdict(list)
    for file in files:
        files_by_suffix[Path(file).suffix.lower() or "no suffix"].append(file)
    descriptions = [
        f"{suffix}: {len(names)} ({', '.join(names[:_MAX_LISTED_FILES])}"
        f"{', ...' * (len(names) > _MAX_LISTED_FILES)})"
        for suffix, names in files_by_suffix.items()
    ]
    return (
        f"Files that look like images but are not read: {'; '.join(descriptions)}. "
        f"Convert or rename them to one of {', '.join(IMAGE_SUFFIXES)}."
    )


def is_in_mask_directory(path: str) -> bool:
    """Return whether `path` is below a directory with a name like `masks` or `segmentations`."""
    return bool(_MASK_DIRECTORY_PATTERN.search(path))


def is_mask(path: str) -> bool:
    """Return whether `path` is an image in a mask directory, or has a suffix like `_mask.png`."""
    return is_image(path) and (
        is_in_mask_directory(path) or bool(_MASK_SUFFIX_PATTERN.search(path))
    )


def remove_mask_suffix(path: str) -> str:
    """Return `path` without a suffix like `_mask`: `a_mask.png` becomes `a.png`."""
    return _MASK_SUFFIX_PATTERN.sub("", path)


def build_short_ids(names: Sequence[str]) -> list[str]:
    """Return an id for each of `names`: its stem, with the fewest parents that keep ids distinct.

    File suffixes are kept only if two names differ in nothing else.
    """
    paths = [name.replace("\\", "/") for name in names]
    components = [
        (path.rpartition(".")[0] if is_image(path) else path).split("/") for path in paths
    ]
    distinct_count = len({tuple(parts) for parts in components})
    if distinct_count < len(set(paths)):
        components, distinct_count = [path.split("/") for path in paths], len(set(paths))
    depth = 1
    while len(set(ids := ["/".join(parts[-depth:]) for parts in components])) < distinct_count:
        depth += 1
    return ids


class NameIndex:
    """An index of `names` whose lookups ignore case, image suffix and leading directories."""

    def __init__(self, names: Iterable[str]) -> None:
        self._entries_by_stem = defaultdict(list)
        for index, name in enumerate(names):
            self._entries_by_stem[self._split_name(name)[0]].append((index, name))

    @staticmethod
    def _split_name(name: str) -> list[str]:
        """Return the normalized path components of `name` in reverse order, stem first."""
        normalized = unicodedata.normalize("NFC", name).casefold().replace("\\", "/")
        return IMAGE_SUFFIX_PATTERN.sub("", normalized).split("/")[::-1]

    def _score_match(self, query: str, name: str) -> tuple[int, bool, bool]:
        """Rank `name` by trailing components equal to those of `query`, then case, then suffix."""
        common_count = 0
        for query_part, name_part in zip(
            self._split_name(query), self._split_name(name), strict=False
        ):
            if query_part != name_part:
                break
            common_count += 1
        basename = name.rpartition("/")[2]
        query_basename = query.replace("\\", "/").rpartition("/")[2]
        return (
            common_count,
            query_basename in (basename, basename.rpartition(".")[0]),
            query_basename.lower() == basename.lower(),
        )

    def find_matches(self, query: str) -> list[int]:
        """Return the indices of the best matches for `query`: none, one, or several that tie."""
        candidates = self._entries_by_stem.get(self._split_name(query)[0], [])
        if len(candidates) < 2:
            return [index for index, _ in candidates]
        scores = {index: self._score_match(query, name) for index, name in candidates}
        best_score = max(scores.values())
        return [index for index, score in scores.items() if score == best_score]


def locate_files(names: Sequence[str], files: Sequence[str], root: Path) -> list[str | None]:
    """Resolve each name to a file.

    Args:
        names: Ids, file names or paths, as a table lists them.
        files: Candidate paths, relative to `root`.
        root: The data set's directory.

    Returns:
        For each name, a path relative to `root`, or None if no file matches.

    Raises:
        InputError: A name matches several files with different contents.
    """
    file_index = NameIndex(files)
    resolved_files: list[str | None] = []
    rows_by_file = defaultdict(list)
    for row, name in enumerate(names):
        matches = _resolve_external_path(name, root) or [
            files[index] for index in file_index.find_matches(name)
        ]
        resolved_file = _select_unique_file(matches, root, name) if matches else None
        resolved_files.append(resolved_file)
        if resolved_file:
            rows_by_file[resolved_file].append(row)
    # If a/1.jpg exists and b/1.jpg does not, the row for b/1.jpg must not resolve to a/1.jpg.
    for file, rows in rows_by_file.items():
        if len(rows) > 1:
            best_indices = NameIndex(names[row] for row in rows).find_matches(file)
            for index, row in enumerate(rows):
                if index not in best_indices and "/" in names[row].replace("\\", "/"):
                    resolved_files[row] = None
    return resolved_files


def _resolve_external_path(name: str, root: Path) -> list[str]:
    """Return `name` relative to `root` if it is an existing absolute or `..` path, as a list."""
    if (name.startswith("..") or os.path.isabs(name)) and (root / name).is_file():  # noqa: PTH117
        return [Path(os.path.relpath((root / name).resolve(), root.resolve())).as_posix()]
    return []


def _select_unique_file(files: list[str], root: Path, name: str) -> str:
    """Return the first of `files`, preferring exports. All of those must be identical."""
    files = [file for file in files if not file.lower().endswith(_ORIGINAL_SUFFIXES)] or files
    for other_file in files[1:]:
        if not filecmp.cmp(root / files[0], root / other_file, shallow=False):
            raise InputError(
                f"{root}: both {files[0]} and {other_file} match {name!r}, and their contents "
                "differ. Remove one, or include the directory and suffix in the name."
            )
    return files[0]


def match_masks(
    directory: Path, images: Sequence[str], files: Sequence[str] | None = None
) -> tuple[list[Path | None], list[str]]:
    """Match masks to images. The mask of X is named X, X_mask, X_seg, X_segmentation or X_lesion.

    Args:
        directory: Directory that contains the masks.
        images: Image ids or paths.
        files: Candidate masks, relative to `directory`. By default, all images below it.

    Returns:
        Each image's mask path or None, and the candidates that match no image.

    Raises:
        InputError: `directory` is not a directory, or a match is ambiguous.
    """
    if files is None:
        if not directory.is_dir():
            raise InputError(
                f"{directory} is not a directory. Specify the directory that contains the masks."
            )
        files = [file for file in list_files(directory) if is_image(file)]
    image_index = NameIndex(images)
    files_by_row: dict[int, list[str]] = defaultdict(list)
    unmatched_files: list[str] = []
    for file in files:
        rows = (
            image_index.find_matches(remove_mask_suffix(file))
            or image_index.find_matches(file)
            or image_index.find_matches(file.replace("_lesion.", "."))
        )
        if len(rows) > 1:
            raise InputError(
                f"{directory / file} could be the mask of {images[rows[0]]} or {images[rows[1]]}. "
                "Give the masks the same subdirectories as the images."
            )
        (files_by_row[rows[0]] if rows else unmatched_files).append(file)
    masks: list[Path | None] = [None] * len(images)
    for row, matches in files_by_row.items():
        # One directory may contain both the image X.jpg and its mask X_mask.png.
        candidates = [file for file in matches if is_mask(file)] or matches
        description = f"the mask of {images[row]}"
        masks[row] = directory / _select_unique_file(candidates, directory, description)
    return masks, unmatched_files
