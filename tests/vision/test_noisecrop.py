import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import ConvexHull
from scipy.stats import chisquare

from fairderm import InputError, noisecrop

BROWN = (120, 70, 40)


def find_brown_pixels(image):
    return (image == BROWN).all(2)


def make_brown_image(height, width):
    return np.full((height, width, 3), BROWN, np.uint8)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**6), st.integers(8, 90), st.sampled_from([None, 0.6, 1.5]))
def test_output_is_independent_of_background_pixels(seed, size, aspect):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(20, 70, 2))
    mask = np.zeros(shape, bool)
    for row, column in rng.integers(2, np.array(shape) - 5, (rng.integers(1, 5), 2)):
        mask[row : row + 3, column : column + 3] = True
    hull_equations = ConvexHull(np.argwhere(mask)).equations
    distance = (
        np.moveaxis(np.indices(shape), 0, -1) @ hull_equations[:, :2].T + hull_equations[:, 2]
    ).max(2)
    # A pixel that the hull's boundary crosses belongs to the lesion.
    background = distance > 0.75
    image, other_image = rng.integers(256, size=(2, *shape, 3), dtype=np.uint8)
    changed_image = np.where(background[:, :, None], other_image, image)
    assert (
        noisecrop(image, mask, size, aspect) == noisecrop(changed_image, mask, size, aspect)
    ).all()


@pytest.mark.parametrize(("aspect", "row_count"), [(None, 30), (2, 30), (1, 60), (4, 15)])
def test_lesion_fills_output_with_original_aspect_ratio(aspect, row_count):
    mask = np.zeros((50, 100), bool)
    mask[10:30, 20:60] = True
    lesion = find_brown_pixels(noisecrop(make_brown_image(50, 100), mask, 60, aspect))
    top = (60 - row_count) // 2
    assert lesion[top : top + row_count].all() and lesion.sum() == row_count * 60


def test_disconnected_mask_keeps_convex_hull_without_dark_border():
    mask = np.zeros((40, 40), np.uint8)
    mask[:10, :10] = mask[30:, 30:] = 1
    lesion = find_brown_pixels(noisecrop(make_brown_image(40, 40), mask, 80))
    assert lesion.diagonal().all() and not lesion[0, -1]
    assert lesion.mean() == pytest.approx(1 - 0.75**2, abs=0.02)


def test_noise_is_uniform_deterministic_and_image_specific():
    image, mask = make_brown_image(64, 64), np.zeros((64, 64), bool)
    mask[30:34] = True
    output = noisecrop(image, mask, 128)
    assert chisquare(np.bincount(output[:55].ravel(), minlength=256)).pvalue > 0.001
    assert (output == noisecrop(image, mask, 128)).all()
    assert (output[:55] == noisecrop(image + 1, mask, 128)[:55]).mean() < 0.01


def test_empty_mask_keeps_whole_image():
    image = np.random.default_rng(0).integers(256, size=(20, 20, 3), dtype=np.uint8)
    assert (noisecrop(image, np.zeros((20, 20), bool)) == image).all()


def test_noisecrop_rejects_mismatched_mask_shape():
    with pytest.raises(InputError, match=r"mask has shape \(30, 20\); expected \(20, 30\)"):
        noisecrop(make_brown_image(20, 30), np.ones((30, 20), bool))
