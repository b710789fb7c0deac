import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from fairderm.cli.data import app
from fairderm.data.files import match_masks
from fairderm.data.images import find_images, read_image, read_mask, read_square
from fairderm.data.prepare import prepare_dataset
from fairderm.data.store import unpack_masks
from fairderm.errors import InputError

LESION_MASK = np.zeros((48, 64), bool)
LESION_MASK[4:20, 8:28] = True
RGB_PIXELS = np.where(LESION_MASK[..., None], (102, 51, 0), (204, 153, 153)).astype(np.uint8)
GREY_PIXELS = RGB_PIXELS[..., 0]
# For each EXIF orientation, the transform from displayed pixels to stored pixels.
INVERSE_EXIF_TRANSFORMS = {
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def build_png_with_declared_size(side):
    """Return a 64x48 PNG whose header declares `side` x `side` pixels, so it cannot be decoded."""
    png = encode_image(Image.fromarray(GREY_PIXELS))
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def encode_with_orientation(orientation, image_format="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode_image(
        Image.fromarray(INVERSE_EXIF_TRANSFORMS[orientation](RGB_PIXELS)),
        image_format,
        exif=exif,
        quality=98,
    )


@pytest.mark.parametrize(
    ("mode", "image_format"), [("RGBA", "PNG"), ("P", "PNG"), ("CMYK", "TIFF")]
)
def test_read_image_converts_colour_modes_to_rgb(mode, image_format):
    content = encode_image(Image.fromarray(RGB_PIXELS).convert(mode), image_format)
    np.testing.assert_array_equal(read_image(content), RGB_PIXELS)


@pytest.mark.parametrize("levels", [GREY_PIXELS, GREY_PIXELS.astype(np.uint16) * 257])
def test_read_image_converts_8_and_16_bit_greyscale(levels):
    np.testing.assert_array_equal(
        read_image(encode_image(Image.fromarray(levels))), np.dstack([GREY_PIXELS] * 3)
    )


def test_read_image_composites_transparency_on_white():
    pixels = read_image(
        encode_image(Image.fromarray(np.dstack([RGB_PIXELS, LESION_MASK * np.uint8(255)])))
    )
    assert (pixels[~LESION_MASK] == 255).all()
    assert (pixels[LESION_MASK] == RGB_PIXELS[LESION_MASK]).all()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", INVERSE_EXIF_TRANSFORMS)
def test_exif_orientation_is_applied_to_image_and_mask(write_files, orientation, image_format):
    mask = LESION_MASK * np.uint8(255)
    files = {"a": encode_with_orientation(orientation, image_format), "displayed.png": mask}
    directory = write_files(files | {"stored.png": INVERSE_EXIF_TRANSFORMS[orientation](mask)})
    assert np.abs(read_image(directory / "a") - RGB_PIXELS.astype(int)).mean() < 2
    square, aspect_ratio = read_square(directory / "a", 16)
    assert aspect_ratio == 64 / 48
    assert square[4, 4, 0] < 120 < square[12, 12, 0]
    for name in ("displayed.png", "stored.png"):
        np.testing.assert_array_equal(
            read_mask(directory / name, directory / "a", (48, 64)), LESION_MASK
        )


def test_read_square_antialiases():
    stripes = np.tile(np.uint8([0, 255]), (256, 128))
    square, _ = read_square(encode_image(Image.fromarray(stripes)), 16)
    assert np.abs(square - 127.5).max() < 3


TWO_REGION_MASK = LESION_MASK | LESION_MASK[::-1, ::-1]
MASK_ENCODINGS = {
    "0 and 1.png": TWO_REGION_MASK.astype(np.uint8),
    "one bit.png": TWO_REGION_MASK,
    "sixteen bits.png": TWO_REGION_MASK * np.uint16(65535),
    "larger.png": np.kron(TWO_REGION_MASK, np.full((3, 3), 255, np.uint8)),
    "red.png": TWO_REGION_MASK[..., None] * np.uint8([128, 0, 0]),
    "alpha.png": TWO_REGION_MASK[..., None] * np.uint8([0, 0, 0, 255]),
    "lossy.jpg": TWO_REGION_MASK * np.uint8(255),
}


@pytest.mark.parametrize("name", MASK_ENCODINGS)
def test_read_mask_binarizes_each_encoding(write_files, name):
    directory = write_files({"a.png": RGB_PIXELS, name: MASK_ENCODINGS[name]})
    np.testing.assert_array_equal(
        read_mask(directory / name, directory / "a.png", (48, 64)), TWO_REGION_MASK
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<html>404</html>", "not a JPEG"),
        (encode_with_orientation(3)[:-200], "cannot be read"),
    ],
)
def test_read_square_names_corrupt_file(write_files, content, message):
    with pytest.raises(InputError, match=f"a.jpg.* {message}"):
        read_square(write_files({"a.jpg": content}) / "a.jpg", 8)


@pytest.mark.parametrize("side", [9000, 11_000, 50_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_read_image_rejects_oversized_image_before_decoding(side):
    with pytest.raises(InputError, match="above the limit"):
        read_image(build_png_with_declared_size(side))


def test_check_reports_oversized_image(write_files):
    directory = write_files(
        {"a/oversized.png": build_png_with_declared_size(9000), "b/valid.png": None}
    )
    assert (
        "oversized.png is above the limit"
        in CliRunner().invoke(app, ["check", str(directory)]).stdout
    )


def test_prepare_dataset_aligns_masks_for_each_encoding(write_files, tmp_path):
    files = {
        "data/a/rotated.jpg": encode_with_orientation(6),
        "data/a/palette.png": encode_image(Image.fromarray(RGB_PIXELS).convert("P")),
        "data/b/cmyk.tif": encode_image(Image.fromarray(RGB_PIXELS).convert("CMYK"), "TIFF"),
        "data/b/uint16.png": GREY_PIXELS.astype(np.uint16) * 257,
        "masks/rotated.png": INVERSE_EXIF_TRANSFORMS[6](LESION_MASK * np.uint8(255)),
        "masks/palette.png": LESION_MASK.astype(np.uint8),
        "masks/cmyk.png": np.kron(LESION_MASK, np.full((3, 3), 255, np.uint8)),
        "masks/uint16.png": LESION_MASK,
    }
    write_files(files)
    store = prepare_dataset(tmp_path / "data", tmp_path / "out", size=48, masks=tmp_path / "masks")
    is_lesion = store.images[..., 0] < 153
    assert is_lesion.sum(axis=(1, 2)).tolist() == [16 * 15] * 4
    np.testing.assert_array_equal(unpack_masks(store.masks, 48), is_lesion)


def test_find_images_skips_hidden_and_non_image_files(write_files):
    ignored_files = {"__MACOSX/a.jpg": "", "._a.jpg": "", ".cache/c.jpg": "", "LICENSE.txt": ""}
    directory = write_files({"z/b.PNG": None, "a.jpg": None} | ignored_files)
    assert find_images([directory, directory / "a.jpg"]) == [
        directory / "a.jpg",
        directory / "z/b.PNG",
    ]
    with pytest.raises(InputError, match="does not exist"):
        find_images([directory / "absent"])


def test_match_masks_resolves_suffixes_and_rejects_ambiguity(write_files):
    names = ["a_segmentation.png", "B.png", "x/1_mask.png", "unmatched.png"]
    directory = write_files(dict.fromkeys(names))
    masks, unmatched_masks = match_masks(directory, ["a_downsampled", "b", "x/1", "y/1"])
    assert masks == [*(directory / name for name in names[:3]), None]
    assert unmatched_masks == ["unmatched.png"]
    with pytest.raises(InputError, match="could be the mask of"):
        match_masks(directory, ["x/b", "y/b"])
