"""Lossless removal of a JPEG's metadata segments."""

import re

SIGNATURE = b"\xff\xd8\xff"
_APP0, _APP1, _APP14, _START_OF_SCAN, _END_OF_IMAGE = 0xE0, 0xE1, 0xEE, 0xDA, 0xD9
# Frame headers, Huffman and quantization tables, scan headers and the restart interval.
_CODING_MARKERS = {*range(0xC0, 0xD0), *range(0xDA, 0xE0)} - {0xC8}
# Stuffed bytes, restart markers and fill bytes are part of a scan, so they do not match.
_MARKER_PATTERN = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_JFIF_PAYLOAD = b"JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00"


def strip_jpeg(content: bytes, exif: bytes = b"") -> tuple[bytes, bool]:
    """Copy only the segments that determine the pixels of a JPEG's first image.

    Args:
        content: The JPEG file.
        exif: The payload of an EXIF segment to insert, if any.

    Returns:
        The new file, and whether `content` has an end-of-image marker.
    """
    # The presence of a JFIF or Adobe segment selects the color space, so each is rebuilt.
    jfif_segment = adobe_segment = b""
    coding_segments = []
    match = _MARKER_PATTERN.search(content)
    while match and (marker := match[0][1]) != _END_OF_IMAGE:
        start = match.start()
        end = match.end() + int.from_bytes(content[start + 2 : start + 4])
        payload = content[start + 4 : end]
        match = _MARKER_PATTERN.search(content, end)
        if marker == _START_OF_SCAN:
            end = match.start() if match else len(content)
        if marker in _CODING_MARKERS:
            coding_segments.append(content[start:end])
        elif marker == _APP0 and payload.startswith(b"JFIF\x00"):
            jfif_segment = _build_segment(_APP0, _JFIF_PAYLOAD)
        elif marker == _APP14 and payload.startswith(b"Adobe"):
            adobe_segment = _build_segment(_APP14, b"Adobe\x00\x64" + bytes(4) + payload[11:12])
    exif_segment = _build_segment(_APP1, exif) if exif else b""
    segments = [jfif_segment, exif_segment, adobe_segment, *coding_segments]
    return b"".join([b"\xff\xd8", *segments, b"\xff\xd9"]), match is not None


def _build_segment(marker: int, payload: bytes) -> bytes:
    return bytes([0xFF, marker]) + (len(payload) + 2).to_bytes(2) + payload
