"""Render phantom images: a synthetic lesion on skin, overlaid with artifacts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import cv2
import numpy as np

# RGB colours of the Fitzpatrick types 1 to 6.
SKIN_COLOURS = np.array(
    [
        (244, 214, 198),
        (232, 194, 168),
        (214, 170, 138),
        (184, 136, 102),
        (146, 102, 74),
        (112, 78, 58),
    ],
    dtype=np.float32,
)
BROWN = np.array((142, 88, 52), dtype=np.float32)
WAXY_YELLOW = np.array((176, 152, 84), dtype=np.float32)
BLUE_BLACK = np.array((38, 40, 74), dtype=np.float32)

_BORDER_ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False)
_BORDER_HARMONICS = np.array([2, 3, 5, 7])[:, None]
_CURVE_STEPS = np.linspace(0, 1, 8)[:, None]
_SUBPIXEL_BITS = 4


@dataclass(frozen=True)
class Lesion:
    """The latent parameters that all images of one synthetic lesion have in common.

    Attributes:
        skin_tone: Fitzpatrick type, from 1 to 6.
        atypia: Higher values make the border irregular and the colour blue-black.
        waxiness: Higher values make the colour yellow.
        radius: Mean radius, as a fraction of the image side.
        border_phases: Phase of each border harmonic in radians, of shape (4,).
    """

    skin_tone: int
    atypia: float
    waxiness: float
    radius: float
    border_phases: np.ndarray


class Canvas:
    """Renders square RGB images. Coordinates and lengths are fractions of the image side.

    Args:
        size: Image side, in pixels.
        rng: Source of all randomness.
        clinical: Whether to imitate clinical photographs: smaller lesions and uneven lighting.
    """

    def __init__(self, size: int, rng: np.random.Generator, *, clinical: bool) -> None:
        self.size, self.rng, self.clinical = size, rng, clinical
        y, x = (np.mgrid[:size, :size].astype(np.float32) + 0.5) / size - 0.5
        self.centre_distance = np.hypot(x, y)
        self.sensor_noise = rng.normal(0, 3, (2 * size, 2 * size, 3)).astype(np.float32)

    def render_lesion(
        self, lesion: Lesion, artifacts: Iterable[str]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Render one randomly rotated, shifted and lit image of `lesion`.

        Args:
            lesion: The lesion's parameters.
            artifacts: Keys of `ARTIFACTS` to overlay.

        Returns:
            The uint8 RGB image of shape (size, size, 3), and its uint8 mask of shape
            (size, size) with the values 0 and 255.
        """
        rng, size = self.rng, self.size
        atypia = 1 / (1 + np.exp(1.2 * (1.2 - lesion.atypia)))
        waxiness = 1 / (1 + np.exp(1.5 * (1.4 - lesion.waxiness)))
        amplitudes = np.array([0.07, 0.02 + 0.1 * atypia, 0.13 * atypia, 0.1 * atypia])
        harmonics = np.sin(_BORDER_HARMONICS * _BORDER_ANGLES + lesion.border_phases[:, None])
        radii = 1 + amplitudes @ harmonics
        radii *= lesion.radius * (0.8 if self.clinical else 1) * rng.uniform(0.92, 1.08)
        centre = 0.5 + rng.uniform(-0.06, 0.06, 2)
        border = centre + radii[:, None] * _to_unit_vector(_BORDER_ANGLES + self.sample_angle())
        mask = np.zeros((size, size), np.uint8)
        cv2.fillPoly(mask, [self.to_fixed_point(border)], (255,), cv2.LINE_8, _SUBPIXEL_BITS)

        skin = SKIN_COLOURS[lesion.skin_tone - 1] + rng.normal(0, 4, 3).astype(np.float32)
        brightness = 0.3 + 0.7 * skin.sum() / SKIN_COLOURS[0].sum()
        pigment = (BROWN + waxiness * (WAXY_YELLOW - BROWN)) * brightness
        blotch_alpha = np.clip(atypia * (0.9 + 0.45 * self.sample_smooth_noise(8)), 0, 1)
        lesion_pixels = _blend_images(
            self.fill_image(BLUE_BLACK), self.fill_image(pigment), blotch_alpha.astype(np.float32)
        )
        lesion_alpha = cv2.blur(mask.astype(np.float32) / 255, (size // 32 | 1,) * 2)
        pixels = _blend_images(lesion_pixels, self.fill_image(skin), lesion_alpha)
        gain_deviation = 0.09 if self.clinical else 0.025
        gain = rng.uniform(0.94, 1.04) + gain_deviation * self.sample_smooth_noise(3)
        top, left = rng.integers(size, size=2)
        noise = self.sensor_noise[top : top + size, left : left + size]
        pixels = (pixels * cv2.merge([gain] * 3) + noise).clip(0, 255).astype(np.uint8)
        for name, draw_artifact in ARTIFACTS.items():
            if name in artifacts:
                draw_artifact(self, pixels)
        return pixels, mask

    def sample_angle(self) -> float:
        """Return a uniformly distributed angle in radians."""
        return self.rng.uniform(0, 2 * np.pi)

    def sample_point(self, distance: float) -> np.ndarray:
        """Return a random point (x, y) at `distance` from the image centre."""
        return 0.5 + distance * _to_unit_vector(self.sample_angle())

    def sample_smooth_noise(self, grid_size: int) -> np.ndarray:
        """Return Gaussian noise of shape (grid_size, grid_size), upsampled to (size, size)."""
        grid = self.rng.standard_normal((grid_size, grid_size), dtype=np.float32)
        return cv2.resize(grid, (self.size, self.size), interpolation=cv2.INTER_CUBIC)

    def fill_image(self, colour: np.ndarray) -> np.ndarray:
        """Return a float32 image of shape (size, size, 3), filled with `colour`."""
        return cv2.repeat(colour.astype(np.float32).reshape(1, 1, 3), self.size, self.size)

    def to_fixed_point(self, lengths: np.ndarray) -> np.ndarray:
        """Convert `lengths` from fractions of the side to OpenCV's fixed-point pixels."""
        return (lengths * (self.size << _SUBPIXEL_BITS)).astype(np.int32)

    def draw_polylines(
        self, pixels: np.ndarray, polylines: np.ndarray, colour: tuple, width: float
    ) -> None:
        """Draw `polylines` of shape (lines, points, 2) and stroke `width` on `pixels`, in place."""
        thickness = max(1, round(width * self.size))
        points = list(self.to_fixed_point(polylines))
        cv2.polylines(pixels, points, False, colour, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)

    def draw_circle(
        self, pixels: np.ndarray, centre: np.ndarray, radius: float, colour: tuple, width: float = 0
    ) -> None:
        """Draw a circle of stroke `width` on `pixels`, in place. A `width` of 0 fills it."""
        x, y, fixed_radius = self.to_fixed_point(np.append(centre, radius)).tolist()
        thickness = max(1, round(width * self.size)) if width else cv2.FILLED
        cv2.circle(pixels, (x, y), fixed_radius, colour, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)


def _to_unit_vector(angle: float | np.ndarray) -> np.ndarray:
    return np.array([np.cos(angle), np.sin(angle)]).T


def _blend_images(foreground: np.ndarray, background: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    return cv2.blendLinear(foreground, background, alpha, 1 - alpha)


def _draw_patch(canvas: Canvas, pixels: np.ndarray) -> None:
    colour = ((40, 170, 90), (30, 160, 200), (250, 215, 30))[canvas.rng.integers(3)]
    canvas.draw_circle(pixels, canvas.sample_point(0.47), canvas.rng.uniform(0.17, 0.21), colour)


def _draw_ink(canvas: Canvas, pixels: np.ndarray) -> None:
    angles = canvas.sample_angle() + _CURVE_STEPS[:, 0] * canvas.rng.uniform(1, 1.8)
    canvas.draw_polylines(pixels, 0.5 + 0.39 * _to_unit_vector(angles)[None], (130, 40, 190), 0.05)


def _draw_gel_border(canvas: Canvas, pixels: np.ndarray) -> None:
    centre = canvas.sample_point(0.35)
    canvas.draw_circle(pixels, centre, canvas.rng.uniform(0.7, 0.75), (215, 240, 250), 0.04)


def _draw_gel_bubbles(canvas: Canvas, pixels: np.ndarray) -> None:
    for distance, radius in canvas.rng.uniform((0.3, 0.04), (0.44, 0.065), (6, 2)):
        centre = canvas.sample_point(distance)
        canvas.draw_circle(pixels, centre, radius + 0.015, (90, 110, 140))
        canvas.draw_circle(pixels, centre, radius, (255, 255, 255))


def _draw_hair(canvas: Canvas, pixels: np.ndarray) -> None:
    start, control, end = canvas.rng.uniform(-0.15, 1.15, (3, 4, 1, 2))
    end = 1 - start + 0.5 * (end - 0.5)
    t = _CURVE_STEPS
    bezier_curves = (1 - t) ** 2 * start + 2 * t * (1 - t) * control + t**2 * end
    canvas.draw_polylines(pixels, bezier_curves, (28, 20, 16), 0.012)


def _draw_ruler(canvas: Canvas, pixels: np.ndarray) -> None:
    angle = canvas.rng.integers(4) * np.pi / 2 + canvas.rng.uniform(-0.15, 0.15)
    normal, tangent = _to_unit_vector(angle), _to_unit_vector(angle + np.pi / 2)
    tick_centres = 0.5 + 0.41 * normal + np.linspace(-0.3, 0.3, 8)[:, None] * tangent
    canvas.draw_polylines(pixels, tick_centres[None, [0, -1]], (235, 235, 228), 0.11)
    ticks = np.stack([tick_centres - 0.05 * normal, tick_centres + 0.05 * normal], 1)
    canvas.draw_polylines(pixels, ticks, (5, 5, 5), 0.02)


def _draw_dark_corners(canvas: Canvas, pixels: np.ndarray) -> None:
    gain = np.clip((canvas.rng.uniform(0.54, 0.6) - canvas.centre_distance) / 0.07, 0.04, 1)
    pixels[:] = pixels * cv2.merge([gain] * 3)


# In z-order: a later artifact occludes an earlier one.
ARTIFACTS: dict[str, Callable[[Canvas, np.ndarray], None]] = {
    "patches": _draw_patch,
    "ink": _draw_ink,
    "hair": _draw_hair,
    "gel_border": _draw_gel_border,
    "gel_bubble": _draw_gel_bubbles,
    "ruler": _draw_ruler,
    "dark_corner": _draw_dark_corners,
}
