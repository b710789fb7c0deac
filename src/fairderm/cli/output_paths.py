"""Output paths that overwrite neither each other nor source data."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

lazy import numpy as np
lazy from PIL import Image, PngImagePlugin

from fairderm.errors import InputError
lazy from fairderm.data.files import is_image, remove_mask_suffix
lazy from fairderm.data.image_files import open_image
lazy from fairderm.data.result_tables import is_result_table
lazy from fairderm.storage import write_atomically

type InputPaths = Iterable[Path | str | None]
type FileId = tuple[int, int]

_CELL_SEPARATOR_PATTERN = re.compile(r"[,;\t\r\n\"'/\\]")


def check_not_input(output_path: Path, input_paths: InputPaths) -> None:
    """Check that writing a table or a page to `output_path` destroys no source data.

    In a directory of inputs, only a new file or an earlier result of fairderm may be written.

    Args:
        output_path: The file to write.
        input_paths: The files and directories that the command reads, including its model and the
            images that it found. None and model URIs are ignored.

    Raises:
        InputError: `output_path` is an input, is in a model's directory, has an image suffix, or
            is a file of the user's that is among the inputs or lists an input image.
    """
    inputs = _index_inputs(input_paths)
    input_directory = _check_location(output_path, inputs)
    if is_image(output_path.name):
        raise InputError(
            f"--out {output_path} has an image suffix, so it could overwrite an input image or be "
            "read as one. Choose another --out."
        )
    if not _has_content(output_path) or _is_result_file(output_path):
        return
    image_paths = [path for path in inputs.values() if is_image(path.name)]
    image_directories = _index_inputs({path.parent for path in image_paths})
    if (
        input_directory
        or _get_file_id(output_path.parent) in image_directories
        or _lists_any_image(output_path, image_paths)
    ):
        raise InputError(
            f"--out {output_path} would overwrite an input: it belongs to the input data, and is "
            "not a result of fairderm. Choose another --out."
        )


def build_png_paths(image_paths: list[Path], output_directory: Path) -> list[Path]:
    """Return a distinct PNG path in `output_directory` for each of `image_paths`.

    A repeated file stem gets a suffix: `a.png`, `a (2).png`.
    """
    used_names, png_paths = set(), []
    for image_path in image_paths:
        name, occurrence = image_path.stem, 1
        while name.casefold() in used_names:  # Some file systems are case-insensitive.
            occurrence += 1
            name = f"{image_path.stem} ({occurrence})"
        used_names.add(name.casefold())
        png_paths.append(output_directory / f"{name}.png")
    return png_paths


def check_png_paths(
    png_paths: Sequence[Path], input_paths: InputPaths, command: str, *, match_masks: bool = True
) -> None:
    """Check that `write_png` neither replaces nor duplicates a source image or mask.

    Args:
        png_paths: The files to write, all in one directory.
        input_paths: As in `check_not_input`.
        command: The command's name. Only its own earlier outputs may be replaced.
        match_masks: Also reject `a.png` beside `a_mask.png`, where it would be read as a mask.

    Raises:
        InputError: A path is an input, is in an input directory, or has the stem of an image or
            the name of a file that `command` did not write.
    """
    inputs, output_directory = _index_inputs(input_paths), png_paths[0].parent
    if input_directory := _check_location(png_paths[0], inputs):
        raise InputError(
            f"--out {output_directory} would write into the input directory {input_directory}, "
            "where the outputs would be read as source images. Choose another --out."
        )
    images_by_stem = defaultdict(list)
    for path in filter(lambda path: is_image(path.name), output_directory.glob("*")):
        name = remove_mask_suffix(path.name) if match_masks else path.name
        images_by_stem[Path(name).stem.casefold()].append(path)
    for png_path in png_paths:
        if png_path.is_dir():
            raise InputError(f"{png_path} is a directory; expected a PNG file. Change --out.")
        _check_not_same_file(png_path, inputs)
        for path in (png_path, *images_by_stem[png_path.stem.casefold()]):
            if _has_content(path) and not _is_written_by(path, command):
                raise InputError(
                    f"Writing {png_path} would overwrite or duplicate {path}, which is not an "
                    f"output of `fairderm {command}`. Choose another --out."
                )


def write_png(pixels: np.ndarray, path: Path, command: str) -> None:
    """Write H x W x 3 uint8 `pixels` to `path` atomically, marked as an output of `command`."""
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", f"fairderm {command}")
    with write_atomically(path) as temporary_path:
        Image.fromarray(pixels).save(temporary_path, "PNG", compress_level=1, pnginfo=metadata)


def _is_written_by(path: Path, command: str) -> bool:
    try:
        with open_image(path) as image:
            return image.info.get("Software") == f"fairderm {command}"
    except InputError:
        return False


def _get_file_id(path: Path) -> FileId | None:
    """Return the device and inode of `path`, which all its links share, or None if it is absent."""
    if not path.exists():
        return None
    status = path.stat()
    return status.st_dev, status.st_ino


def _index_inputs(input_paths: InputPaths) -> dict[FileId, Path]:
    paths = (Path(path) for path in input_paths if path)
    return {file_id: path for path in paths if (file_id := _get_file_id(path))}


def _check_not_same_file(output_path: Path, inputs: dict[FileId, Path]) -> None:
    if _get_file_id(output_path) in inputs:
        raise InputError(f"--out {output_path} would overwrite an input. Choose another --out.")


def _check_location(output_path: Path, inputs: dict[FileId, Path]) -> Path | None:
    """Reject an input or a path in a model. Return the input directory that contains the path."""
    _check_not_same_file(output_path, inputs)
    # A path is in a directory through a symbolic link too, which `resolve` would hide.
    parents = (
        *Path(os.path.normpath(output_path.absolute())).parents,
        *output_path.resolve().parents,
    )
    directories = [inputs[file_id] for file_id in map(_get_file_id, parents) if file_id in inputs]
    for directory in directories:
        if (directory / "run.json").exists():
            raise InputError(
                f"--out {output_path} would write into the model directory {directory}. "
                "Choose another --out."
            )
    return next(iter(directories), None)


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _is_result_file(path: Path) -> bool:
    if path.suffix.lower() in (".html", ".htm"):
        return b"fairderm" in path.read_bytes()
    return is_result_table(path)


def _lists_any_image(table_path: Path, image_paths: list[Path]) -> bool:
    if not image_paths:
        return False
    if table_path.suffix.lower() in (".xls", ".xlsm", ".xlsx"):
        return True  # fairderm writes no workbook.
    text = table_path.read_bytes().replace(b"\x00", b"").decode(errors="replace")
    cells = {cell.strip() for cell in _CELL_SEPARATOR_PATTERN.split(text)}
    return any(path.name in cells or path.stem in cells for path in image_paths)
