"""Open an image file by its content, whatever its suffix, and convert it to 8 bits per sample."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from fairderm.data.bit_depth import UINT16_SCALE, infer_full_scale, scale_to_uint8
from fairderm.errors import InputError

MAX_PIXELS = 80_000_000
FORMAT_NAMES = "JPEG, PNG, BMP, TIFF, WebP, HEIC or DICOM"
JPEG_FORMATS = ("JPEG", "MPO")
_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TIFF_SIGNATURES = (b"II*\x00", b"MM\x00*")
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error)


@contextmanager
def open_image(source: Path | bytes) -> Iterator[ImageFile.ImageFile]:
    """Read the header of `source`, a path or a file's bytes, without decoding its pixels.

    Raises:
        InputError: The image is missing, unsupported or larger than `MAX_PIXELS`, or decoding
            fails in the `with` block.
    """
    name = "The image" if isinstance(source, bytes) else str(source)
    size_message = f"{name} is above the limit of {MAX_PIXELS:,} pixels. Downscale it."
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
            image = _identify_image(file, name)
            if image.width * image.height > MAX_PIXELS:
                raise InputError(size_message)
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(size_message) from error
    except FileNotFoundError as error:
        raise InputError(f"{name} is missing.") from error
    except _DECODING_ERRORS as error:
        raise InputError(f"{name} cannot be read ({error}). Copy or export it again.") from error


def _identify_image(file: IO[bytes], name: str) -> ImageFile.ImageFile:
    header = file.read(132)
    file.seek(0)
    # The libraries for DICOM and HEIC are imported on first use, because most data sets have none.
    if header[128:] == b"DICM":
        from fairderm.data.dicom import open_dicom

        return open_dicom(file)
    if header[4:8] == b"ftyp" and header[8:12] in _HEIF_BRANDS:
        from pillow_heif import HeifImageFile

        return HeifImageFile(file)
    try:
        return Image.open(file, formats=_PILLOW_FORMATS)
    except Image.UnidentifiedImageError as error:
        if header.startswith(_TIFF_SIGNATURES):
            raise InputError(
                f"{name} is a TIFF that is corrupt or has an unsupported bit depth, such as 32-bit "
                "or float color. Export it with 8 or 16 bits per sample."
            ) from error
        reason = f"not a {FORMAT_NAMES} image" if header else "empty"
        raise InputError(f"{name} is {reason}. Copy or export it again.") from error


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of `image`, from 1 (upright) to 8."""
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Return a copy of `image`, transposed as the EXIF `orientation` specifies."""
    transposed = image.copy()
    transposed.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(transposed, in_place=True)
    return transposed


def has_high_bit_depth(image: Image.Image) -> bool:
    """Return whether `image` is grayscale with 16- or 32-bit samples."""
    return image.mode.startswith(("I", "F"))


def has_16_bit_color(image: ImageFile.ImageFile) -> bool:
    """Return whether the undecoded `image` has color samples that Pillow truncates to 8 bits."""
    return (
        image.format in ("PNG", "TIFF")
        and image.mode in ("RGB", "RGBA")
        and any(";16" in str(tile.args) for tile in image.tile)
    )


def decode_levels(image: ImageFile.ImageFile, source: Path | bytes) -> np.ndarray | None:
    """Decode and orient `image` in place, and return its samples if they need scaling to 8 bits.

    Args:
        image: The result of `open_image`.
        source: The argument of `open_image`.
    """
    is_truncated = has_16_bit_color(image)
    ImageOps.exif_transpose(image, in_place=True)
    if has_high_bit_depth(image):
        return np.asarray(image)
    # High bytes under 64 mean at most 14 significant bits, so the low bytes are needed too.
    if is_truncated and np.max(image.getextrema()[:3]) < 64:
        content = source if isinstance(source, bytes) else Path(source).read_bytes()
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
        levels = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
        if levels is not None and infer_full_scale(levels) != UINT16_SCALE:
            return levels[..., ::-1]
    return None


def decode_to_8_bits(image: ImageFile.ImageFile, source: Path | bytes) -> Image.Image:
    """Return `image` oriented and with 8-bit samples. The arguments are `decode_levels`'s."""
    levels = decode_levels(image, source)
    if levels is None:
        return image
    return Image.fromarray(scale_to_uint8(levels, infer_full_scale(levels)))
