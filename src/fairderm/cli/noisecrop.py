"""`fairderm noisecrop`: NoiseCrop of image files."""

from pathlib import Path
from typing import Annotated

import typer

from fairderm.cli.output_paths import build_png_paths, check_png_paths, write_png
from fairderm.cli.printing import print_message
from fairderm.errors import InputError
lazy from fairderm.data.files import is_image, is_mask, list_files, match_masks
lazy from fairderm.data.images import find_images, read_image, read_mask
lazy from fairderm.inference.segmentation import Segmentation
lazy from fairderm.study.study import Study
lazy from fairderm.vision.noisecrop import noisecrop
lazy from fairderm.vision.speedups import select_device


def crop_images(
    image: Annotated[
        Path, typer.Argument(exists=True, description="An image, or a directory of images.")
    ],
    output: Annotated[
        Path,
        typer.Option("--out", description="The output PNG, or a directory if the input is one."),
    ],
    mask: Annotated[
        Path | None,
        typer.Option(exists=True, description="The lesion mask, or a directory of masks."),
    ] = None,
    size: Annotated[
        int, typer.Option(ge=8, le=8192, description="The output's width and height in pixels.")
    ] = 224,
    segmenter: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            description="A study or its segmenter directory, to infer missing masks. "
            "Default: the current study.",
        ),
    ] = None,
) -> None:
    """Crop to the lesion and replace the background with noise.

    Example: fairderm noisecrop lesion.jpg --mask lesion_mask.png --out cropped.png
    """
    image_paths, mask_paths = _pair_images_with_masks(image, mask)
    output_paths = build_png_paths(image_paths, output) if image.is_dir() else [output]
    unmasked_paths = [
        path for path, mask_path in zip(image_paths, mask_paths, strict=True) if not mask_path
    ]
    segmentation = _load_segmentation(segmenter, unmasked_paths[0]) if unmasked_paths else None
    segmenter_directory = segmentation.run.folder if segmentation else None
    input_paths = [image, mask, segmenter_directory, *image_paths, *mask_paths]
    check_png_paths(output_paths, input_paths, "noisecrop", match_masks=image.is_dir())

    empty_mask_count = 0
    for image_path, mask_path, output_path in zip(
        image_paths, mask_paths, output_paths, strict=True
    ):
        pixels = read_image(image_path)
        shape = (pixels.shape[0], pixels.shape[1])
        if mask_path:
            lesion_mask = read_mask(Path(mask_path), image_path, shape)
        else:
            assert segmentation
            lesion_mask = segmentation.predict_file_mask(image_path, shape)
        empty_mask_count += not lesion_mask.any()
        write_png(noisecrop(pixels, lesion_mask, size), output_path, "noisecrop")
    print_message(f"Wrote {len(image_paths)} to {output}. Inferred masks: {len(unmasked_paths)}.")
    if empty_mask_count:
        print_message(f"Not cropped, because the mask is empty: {empty_mask_count}.")


def _pair_images_with_masks(image: Path, mask: Path | None) -> tuple[list[Path], list[Path | None]]:
    """Return the image paths and each one's mask path. Both may be in the same directory."""
    image_paths, names = find_images([image]), [image.name]
    if image.is_dir():
        image_paths = [
            path for path in image_paths if not is_mask(path.relative_to(image).as_posix())
        ]
        names = [path.relative_to(image).as_posix() for path in image_paths]
    if not image_paths:
        raise InputError(f"{image} contains only masks. Pass the images, and the masks as --mask.")
    if mask and mask.is_dir():
        resolved_paths = {path.resolve() for path in image_paths}
        mask_names = [
            name
            for name in list_files(mask)
            if is_image(name) and (mask / name).resolve() not in resolved_paths
        ]
        return image_paths, match_masks(mask, names, mask_names)[0]
    if mask and image.is_dir():
        raise InputError(
            f"{image} is a directory, so --mask must be a directory of masks, not the file {mask}."
        )
    return image_paths, [mask] * len(image_paths)


def _load_segmentation(segmenter: Path | None, unmasked_path: Path) -> Segmentation:
    """Load the run directory `segmenter`, or else the segmenter of the enclosing study."""
    run_directory = None
    if segmenter and (segmenter / "run.json").exists():
        run_directory = segmenter
    elif study := Study.find_enclosing(segmenter or Path.cwd()):
        run_directory = study.outputs / "masks" / "model"
    if run_directory is None or not run_directory.exists():
        raise InputError(
            f"{unmasked_path} has no mask. Pass --mask, or --segmenter with a study that has a "
            "trained segmenter."
        )
    return Segmentation(run_directory, select_device())
