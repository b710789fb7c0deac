"""HEIC, DICOM and high bit depths, and sanitized copies of every format."""

import io
import sys
import zlib

import cv2
import numpy as np
import pillow_heif
import pydicom
import pytest
from PIL import Image, PngImagePlugin
from pydicom.encaps import encapsulate
from pydicom.pixels import convert_color_space, set_pixel_data

from fairderm.data.files import (
    describe_unsupported_images,
    find_unsupported_images,
    list_files,
    locate_files,
)
from fairderm.data.images import find_images, hash_image_file, read_image, read_mask, read_square
from fairderm.data.sanitize import sanitize_image
from fairderm.errors import InputError
from fairderm.storage import hash_file

IDENTIFIER = "Roe^Jane-MRN4711"
RGB = cv2.resize(np.random.default_rng(0).integers(40, 250, (3, 4, 3), np.uint8), (128, 96))
GRAY = RGB[..., 0]
GRAY_AS_RGB = np.dstack([GRAY] * 3)
XMP = f"<x:xmpmeta><dc:creator>{IDENTIFIER}</dc:creator></x:xmpmeta>".encode()


def encode_image(pixels, image_format, mode=None, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_color(levels, suffix):
    return cv2.imencode(suffix, levels[..., ::-1])[1].tobytes()


def widen_levels(pixels, bit_count, dtype=np.uint16):
    return (pixels * ((2**bit_count - 1) / 255)).round().astype(dtype)


def build_exif(orientation=1):
    exif = Image.Exif()
    exif[0x0112], exif[0x013B] = orientation, IDENTIFIER
    exif.get_ifd(0x8825)[0x001C] = IDENTIFIER.encode()  # GPS area
    return exif.tobytes()


def encode_heic(**options):
    buffer = io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(RGB)).save(buffer, quality=95, **options)
    return buffer.getvalue()


def encode_dicom(levels, interpretation, bits_stored=8, frame=None, syntax=None, **elements):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.DermoscopicPhotographyImageStorage
    dataset.PatientName = IDENTIFIER
    set_pixel_data(dataset, levels, interpretation, bits_stored)
    dataset.update(elements)
    if frame:
        dataset.file_meta.TransferSyntaxUID = syntax or pydicom.uid.JPEGBaseline8Bit
        dataset.PixelData = encapsulate([frame])
    elif syntax:
        dataset.file_meta.TransferSyntaxUID = syntax
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def encode_palette_dicom():
    elements = {}
    for color in ("Red", "Green", "Blue"):
        elements[f"{color}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        elements[f"{color}PaletteColorLookupTableData"] = (
            np.arange(256, dtype="<u2")[::-1] * 257
        ).tobytes()
    return encode_dicom(255 - GRAY, "PALETTE COLOR", **elements)


def encode_identified_jpeg(mode="RGB", orientation=6, **options):
    """Return a JPEG with `IDENTIFIER` in every kind of segment, and after its end."""
    marker = IDENTIFIER.encode()
    metadata = {
        "exif": build_exif(orientation),
        "xmp": XMP,
        "comment": marker,
        "icc_profile": marker,
    }
    content = encode_image(RGB, "JPEG", mode, **metadata, **options)
    thumbnail = encode_image(GRAY[:8, :8], "JPEG", comment=marker)
    iptc = b"Photoshop 3.0\x008BIM\x04\x04\x00\x00" + len(marker).to_bytes(4) + marker
    segments = [
        bytes([0xFF, code]) + (len(payload) + 2).to_bytes(2) + payload
        for code, payload in [(0xE0, b"JFXX\x00\x10" + thumbnail), (0xED, iptc), (0xFE, marker)]
    ]
    return (
        content[:2] + b"".join(segments[:2]) + content[2:-2] + segments[2] + b"\xff\xd9" + thumbnail
    )


def encode_identified_png(pixels=RGB, mode=None, **options):
    text = PngImagePlugin.PngInfo()
    text.add_text("Author", IDENTIFIER)
    text.add_text("Comment", IDENTIFIER, zip=True)
    text.add_itxt("XML:com.adobe.xmp", XMP.decode())
    text.add(b"prVt", IDENTIFIER.encode(), after_idat=True)
    content = encode_image(pixels, "PNG", mode, pnginfo=text, exif=build_exif(8), **options)
    return content + IDENTIFIER.encode()


READABLE_FILES = {
    "photo.jfif": (lambda: encode_image(RGB, "JPEG", quality=98), RGB),
    "photo.HEIC": (encode_heic, RGB),
    "rgb.dcm": (lambda: encode_dicom(RGB, "RGB"), RGB),
    "frames.dcm": (lambda: encode_dicom(np.stack([RGB, 255 - RGB]), "RGB"), RGB),
    "deflated.dcm": (
        lambda: encode_dicom(RGB, "RGB", syntax=pydicom.uid.DeflatedExplicitVRLittleEndian),
        RGB,
    ),
    "ybr.dcm": (lambda: encode_dicom(convert_color_space(RGB, "RGB", "YBR_FULL"), "YBR_FULL"), RGB),
    "isic2020.dcm": (
        lambda: encode_dicom(
            RGB,
            "YBR_FULL",
            frame=encode_image(RGB, "JPEG", quality=98),
            PhotometricInterpretation="YBR_FULL_422",
        ),
        RGB,
    ),
    "rgb-jpeg.dcm": (
        lambda: encode_dicom(
            RGB, "RGB", frame=encode_image(RGB, "JPEG", quality=98, keep_rgb=True)
        ),
        RGB,
    ),
    "12-bit.dcm": (lambda: encode_dicom(widen_levels(GRAY, 12), "MONOCHROME2", 12), GRAY_AS_RGB),
    "dark.dcm": (
        lambda: encode_dicom(widen_levels(GRAY // 8, 12), "MONOCHROME2", 12),
        GRAY_AS_RGB // 8,
    ),
    "inverted.dcm": (
        lambda: encode_dicom(widen_levels(255 - GRAY, 10), "MONOCHROME1", 10),
        GRAY_AS_RGB,
    ),
    "signed.dcm": (
        lambda: encode_dicom(widen_levels(GRAY, 12, np.int16) - 2048, "MONOCHROME2", 12),
        GRAY_AS_RGB,
    ),
    "palette.dcm": (encode_palette_dicom, GRAY_AS_RGB),
}


@pytest.mark.parametrize("name", READABLE_FILES)
def test_read_image_decodes_format(write_files, name):
    encode_file, expected = READABLE_FILES[name]
    (path,) = find_images([write_files({name: encode_file()})])
    for source in (path, path.read_bytes()):
        assert np.abs(read_image(source) - expected.astype(int)).mean() < 2
    assert read_square(path, 16)[1] == 4 / 3


def test_read_image_decodes_deferred_dicom_pixel_data(write_files):
    pixels = np.tile(RGB, (6, 6, 1))
    path = write_files({"a.dcm": encode_dicom(pixels, "RGB")}) / "a.dcm"
    for source in (path, path.read_bytes()):
        np.testing.assert_array_equal(read_image(source), pixels)


def test_read_image_applies_heic_orientation_once():
    assert (
        np.abs(read_image(encode_heic(exif=build_exif(6))) - np.rot90(RGB, -1).astype(int)).mean()
        < 2
    )


@pytest.mark.parametrize(
    ("name", "content", "expected", "has_new_hash"),
    [
        ("8.png", encode_image(widen_levels(GRAY, 8), "PNG"), GRAY_AS_RGB, True),
        ("10.png", encode_image(widen_levels(GRAY, 10), "PNG"), GRAY_AS_RGB, True),
        ("12.png", encode_image(widen_levels(GRAY, 12), "PNG"), GRAY_AS_RGB, True),
        ("14.tif", encode_image(widen_levels(GRAY, 14), "TIFF"), GRAY_AS_RGB, True),
        ("12-color.png", encode_color(widen_levels(RGB, 12), ".png"), RGB, True),
        ("12-color.tif", encode_color(widen_levels(RGB, 12), ".tif"), RGB, True),
        ("int32.tif", encode_image(GRAY.astype(np.int32), "TIFF"), GRAY_AS_RGB, True),
        ("float.tif", encode_image(GRAY.astype(np.float32), "TIFF"), GRAY_AS_RGB, True),
        ("unit.tif", encode_image(np.float32(GRAY / 255), "TIFF"), GRAY_AS_RGB, False),
        ("16.png", encode_image(widen_levels(GRAY, 16) + 3, "PNG"), GRAY_AS_RGB, False),
        (
            "16-dark.png",
            encode_image(widen_levels(GRAY // 20, 16), "PNG"),
            GRAY_AS_RGB // 20,
            False,
        ),
        ("16-color.png", encode_color(widen_levels(RGB, 16), ".png"), RGB, False),
        ("16-dark-color.png", encode_color(widen_levels(RGB // 20, 16), ".png"), RGB // 20, False),
        ("rgb.png", encode_image(RGB, "PNG"), RGB, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bit_depth_is_inferred_and_changes_hash(write_files, name, content, expected, has_new_hash):
    path = write_files({name: content}) / name
    np.testing.assert_array_equal(read_image(path), expected)
    assert (hash_image_file(path) != hash_file(path)) == has_new_hash


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_image(np.full((4, 4), np.nan, np.float32), "TIFF"), "include NaN"),
        (encode_image(np.float32(GRAY) - 200, "TIFF"), "bit depth is unknown"),
        (encode_image(np.int32(GRAY) * 2**20, "TIFF"), "int32 samples range from"),
        (encode_color(np.float32(RGB), ".tif"), "unsupported bit depth"),
        (encode_dicom(RGB, "RGB")[:-999], "cannot be read"),
        (encode_dicom(RGB, "RGB")[:300], "DICOM"),
        (encode_dicom(RGB, "RGB", frame=b"00", syntax=pydicom.uid.JPEGLSLossless), "JPEG-LS"),
        (encode_dicom(RGB, "RGB", Rows=20000, Columns=20000), "above the limit"),
        (b"\x00\x00\x00\x18ftypheic" + bytes(40), "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_image_names_cause_of_rejection(content, message):
    with pytest.raises(InputError, match=message):
        read_image(content)


IDENTIFIED_FILES = {
    "baseline.jpg": encode_identified_jpeg,
    "upright.jpg": lambda: encode_identified_jpeg(orientation=1),
    "progressive.jpg": lambda: encode_identified_jpeg(progressive=True),
    "restart.jpg": lambda: encode_identified_jpeg(restart_marker_rows=1),
    "cmyk.jpg": lambda: encode_identified_jpeg("CMYK"),
    "rgb.jpg": lambda: encode_identified_jpeg(keep_rgb=True),
    "xmp-orientation.jpg": lambda: encode_image(RGB, "JPEG", xmp=XMP + b'tiff:Orientation="6"'),
    "stereo.jpg": lambda: encode_image(
        RGB, "MPO", save_all=True, append_images=[Image.fromarray(GRAY)], exif=build_exif()
    ),
    "text.png": encode_identified_png,
    "palette.png": lambda: encode_identified_png(mode="P", transparency=60),
    "12-bit.png": lambda: encode_identified_png(widen_levels(GRAY, 12)),
    "alpha.webp": lambda: encode_image(np.dstack([RGB, GRAY]), "WEBP", exif=build_exif(5), xmp=XMP),
    "rotated.tif": lambda: encode_image(RGB, "TIFF", tiffinfo={274: 6, 270: IDENTIFIER}),
    "cmyk.tif": lambda: encode_image(RGB, "TIFF", "CMYK", icc_profile=IDENTIFIER.encode()),
    "float.tif": lambda: encode_image(np.float32(GRAY), "TIFF", description=IDENTIFIER),
    "trailer.bmp": lambda: encode_image(RGB, "BMP") + IDENTIFIER.encode(),
    "phone.heic": lambda: encode_heic(exif=build_exif(6), xmp=XMP, thumbnails=[64]),
    "native.dcm": lambda: encode_dicom(widen_levels(GRAY, 12), "MONOCHROME1", 12),
    "jpeg.dcm": lambda: encode_dicom(RGB, "YBR_FULL", frame=encode_identified_jpeg()),
}


@pytest.mark.parametrize("name", IDENTIFIED_FILES)
def test_sanitize_image_keeps_pixels_and_removes_identifiers(write_files, name):
    stored_mask = np.zeros_like(GRAY)
    stored_mask[:30, :50] = 255
    directory = write_files({name: IDENTIFIED_FILES[name](), "mask.png": stored_mask})
    path, mask_path = directory / name, directory / "mask.png"
    assert IDENTIFIER.encode() in path.read_bytes()

    content, suffix = sanitize_image(path)
    assert suffix == (".jpg" if name.endswith((".jpg", "jpeg.dcm")) else ".png")
    assert IDENTIFIER.encode() not in content
    assert zlib.compress(IDENTIFIER.encode()) not in content
    copy_path = write_files({f"copy{suffix}": content}) / f"copy{suffix}"
    with Image.open(copy_path) as image:
        image.load()
        assert set(image.getexif()) <= {0x0112}
        assert not {"icc_profile", "xmp", "comment", "photoshop", "mp"} & image.info.keys()
    np.testing.assert_array_equal(read_image(copy_path), read_image(path))
    np.testing.assert_equal(read_square(copy_path, 20), read_square(path, 20))
    np.testing.assert_array_equal(
        read_mask(mask_path, copy_path, (32, 32)), read_mask(mask_path, path, (32, 32))
    )
    assert sanitize_image(copy_path) == (content, suffix)


@pytest.mark.parametrize("levels", [np.uint16(1), np.float32(1), np.uint8([0, 0, 0, 255])])
def test_sanitize_image_keeps_mask(write_files, levels):
    mask = GRAY > 128
    directory = write_files({"a.png": RGB, "mask.tif": np.multiply.outer(mask, levels)})
    write_files({"copy.png": sanitize_image(directory / "mask.tif")[0]})
    np.testing.assert_array_equal(
        read_mask(directory / "copy.png", directory / "a.png", mask.shape), mask
    )


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_sanitize_image_rejects_truncated_file(write_files, image_format):
    directory = write_files({"a": encode_image(RGB, image_format)[:-400]})
    with pytest.raises(InputError, match="cannot be read"):
        sanitize_image(directory / "a")


def test_unsupported_images_are_named(write_files, caplog):
    jpeg = encode_image(RGB, "JPEG")
    files = {"a.jpg": jpeg, "b.CR2": "", "c/d.gif": "", "IM0001": jpeg, "labels.csv": "image"}
    directory = write_files(files)
    unsupported = find_unsupported_images(directory)
    assert unsupported == ["IM0001", "b.CR2", "c/d.gif"]
    assert ".gif: 1 (c/d.gif)" in describe_unsupported_images(unsupported)
    assert find_images([directory]) == [directory / "a.jpg"]
    assert "b.CR2" in caplog.text


def test_locate_files_prefers_export_unless_suffix_is_listed(write_files):
    files = {"dicom/a.dcm": "1", "jpeg/a.jpg": "2", "dicom/b.dcm": "3", "jpeg/b.jpg": "4"}
    assert locate_files(["a", "b.dcm"], list(files), write_files(files)) == [
        "jpeg/a.jpg",
        "dicom/b.dcm",
    ]


def test_list_files_skips_paths_that_root_study_owns(write_files):
    names = ["params.yaml", "dvc.yaml", "reports/a.png", "data/snapshot/a.jpg", "data/a.jpg"]
    assert list_files(write_files(dict.fromkeys(names, ""))) == ["data/a.jpg"]


MEMORY_SCRIPT = """
import ctypes, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from fairderm.data.images import read_square

# As `select_device` does on a CPU: no mmap for large blocks, and no heap trimming.
ctypes.CDLL(None).mallopt(-4, 0)
ctypes.CDLL(None).mallopt(-1, 2**31 - 1)
with ThreadPoolExecutor(8) as pool:
    list(pool.map(lambda _: read_square(Path(sys.argv[1]), 224), range(8)))
assert not {"pydicom", "pillow_heif"} & sys.modules.keys()
print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc and configures glibc")
def test_concurrent_decoding_memory_is_bounded(tmp_path, run_command):
    Image.new("RGBA", (6000, 4000), (200, 150, 120, 128)).save(tmp_path / "a.png", compress_level=1)
    peak_kib = int(run_command(sys.executable, "-c", MEMORY_SCRIPT, tmp_path / "a.png").stdout)
    assert peak_kib < 800 * 1024
