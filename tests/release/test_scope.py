import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageFilter

from fairderm.errors import InputError
from fairderm.inference.novelty import NoveltyDetector
from fairderm.inference.outputs import RawOutputs
from fairderm.inference.quality import find_low_quality, fit_limits, get_default_limits
from fairderm.inference.settings import PredictionSettings
from fairderm.release.data import EXCLUDED
from fairderm.release.model import fit_settings
from fairderm.vision.networks import Heads

CORRUPTIONS = {
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(4)),
    "dark": lambda image: ImageEnhance.Brightness(image).enhance(0.25),
    "overexposed": lambda image: ImageEnhance.Brightness(image).enhance(3),
    "swapped": lambda image: Image.merge("RGB", image.split()[::-1]),
    "black": lambda image: image.point(lambda _: 0),
    "mask": lambda image: image.convert("L").point(lambda v: 255 * (v < 110)).convert("RGB"),
}


def make_skin_image(colour=(215, 160, 135)):
    radius = np.hypot(*(np.indices((224, 224)) - 112))[..., None]
    pixels = np.where(radius < 50, 0.5, 1) * colour + np.random.default_rng(0).normal(
        0, 3, radius.shape
    )
    return pixels.clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("colour", [(235, 195, 175), (215, 160, 135), (120, 80, 60)])
def test_quality_check_accepts_light_and_dark_skin(colour):
    assert not find_low_quality(make_skin_image(colour)[None], get_default_limits(224)).any()


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_quality_check_rejects_corrupted_image(name):
    image = np.asarray(CORRUPTIONS[name](Image.fromarray(make_skin_image())))
    assert find_low_quality(image[None], get_default_limits(224)).all()


def test_limits_relax_to_accept_the_training_images():
    images = np.stack([make_skin_image((80, 55, 40))] * 3)
    assert find_low_quality(images, get_default_limits(224)).all()
    assert not find_low_quality(images, fit_limits(images, np.arange(3))).any()


def test_novelty_detector_rejects_other_distribution_and_survives_saving(tmp_path):
    rng = np.random.default_rng(0)
    basis = rng.normal(size=(6, 60))
    fitted, held_out, valid = rng.normal(size=(3, 400, 6)) @ basis + rng.normal(
        0, 0.2, (3, 400, 60)
    )
    NoveltyDetector.fit_embeddings(fitted, held_out).save_to(tmp_path)
    detector = NoveltyDetector.load_from(tmp_path)
    assert detector.find_novel(valid).mean() < 0.01
    assert detector.find_novel(rng.permuted(valid, axis=1)).mean() > 0.99


def test_pooled_head_sums_the_probabilities_of_diagnoses():
    head, features = Heads(5, 4, 1), 100 * torch.randn(8, 5)
    fine = head(features).softmax(1)
    head.pool_outputs([None, 0, 1, 1])
    torch.testing.assert_close(head(features).softmax(1)[:, 1], fine[:, 2:].sum(1))
    torch.testing.assert_close(head.compute_excluded_probability(features), fine[:, 0])


def test_thresholds_reach_sensitivity_and_keep_excluded_diagnoses_from_negative():
    rng = np.random.default_rng(0)
    labels = rng.choice([EXCLUDED, 0, 1], 4000, p=[0.1, 0.7, 0.2])
    logits = 3 * (labels[:, None] == [EXCLUDED, 0, 1]) + rng.normal(size=(4000, 3))
    fine = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    outputs = RawOutputs(np.column_stack([1 - fine[:, 2], fine[:, 2]]), fine[:, 0])
    settings = fit_settings(outputs, labels, 0.9)
    is_positive = (
        settings.decision.calibrate_probabilities(outputs.probabilities)[:, 1]
        >= settings.decision.threshold
    )
    abstains = ~is_positive & (fine[:, 0] >= settings.excluded_threshold)
    assert is_positive[labels == 1].mean() == pytest.approx(0.9, abs=0.002)
    assert (~is_positive & ~abstains)[labels == EXCLUDED].mean() < 0.1
    assert abstains[labels != EXCLUDED].mean() < 0.04


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0.5, 0.9), "not both"),
        ((2, None), "threshold=2"),
        ((None, 90), "sensitivity=90"),
        ((None, 0.9), "no held-out scores"),
        ((0.5, None, 3), "two classes"),
    ],
)
def test_invalid_operating_point_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        PredictionSettings().with_operating_point(*arguments)
