"""`fairderm import`: conversion of a timm or torchvision checkpoint to a run directory."""

import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from fairderm.cli.arguments import parse_names
from fairderm.cli.printing import print_message
from fairderm.errors import InputError
lazy from fairderm.data.preprocessing import Preprocessing
lazy from fairderm.inference.importing import import_model

ChannelValues = tuple[float, float, float] | None


def import_classifier(
    architecture: Annotated[
        str, typer.Argument(description="A timm or torchvision model name, such as resnet50.")
    ],
    weights: Annotated[
        Path,
        typer.Argument(
            exists=True, dir_okay=False, description="The checkpoint: torch.save or safetensors."
        ),
    ],
    classes: Annotated[
        str, typer.Option(description="Comma-separated class names, in the order of the outputs.")
    ],
    run_directory: Annotated[Path, typer.Option("--out", description="The output run directory.")],
    size: Annotated[
        int, typer.Option(ge=32, le=1024, description="The input's width and height in pixels.")
    ] = 224,
    resize: Annotated[
        str | None,
        typer.Option(
            description="Resize the shorter side to this many pixels (256), or both sides "
            "(HEIGHTxWIDTH), then crop the centre to --size. Default: resize the whole image."
        ),
    ] = None,
    interpolation: Annotated[
        Literal["bilinear", "bicubic"] | None,
        typer.Option(
            description="The resize filter. Default: bilinear with --resize, else bicubic."
        ),
    ] = None,
    positive_class: Annotated[
        str | None,
        typer.Option(
            "--positive", description="The positive one of two classes. Default: the second."
        ),
    ] = None,
    mean: Annotated[
        ChannelValues, typer.Option(description="The R G B normalization means. Default: timm's.")
    ] = None,
    std: Annotated[
        ChannelValues, typer.Option(description="The R G B standard deviations. Default: timm's.")
    ] = None,
) -> None:
    """Convert a timm or torchvision classifier to a run directory.

    `predict`, `evaluate`, `explain` and `prune` accept that directory as their model.

    Example: fairderm import resnet50 mine.safetensors --classes benign,melanoma --out mine
    """
    preprocessing = None
    if resize or interpolation:
        resized_shape = _parse_resize(resize) if resize else (size, size)
        preprocessing = Preprocessing(resized_shape, interpolation or "bilinear")
    class_names = import_model(
        architecture,
        weights,
        run_directory,
        classes=parse_names(classes),
        size=size,
        mean=list(mean or ()),
        std=list(std or ()),
        positive=positive_class,
        preprocessing=preprocessing,
    )
    if len(class_names) == 2:
        print_message(f"The positive class is {class_names[1]}.")
    print_message(f"Wrote {run_directory}. Next: fairderm evaluate {run_directory} YOUR_DATA")


def _parse_resize(text: str) -> int | tuple[int, int]:
    match = re.fullmatch(r"(\d{1,4})(?:x(\d{1,4}))?", text)
    if not match:
        raise InputError(f"--resize is {text!r}; expected pixels, such as 256 or 256x320.")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])
