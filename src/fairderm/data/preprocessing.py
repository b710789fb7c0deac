"""The resize and center crop of a model that was trained outside fairderm."""

from dataclasses import dataclass
from typing import Any, Literal

from PIL import Image

type Interpolation = Literal["bilinear", "bicubic"]


@dataclass(frozen=True)
class Preprocessing:
    """torchvision's `Resize(resize, interpolation)`, followed by `CenterCrop`.

    Attributes:
        resize: Length of the shorter side in pixels, or else (height, width).
        interpolation: The resampling filter, which is antialiased.
    """

    resize: int | tuple[int, int]
    interpolation: Interpolation = "bilinear"

    @property
    def min_side(self) -> int:
        """The shorter side after resizing, which is the largest possible crop."""
        return self.resize if isinstance(self.resize, int) else min(self.resize)

    def crop_image(self, image: Image.Image, size: int) -> tuple[Image.Image, float]:
        """Resize `image`, and crop its center.

        Args:
            image: An image of any size.
            size: Side of the crop in pixels, at most `min_side`.

        Returns:
            The crop, and the aspect ratio (width / height) of the region of `image` that it shows.
        """
        if isinstance(self.resize, int):
            width, height = (int(self.resize * side / min(image.size)) for side in image.size)
        else:
            height, width = self.resize
        left, top = round((width - size) / 2), round((height - size) / 2)
        # Resampling only the cropped region bounds the memory for any aspect ratio.
        x_scale, y_scale = image.width / width, image.height / height
        right = min((left + size) * x_scale, image.width)
        bottom = min((top + size) * y_scale, image.height)
        resampling = Image.Resampling[self.interpolation.upper()]
        crop = image.resize(
            (size, size), resampling, (left * x_scale, top * y_scale, right, bottom)
        )
        return crop, x_scale / y_scale


def read_preprocessing(description: dict[str, Any]) -> Preprocessing | None:
    """Return the preprocessing in `description`, the content of a `run.json`, if it has one."""
    settings = description.get("preprocessing")
    if not settings:
        return None
    resize = settings["resize"]
    return Preprocessing(
        resize if isinstance(resize, int) else tuple(resize), settings["interpolation"]
    )
