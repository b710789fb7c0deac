"""Drawing the seven artifacts onto real images, each with a harmless control."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

PLACEMENT_ATTEMPTS = 4
SUBPIXEL_BITS = 4
PATCH_COLOURS = ((60, 110, 200), (235, 210, 60), (215, 70, 60), (80, 175, 110), (240, 140, 50))
INK_COLOURS = ((85, 45, 140), (110, 55, 150), (55, 45, 130), (70, 30, 100))


class Overlay(NamedTuple):
    colour: np.ndarray
    """RGB, as (3,) or H x W x 3."""
    opacity: np.ndarray
    """H x W, from 0 to 1."""


class _Stencil:
    """An antialiased opacity layer. Coordinates and widths are fractions of the image."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.pixels = np.zeros(shape[:2], np.uint8)
        self.extent = np.array(shape[1::-1])

    def _to_fixed_point(self, points: np.ndarray) -> np.ndarray:
        return (np.asarray(points) * self.extent * 2**SUBPIXEL_BITS).astype(np.int32)

    def _to_pixels(self, length: float) -> float:
        return length * self.extent.min()

    def draw_line(self, points: np.ndarray, width: float) -> None:
        thickness = max(1, round(self._to_pixels(width)))
        line = [self._to_fixed_point(points)]
        cv2.polylines(self.pixels, line, False, 255, thickness, cv2.LINE_AA, SUBPIXEL_BITS)

    def draw_circle(self, centre: np.ndarray, radius: float, width: float | None = None) -> None:
        thickness = cv2.FILLED if width is None else max(1, round(self._to_pixels(width)))
        size = round(self._to_pixels(radius) * 2**SUBPIXEL_BITS)
        point = self._to_fixed_point(centre).tolist()
        cv2.circle(self.pixels, point, size, 255, thickness, cv2.LINE_AA, SUBPIXEL_BITS)

    def to_opacity(self, softness: float = 0) -> np.ndarray:
        sigma = self._to_pixels(softness)
        pixels = cv2.GaussianBlur(self.pixels, (0, 0), sigma) if sigma else self.pixels
        return pixels.astype(np.float32) / 255


def _locate_on_ring(angle: float | np.ndarray, radius: float | np.ndarray) -> np.ndarray:
    return 0.5 + np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=-1)


def _sample_dark_corner(shape: tuple[int, ...], rng: Generator) -> Overlay:
    stencil = _Stencil(shape)
    half_diagonal = np.hypot(*stencil.extent) / stencil.extent.min() / 2
    stencil.draw_circle(rng.normal(0.5, 0.01, 2), half_diagonal * rng.uniform(0.66, 0.86))
    return Overlay(
        np.full(3, rng.uniform(0, 12)), 1 - stencil.to_opacity(rng.uniform(0.003, 0.015))
    )


def _sample_hair(shape: tuple[int, ...], rng: Generator) -> Overlay:
    stencil, steps = _Stencil(shape), np.linspace(0, 1, 24)[:, None]
    for _ in range(rng.integers(8, 22)):
        start, bend, end = rng.uniform(-0.2, 1.2, (3, 2))
        curve = (1 - steps) ** 2 * start + 2 * steps * (1 - steps) * bend + steps**2 * end
        stencil.draw_line(curve, rng.uniform(0.002, 0.008))
    return Overlay(np.array([45, 30, 25]) * rng.uniform(0.4, 1.3), 0.85 * stencil.to_opacity())


def _sample_gel_border(shape: tuple[int, ...], rng: Generator) -> Overlay:
    """The meniscus of the gel: a bright arc, with paler dry skin beyond it."""
    centre, radius = _locate_on_ring(rng.uniform(0, 2 * np.pi), 0.22), rng.uniform(0.6, 0.72)
    wet, rim = _Stencil(shape), _Stencil(shape)
    wet.draw_circle(centre, radius)
    rim.draw_circle(centre, radius, rng.uniform(0.008, 0.02))
    opacity = np.maximum(0.25 * (1 - wet.to_opacity(0.004)), 0.7 * rim.to_opacity(0.003))
    return Overlay(np.array([238, 236, 240]), opacity)


def _sample_gel_bubble(shape: tuple[int, ...], rng: Generator) -> Overlay:
    discs, rims = _Stencil(shape), _Stencil(shape)
    for _ in range(rng.integers(8, 22)):
        centre, radius = rng.uniform(0.04, 0.96, 2), rng.uniform(0.01, 0.045)
        discs.draw_circle(centre, radius)
        rims.draw_circle(centre, radius, 0.004)
        rims.draw_circle(centre - 0.3 * radius, 0.2 * radius)
    return Overlay(np.full(3, 248), np.maximum(0.25 * discs.to_opacity(), 0.8 * rims.to_opacity()))


def _sample_ruler(shape: tuple[int, ...], rng: Generator) -> Overlay:
    stencil, angle = _Stencil(shape), rng.integers(4) * np.pi / 2 + rng.normal(0, 0.08)
    inward = -np.array([np.cos(angle), np.sin(angle)])
    along, middle = inward[::-1] * [1, -1], _locate_on_ring(angle, rng.uniform(0.42, 0.48))
    half_length, length, width = rng.uniform((0.28, 0.035, 0.004), (0.48, 0.06, 0.009))
    for index, offset in enumerate(np.arange(-half_length, half_length, rng.uniform(0.025, 0.055))):
        base = middle + offset * along
        stencil.draw_line(
            np.array([base, base + inward * length * (1.8 if index % 5 == 0 else 1)]), width
        )
    if rng.random() < 0.5:
        stencil.draw_line(middle + np.outer([-half_length, half_length], along), width)
    return Overlay(np.full(3, rng.uniform(10, 45)), 0.92 * stencil.to_opacity())


def _sample_ink(shape: tuple[int, ...], rng: Generator) -> Overlay:
    stencil, count = _Stencil(shape), rng.integers(3, 8)
    arc, width = rng.choice([0.01, 0.2, 0.45]), rng.uniform(0.035, 0.08)
    for angle in rng.uniform(0, 2 * np.pi) + np.arange(count) * 2 * np.pi / count:
        angles = angle + rng.normal(0, 0.15) + np.linspace(0, arc, 6)
        stencil.draw_line(_locate_on_ring(angles, rng.uniform(0.36, 0.46)), width)
    return Overlay(rng.choice(INK_COLOURS), rng.uniform(0.7, 0.9) * stencil.to_opacity(0.005))


def _sample_patches(shape: tuple[int, ...], rng: Generator) -> Overlay:
    stencil = _Stencil(shape)
    centre = _locate_on_ring(rng.uniform(0, 2 * np.pi), rng.uniform(0.48, 0.56))
    stencil.draw_circle(centre, rng.uniform(0.15, 0.26))
    return Overlay(rng.choice(PATCH_COLOURS), stencil.to_opacity(0.002))


OVERLAY_SAMPLERS: dict[str, Callable[[tuple[int, ...], Generator], Overlay]] = {
    "dark_corner": _sample_dark_corner,
    "hair": _sample_hair,
    "gel_border": _sample_gel_border,
    "gel_bubble": _sample_gel_bubble,
    "ruler": _sample_ruler,
    "ink": _sample_ink,
    "patches": _sample_patches,
}


def draw_artifact(
    name: str, image: np.ndarray, lesion_mask: np.ndarray, rng: Generator
) -> np.ndarray:
    """Return a copy of the H x W x 3 uint8 RGB `image` with the artifact `name`.

    Only hair crosses the H x W `lesion_mask`. Of several placements of any other artifact, the one
    that overlaps the lesion least is drawn, around the lesion.
    """
    sample_overlay = OVERLAY_SAMPLERS[name]
    overlay = sample_overlay(image.shape, rng)
    if name != "hair":
        for _ in range(PLACEMENT_ATTEMPTS - 1):
            if (overlap := _measure_overlap(overlay, lesion_mask)) < 0.1:
                break
            other = sample_overlay(image.shape, rng)
            overlay = other if _measure_overlap(other, lesion_mask) < overlap else overlay
        overlay.opacity[lesion_mask] = 0
    colour = np.empty_like(image)
    colour[:] = overlay.colour
    return cv2.blendLinear(colour, image, overlay.opacity, 1 - overlay.opacity)


def _measure_overlap(overlay: Overlay, lesion_mask: np.ndarray) -> float:
    return overlay.opacity[lesion_mask].sum() / max(overlay.opacity.sum(), 1)


def build_control(image: np.ndarray, changed_image: np.ndarray, rng: Generator) -> np.ndarray:
    """Change exactly the pixels that `changed_image` changes, but only by a faint grain.

    A model that reacts to this is fragile, which is not the same as reading an artifact.
    """
    is_changed = cv2.transform(cv2.absdiff(image, changed_image), np.ones((1, 3))) > 0
    grain = rng.choice(np.array([-3, -2, -1, 1, 2, 3], np.int16), is_changed.shape) * is_changed
    return (image + grain[..., None]).clip(0, 255).astype(np.uint8)
