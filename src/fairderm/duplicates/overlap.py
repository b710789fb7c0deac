"""The area that two aligned images have in common, and measures of their similarity in it."""

import functools
import itertools

import cv2
import numpy as np

TILE_SIZE = 24
MIN_TILES_PER_SIDE = 4
# A tile with less band-pass variance, such as a plain backdrop, has proportionally less weight.
TEXTURE_VARIANCE = 0.5


class Overlap:
    """Two images in the coordinates of the one with the lower magnification.

    Args:
        source: A uint8 grayscale image.
        target: Another, of any shape.
        matrix: The invertible 2 x 3 affine transform from `source` pixels to `target` pixels.

    Attributes:
        images: Both images as float32, of equal shape.
        mask: uint8 of that shape, which is 1 where both have content.
        area: Number of pixels in `mask`.
        fraction: `area` divided by the area of the smaller image's content.
    """

    def __init__(self, source: np.ndarray, target: np.ndarray, matrix: np.ndarray) -> None:
        scale = compute_scale(matrix)
        if scale > 1:
            source, target = target, source
            matrix, scale = cv2.invertAffineTransform(matrix), 1 / scale
        size = target.shape[::-1]
        antialiased = cv2.GaussianBlur(source.astype(np.float32), (0, 0), 0.6 * (1 / scale - 0.9))
        warped = cv2.warpAffine(antialiased, matrix, size, borderMode=cv2.BORDER_REPLICATE)
        self.images = warped, target.astype(np.float32)
        source_mask, target_mask = _mask_content(source), _mask_content(target)
        self.mask = cv2.warpAffine(source_mask, matrix, size, flags=cv2.INTER_NEAREST) & target_mask
        self.area = cv2.countNonZero(self.mask)
        smaller_area = min(cv2.countNonZero(source_mask) * scale**2, cv2.countNonZero(target_mask))
        self.fraction = self.area / max(smaller_area, 1)

    @functools.cached_property
    def bands(self) -> list[np.ndarray]:
        """Both images after a band-pass filter, which removes noise and uneven lighting."""
        return [
            cv2.GaussianBlur(image, (0, 0), 1) - cv2.GaussianBlur(image, (0, 0), 3)
            for image in self.images
        ]

    def correlate_brightness(self) -> float:
        """Return the correlation of the smoothed images."""
        return _correlate_pixels([cv2.blur(image, (5, 5)) for image in self.images], self.mask)

    def correlate_shading(self) -> float:
        """Return the correlation of gradient directions, after a median filter erases text."""
        directions = []
        for image in self.images:
            shading = cv2.medianBlur(image[::3, ::3].astype(np.uint8), 7).astype(np.float32)
            gradient = np.dstack([cv2.Sobel(shading, -1, dx, 1 - dx, ksize=5) for dx in (0, 1)])
            directions.append(gradient / (np.linalg.norm(gradient, axis=2, keepdims=True) + 16))
        return _correlate_pixels(directions, self.mask[::3, ::3])

    def correlate_edges(self) -> float:
        """Return the correlation of `bands`, in which the strongest edges dominate."""
        return _correlate_pixels(self.bands, self.mask)

    def correlate_tiles(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Compare the texture of each of the T tiles in `mask`, with local contrast equalized.

        Each tile takes its best shift, which tolerates stretched skin and a changed viewpoint.

        Returns:
            Three arrays of shape (T,): the correlation; the chance correlation, measured with the
            tile rotated by 90 degrees; and a weight from 0 to 1.
        """
        variances = [cv2.blur(band * band, (7, 7)) for band in self.bands]
        first, second = (
            self.mask * band / np.sqrt(variance + 0.05)
            for band, variance in zip(self.bands, variances, strict=True)
        )
        weights = (np.maximum(*variances) / TEXTURE_VARIANCE).clip(0, 1)
        size = min(int(self.area**0.5) // MIN_TILES_PER_SIDE, TILE_SIZE)
        max_shift = size // 4
        first = np.pad(first, max_shift)
        left, top, width, height = cv2.boundingRect(self.mask)
        rows = []
        for y, x in itertools.product(
            range(top + height % size // 2, top + height - size + 1, size),
            range(left + width % size // 2, left + width - size + 1, size),
        ):
            tile = np.s_[y : y + size, x : x + size]
            if cv2.countNonZero(self.mask[tile]) > 0.8 * size**2:
                window = first[y : y + size + 2 * max_shift, x : x + size + 2 * max_shift]
                scores = (
                    cv2.matchTemplate(window, template, cv2.TM_CCORR_NORMED).max()
                    for template in (second[tile], np.rot90(second[tile]).copy())
                )
                rows.append((*scores, weights[tile].mean()))
        columns = np.reshape(rows, (-1, 3)).T
        return columns[0], columns[1], columns[2]


def _correlate_pixels(images: list[np.ndarray], mask: np.ndarray) -> float:
    first, second = (image[mask > 0] - image[mask > 0].mean() for image in images)
    return float(np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-6))


def compute_scale(matrix: np.ndarray) -> float:
    """Return the factor by which the 2 x 3 affine `matrix` multiplies lengths, on average."""
    return float(abs(np.linalg.det(matrix[:, :2])) ** 0.5)


def _mask_content(image: np.ndarray) -> np.ndarray:
    """Return a uint8 mask that is 0 on and beside solid black or white areas, such as a rim."""
    is_black = cv2.dilate(image, np.ones((3, 3))) < 16
    is_white = cv2.erode(image, np.ones((7, 7))) > 250  # Larger than a specular highlight.
    return 1 - cv2.dilate((is_black | is_white).astype(np.uint8), np.ones((13, 13)))
