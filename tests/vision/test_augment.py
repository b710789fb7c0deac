import colorsys

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional

from fairderm.vision.augment import render_images, warp_images
from fairderm.vision.transforms import IDENTITY, Augmentation, Symmetries


@pytest.fixture
def images():
    return torch.tensor(np.random.default_rng(0).integers(256, size=(40, 16, 16, 3), dtype="u1"))


def render_unnormalized(images, transforms):
    """Apply the NumPy array `transforms`, and return pixels in [0, 1] at the same size."""
    mean, std = torch.zeros(3, 1, 1), torch.ones(3, 1, 1)
    return render_images(images, torch.tensor(transforms), images.shape[1], mean, std)


def augment_images(images, augmentation):
    transforms = augmentation.sample_transforms(len(images), np.random.default_rng(0))
    return render_unnormalized(images, transforms)


@pytest.mark.parametrize("size", [16, 12, 24])
def test_identity_view_matches_torchvision_resize_and_normalize(images, size):
    mean, std = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
    transforms = torch.tensor(Augmentation().get_view_transform(0)).expand(len(images), -1)
    statistics = (torch.tensor(values).view(3, 1, 1) for values in (mean, std))
    actual = render_images(images, transforms, size, *statistics)
    resized = functional.resize(images.permute(0, 3, 1, 2) / 255, [size, size], antialias=False)
    torch.testing.assert_close(actual, functional.normalize(resized, mean, std), atol=1e-4, rtol=0)


def test_flip_only_augmentation_produces_all_four_flips(images):
    outputs = augment_images(images, Augmentation(min_area=1, rotation=0, hue=0))
    flips, observed_flips = [(), (1,), (2,), (1, 2)], set()
    for output, image in zip(outputs, images, strict=True):
        planes = image.permute(2, 0, 1) / 255
        (flip,) = [axes for axes in flips if torch.allclose(output, planes.flip(axes), atol=1e-4)]
        observed_flips.add(flip)
    assert observed_flips == set(flips)


def test_sampled_crops_and_rotations_span_their_limits():
    augmentation = Augmentation(min_area=0.6, rotation=30, hue=0)
    transforms = augmentation.sample_transforms(3000, np.random.default_rng(0))
    warps = transforms[:, :6].astype(float).reshape(-1, 2, 3)
    areas = np.abs(np.linalg.det(warps[:, :, :2]))
    side_lengths = np.linalg.norm(warps[:, :, :2], axis=2)
    angles = np.degrees(np.arctan(warps[:, 0, 1] / warps[:, 0, 0]))
    assert [areas.min(), areas.max()] == pytest.approx([0.6, 1], abs=0.005)
    assert [angles.min(), angles.max()] == pytest.approx([-30, 30], abs=0.2)
    assert (side_lengths + np.abs(warps[:, :, 2])).max() <= 1 + 1e-6
    assert (side_lengths.max(1) / side_lengths.min(1)).max() == pytest.approx(4 / 3, abs=0.01)


def test_rotation_and_hue_shift_preserve_uniform_gray_image():
    gray = torch.full((30, 16, 16, 3), 200, dtype=torch.uint8)
    actual = augment_images(gray, Augmentation(min_area=0.5, rotation=180, hue=0.5))
    torch.testing.assert_close(actual, torch.full_like(actual, 200 / 255), atol=1e-3, rtol=0)


def test_hue_shift_preserves_luminance_and_spans_its_limit():
    skin = torch.tensor([170, 120, 100], dtype=torch.uint8).expand(500, 2, 2, 3)
    shifted = augment_images(skin, Augmentation(hue=0.1))
    original = render_unnormalized(skin, np.tile(IDENTITY, (500, 1)))
    luminances = map(functional.rgb_to_grayscale, (shifted, original))
    torch.testing.assert_close(*luminances, atol=2e-3, rtol=0)
    hues = [colorsys.rgb_to_hsv(*image[:, 0, 0].tolist())[0] for image in (original[0], *shifted)]
    shifts = (np.array(hues[1:]) - hues[0] + 0.5) % 1 - 0.5
    # A rotation in YIQ only approximates one in HSV.
    assert [shifts.min(), shifts.max()] == pytest.approx([-0.1, 0.1], abs=0.05)


def test_view_transforms_are_deterministic_and_distinct():
    first, second = (
        np.stack([Augmentation().get_view_transform(index) for index in range(50)])
        for _ in range(2)
    )
    assert np.array_equal(first, second) and len(np.unique(first, axis=0)) == 50


def test_symmetries_are_the_eight_rotations_and_reflections():
    image = torch.rand(1, 3, 8, 8)
    transforms = np.stack([Symmetries().get_view_transform(index) for index in range(8)])
    views = warp_images(image.expand(8, -1, -1, -1), torch.tensor(transforms), 8)
    expected = [base.rot90(k, (1, 2)) for base in (image[0], image[0].flip(2)) for k in range(4)]
    matches = [[torch.allclose(view, target, atol=1e-5) for target in expected] for view in views]
    assert matches[0][0] and np.array_equal(np.sum(matches, 0), np.ones(8))


@pytest.mark.parametrize("antialias", [False, True])
def test_antialiasing_keeps_every_one_pixel_line(antialias):
    rows = torch.arange(100, 124)
    images = torch.zeros(len(rows), 299, 299, 3, dtype=torch.uint8)
    images[torch.arange(len(rows)), rows] = 255
    transforms = torch.tensor(IDENTITY).expand(len(rows), -1)
    statistics = torch.zeros(3, 1, 1), torch.ones(3, 1, 1)
    outputs = render_images(images, transforms, 112, *statistics, antialias=antialias)
    assert bool((outputs.amax((1, 2, 3)) > 0.15).all()) == antialias


def test_antialiasing_does_not_change_equal_sizes(images):
    transforms = torch.tensor(Augmentation().sample_transforms(40, np.random.default_rng(0)))
    arguments = (images, transforms, 16, torch.zeros(3, 1, 1), torch.ones(3, 1, 1))
    assert torch.equal(render_images(*arguments, antialias=True), render_images(*arguments))
