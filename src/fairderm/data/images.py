"""Decode images and masks, applying EXIF orientation and converting colour modes."""

import logging
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageFile, ImageOps

from fairderm.data.bit_depth import UINT16_SCALE, infer_full_scale
from fairderm.data.decoding_memory import run_decoder
from fairderm.data.files import (
    describe_unsupported_images,
    find_unsupported_images,
    is_image,
    list_files,
)
from fairderm.data.image_files import (
    FORMAT_NAMES,
    JPEG_FORMATS,
    apply_orientation,
    decode_levels,
    decode_to_8_bits,
    get_orientation,
    has_16_bit_color,
    has_high_bit_depth,
    open_image,
)
from fairderm.data.preprocessing import Preprocessing
from fairderm.errors import InputError
from fairderm.storage import compute_hash, hash_file

log = logging.getLogger(__name__)
_COMPOSITING_ROWS = 256


def find_images(paths: list[Path]) -> list[Path]:
    """Return the files in `paths` and the images below its directories, sorted and unique.

    Files that look like images of an unsupported format are named in a warning.

    Raises:
        InputError: A path does not exist, or a directory contains no images.
    """
    image_paths: set[Path] = set()
    for path in map(Path, paths):
        if not path.exists():
            raise InputError(f"{path} does not exist. Specify an image or a directory of images.")
        if path.is_dir():
            names = list_files(path)
            files = [path / name for name in names if is_image(name)]
            if unsupported_names := find_unsupported_images(path, names):
                log.warning("%s: %s", path, describe_unsupported_images(unsupported_names))
        else:
            files = [path]
        if not files:
            raise InputError(f"{path} contains no {FORMAT_NAMES} images.")
        image_paths.update(files)
    return sorted(image_paths)


def read_image(source: Path | bytes) -> np.ndarray:
    """Decode an image at full resolution.

    Args:
        source: Path of an image file, or its bytes.

    Returns:
        uint8 RGB of shape (height, width, 3), with EXIF orientation applied.

    Raises:
        InputError: The image is missing, corrupt, unsupported or too large.
    """
    with open_image(source) as image:
        return run_decoder(image, lambda: np.array(convert_to_rgb(decode_to_8_bits(image, source))))


def read_square(
    source: Path | bytes, size: int, preprocessing: Preprocessing | None = None
) -> tuple[np.ndarray, float]:
    """Decode an image and resize it to a square.

    Args:
        source: Path of an image file, or its bytes.
        size: Side of the result, in pixels.
        preprocessing: An imported model's resize and crop. By default nothing is cropped.

    Returns:
        uint8 RGB of shape (size, size, 3), and the aspect ratio (width / height) of the region
        that it shows. Both have EXIF orientation applied.

    Raises:
        InputError: The image is missing, corrupt, unsupported or too large.
    """

    def decode_square() -> tuple[np.ndarray, float]:
        untransposed_size = image.size
        decoded = convert_to_rgb(decode_to_8_bits(image, source))
        if preprocessing:
            square, aspect_ratio = preprocessing.crop_image(decoded, size)
        else:
            square = decoded.resize((size, size), Image.Resampling.BICUBIC)
            aspect_ratio = width / height if decoded.size == untransposed_size else height / width
        return np.array(square), aspect_ratio

    with open_image(source) as image:
        width, height = image.size
        if image.format in JPEG_FORMATS and not preprocessing:
            image.draft(None, (size, size))
        return run_decoder(image, decode_square)


def read_mask(
    path: Path,
    image_path: Path,
    shape: tuple[int, int],
    preprocessing: Preprocessing | None = None,
) -> np.ndarray:
    """Decode a lesion mask, aligned with its image after EXIF orientation.

    Args:
        path: Path of the mask file.
        image_path: Path of the image that the mask annotates.
        shape: Output (height, width).
        preprocessing: The resize and crop that `read_square` applies to the image, if any.

    Returns:
        A boolean array of `shape` that is true inside the lesion.

    Raises:
        InputError: Either file is missing, corrupt, unsupported or too large.
    """

    def decode_mask() -> tuple[np.ndarray, bool]:
        orientation = get_orientation(image)
        ImageOps.exif_transpose(image, in_place=True)
        return _binarize_mask(image), orientation != 1

    with open_image(path) as image:
        mask, has_orientation = run_decoder(image, decode_mask)
    if not has_orientation:
        mask = _align_mask(mask, image_path)
    if preprocessing:
        crop, _ = preprocessing.crop_image(Image.fromarray(mask).convert("L"), shape[0])
        mask = np.asarray(crop) > 127
    return _resize_mask(mask, shape)


def hash_image_file(path: Path) -> str:
    """Return the key of the pixels that the file at `path` decodes to, for use in caches.

    It is `hash_file(path)`, unless the file's samples span less than their type (12 bits in a
    16-bit PNG, or 0 to 255 in a float TIFF). Release 0.1 decoded such a file to other pixels, so
    the outputs that it cached must not match.
    """
    file_hash = hash_file(path)
    with suppress(InputError), open_image(path) as image:
        if has_high_bit_depth(image) or has_16_bit_color(image):
            full_scale = run_decoder(image, lambda: _find_full_scale(image, path))
            if full_scale not in (None, 1, UINT16_SCALE):
                return compute_hash(file_hash, full_scale)
    return file_hash


def _find_full_scale(image: ImageFile.ImageFile, path: Path) -> int | None:
    levels = decode_levels(image, path)
    return None if levels is None else infer_full_scale(levels)


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Convert an 8-bit `image` of any mode to RGB, compositing transparency on white."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    # Compositing needs three temporary copies, so it runs on strips.
    output = Image.new("RGB", image.size)
    for top in range(0, image.height, _COMPOSITING_ROWS):
        box = (0, top, image.width, min(top + _COMPOSITING_ROWS, image.height))
        strip = image.crop(box).convert("RGBA")
        output.paste(Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip), box)
    return output


def _binarize_mask(image: Image.Image) -> np.ndarray:
    if (
        image.has_transparency_data
        and (alpha := np.asarray(image.convert("RGBA"))[..., 3]).min() == 0
    ):
        levels = alpha
    elif image.mode in ("1", "L") or has_high_bit_depth(image):
        levels = np.asarray(image)
    else:
        levels = np.asarray(image.convert("RGB")).max(axis=2)
    # Integers below 16 are region labels. Other masks may have antialiasing or JPEG artifacts.
    max_level = levels.max()
    return levels > (0 if max_level < 16 and image.mode != "F" else max_level / 2)


def _resize_mask(mask: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    levels = mask.astype(np.uint8) * 255
    return cv2.resize(levels, (shape[1], shape[0]), interpolation=cv2.INTER_AREA) > 127


def _align_mask(mask: np.ndarray, image_path: Path) -> np.ndarray:
    """Apply the EXIF orientation of `image_path` to `mask`, if the result fits the image better."""
    with open_image(image_path) as image:
        if image.format == "PNG" and "exif" not in image.info:
            return mask  # Pillow would decode the entire PNG to search for EXIF data.
        orientation = get_orientation(image)
    if orientation == 1:
        return mask
    transposed_mask = np.asarray(apply_orientation(Image.fromarray(mask), orientation))
    pixels, aspect_ratio = read_square(image_path, 64)

    def score_alignment(candidate: np.ndarray) -> tuple[bool, float]:
        # Rank by aspect ratio. Lesion contrast breaks the tie for flips and square images.
        aspect_matches = abs(np.log(candidate.shape[1] / candidate.shape[0] / aspect_ratio)) < 0.05
        is_lesion = _resize_mask(candidate, (64, 64))
        if is_lesion.all() or not is_lesion.any():
            return aspect_matches, 0.0
        return aspect_matches, np.abs(pixels[is_lesion].mean(0) - pixels[~is_lesion].mean(0)).sum()

    return max(mask, transposed_mask, key=score_alignment)
