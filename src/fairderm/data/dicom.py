"""DICOM files as Pillow images. Importing this module imports pydicom, which is slow."""

import io
import struct
from typing import IO, Any

import numpy as np
import pydicom
from PIL import Image, ImageFile
from pydicom.encaps import generate_frames
from pydicom.errors import BytesLengthException, InvalidDicomError
from pydicom.pixels import apply_color_lut, get_decoder, pixel_array
from pydicom.uid import JPEGBaseline8Bit

from fairderm.data.bit_depth import infer_full_scale, scale_to_uint8
from fairderm.data.jpeg import strip_jpeg

_PYDICOM_ERRORS = (
    AttributeError,
    BytesLengthException,
    InvalidDicomError,
    KeyError,
    RuntimeError,
    StopIteration,
    TypeError,
    struct.error,
)


class DicomImageFile(ImageFile.ImageFile):
    """The first frame of `dataset`, which was read from `file`. It is decoded on first use."""

    format = "DICOM"

    def __init__(self, file: IO[bytes], dataset: pydicom.Dataset) -> None:
        self._dataset: pydicom.Dataset | None = dataset
        super().__init__(file)

    def _open(self) -> None:
        assert self._dataset
        self._size = (self._dataset.Columns, self._dataset.Rows)
        self._mode = "L" if "MONOCHROME" in self._dataset.PhotometricInterpretation else "RGB"

    def load(self) -> Any:
        if self._dataset:
            try:
                self.im = Image.fromarray(_decode_frame(self._dataset)).convert(self.mode).im
            except _PYDICOM_ERRORS as error:
                raise ValueError(f"invalid DICOM pixel data: {error}") from error
            self._dataset = None
        return super().load()


def open_dicom(file: IO[bytes]) -> ImageFile.ImageFile:
    """Open the first frame of the DICOM `file`, without decoding it.

    A baseline JPEG frame, as in ISIC 2020, is opened as a JPEG without metadata, so that it can be
    decoded at a reduced scale and copied without recompression.

    Raises:
        ValueError: `file` is corrupt, has no image, or has a compression without a decoder.
    """
    try:
        dataset = pydicom.dcmread(file, defer_size="1 MB")
        if "PixelData" not in dataset:
            raise ValueError("it is a DICOM file without pixel data")
        syntax = dataset.file_meta.TransferSyntaxUID
        if not get_decoder(syntax).is_available:
            raise ValueError(f"its DICOM compression, {syntax.name}, has no installed decoder")
        is_ycbcr = dataset.PhotometricInterpretation in ("YBR_FULL", "YBR_FULL_422")
        if syntax == JPEGBaseline8Bit and is_ycbcr:
            frame_count = int(dataset.get("NumberOfFrames") or 1)
            frame = next(generate_frames(dataset.PixelData, number_of_frames=frame_count))
            content, is_complete = strip_jpeg(frame)
            return Image.open(io.BytesIO(content if is_complete else frame), formats=["JPEG"])
        return DicomImageFile(file, dataset)
    except _PYDICOM_ERRORS as error:
        raise ValueError(f"invalid DICOM header: {error}") from error


def _decode_frame(dataset: pydicom.Dataset) -> np.ndarray:
    """Return the first frame of `dataset` as uint8 grayscale or RGB. pydicom converts YBR."""
    levels, bit_count = pixel_array(dataset, index=0), dataset.BitsStored
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        levels = apply_color_lut(levels, dataset)
        bit_count = 8 * levels.itemsize
    elif levels.dtype.kind == "i":
        if levels.min() < 0:
            levels = levels.astype(np.int64) + 2 ** (bit_count - 1)
        else:
            bit_count -= 1
    # Many exporters declare the width of the container, as PNG and TIFF do.
    full_scale = infer_full_scale(levels) if bit_count >= 15 else 2**bit_count - 1
    pixels = scale_to_uint8(levels, full_scale)
    return 255 - pixels if dataset.PhotometricInterpretation == "MONOCHROME1" else pixels
