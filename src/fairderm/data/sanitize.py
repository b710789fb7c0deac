"""Copies of image files with the same pixels and no identifying metadata."""

import io
import zlib
from pathlib import Path

from PIL import ExifTags, Image, ImageFile

from fairderm.data.decoding_memory import run_decoder
from fairderm.data.image_files import (
    JPEG_FORMATS,
    apply_orientation,
    decode_to_8_bits,
    get_orientation,
    open_image,
)
from fairderm.data.images import convert_to_rgb
from fairderm.data.jpeg import strip_jpeg

_PNG_SIGNATURE_LENGTH = 8
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_PNG_ORIENTATION_CHUNKS = {b"eXIf", b"iTXt", b"tEXt", b"zTXt"}
_PNG_MODES = ("1", "L", "LA", "RGB", "RGBA")
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # Each other orientation is its own inverse.


def sanitize_image(path: Path) -> tuple[bytes, str]:
    """Return a copy of an image or a mask that holds only its pixels and its EXIF orientation.

    `read_image`, `read_square` and `read_mask` decode the copy as they decode `path`. The result is
    deterministic, and sanitizing it again does not change it. Text that is burned into the pixels
    is not removed.

    Args:
        path: A file in any supported format.

    Returns:
        The content and its suffix. A JPEG, or a DICOM file's baseline JPEG frame, is copied without
        recompression as `.jpg`. Any other format becomes `.png`.

    Raises:
        InputError: The file is missing, unsupported or too large. Corrupt JPEG or PNG pixel data
            is not always detected, and then stays corrupt.
    """
    with open_image(path) as image:
        if image.format in JPEG_FORMATS:
            return _sanitize_jpeg(image), ".jpg"
        if image.format == "PNG":
            return run_decoder(image, lambda: _sanitize_png(image)), ".png"
        return run_decoder(image, lambda: _encode_png(image, path)), ".png"


def _read_content(image: ImageFile.ImageFile) -> bytes:
    assert image.fp
    image.fp.seek(0)
    return image.fp.read()


def _build_exif(orientation: int) -> bytes:
    """Return an EXIF payload with only `orientation`, or no bytes if it is 1."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes() if orientation != 1 else b""


def _sanitize_jpeg(image: ImageFile.ImageFile) -> bytes:
    content, is_complete = strip_jpeg(_read_content(image), _build_exif(get_orientation(image)))
    if not is_complete:
        image.load()  # Reject a truncated scan, which the new end marker would make decodable.
    return content


def _sanitize_png(image: ImageFile.ImageFile) -> bytes:
    content, chunks, chunk_types = _read_content(image), [], set()
    start = _PNG_SIGNATURE_LENGTH
    while (chunk_type := content[start + 4 : start + 8]) not in (b"IEND", b""):
        end = start + 12 + int.from_bytes(content[start : start + 4])
        if chunk_type in _PNG_PIXEL_CHUNKS:
            chunks.append(content[start:end])
        chunk_types.add(chunk_type)
        start = end
    if not chunk_type:
        image.load()  # Reject a truncated file.
    # Reading the orientation may decode the image, so skip it if no chunk can hold one.
    if chunk_types & _PNG_ORIENTATION_CHUNKS and (exif := _build_exif(get_orientation(image))):
        chunks.insert(1, _build_png_chunk(b"eXIf", exif.removeprefix(b"Exif\x00\x00")))
    return b"".join([content[:_PNG_SIGNATURE_LENGTH], *chunks, _build_png_chunk(b"IEND", b"")])


def _build_png_chunk(chunk_type: bytes, payload: bytes) -> bytes:
    checksum = zlib.crc32(chunk_type + payload).to_bytes(4)
    return len(payload).to_bytes(4) + chunk_type + payload + checksum


def _encode_png(image: ImageFile.ImageFile, path: Path) -> bytes:
    orientation = get_orientation(image)
    decoded = decode_to_8_bits(image, path)
    if decoded.has_transparency_data:
        decoded = decoded.convert("RGBA")  # A mask's lesion may be its alpha channel.
    elif decoded.mode not in _PNG_MODES:
        decoded = convert_to_rgb(decoded)
    # `read_mask` needs the orientation to align a mask that was drawn on the stored pixels.
    stored = apply_orientation(decoded, _INVERSE_ORIENTATIONS.get(orientation, orientation))
    stored.info = {}
    buffer = io.BytesIO()
    stored.save(buffer, "PNG", compress_level=3, exif=_build_exif(orientation))
    return buffer.getvalue()
