import cv2
import numpy as np
import pytest


@pytest.fixture(scope="session")
def draw_skin():
    """Return a function that draws a skin-coloured random texture: uint8 RGB, size x size."""

    def draw_texture(seed, size=160):
        rng = np.random.default_rng(seed)
        levels = sum(
            cv2.resize(rng.normal(0, deviation, (cells, cells)), (size, size), interpolation=2)
            for cells, deviation in ((5, 14), (size // 10, 7), (size // 3, 4))
        )
        return (levels[..., None] + (190, 145, 125)).clip(0, 255).astype(np.uint8)

    return draw_texture
