import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, roc_auc_score

from fairderm.methods._base import Samples
from fairderm.training.criterion import (
    Criterion,
    compute_artifact_aucs,
    compute_class_auc,
    compute_dice,
)


@pytest.mark.parametrize("classes", [2, 4])
def test_weighted_auc_matches_scikit_learn_with_ties(classes):
    rng = np.random.default_rng(0)
    labels, weights = rng.integers(classes, size=200), rng.random(200)
    probabilities = rng.dirichlet(np.ones(classes), 25)[rng.integers(25, size=200)]
    scores = probabilities[:, 1] if classes == 2 else probabilities
    expected = roc_auc_score(labels, scores, sample_weight=weights, multi_class="ovr")
    assert compute_class_auc(labels, probabilities, weights) == pytest.approx(expected)


def test_auc_ranks_saturated_probabilities():
    saturated = np.array([[1e-9, 1], [1e-12, 1]], np.float32)
    assert compute_class_auc(np.array([0, 1]), saturated) == 1


def test_weighted_auc_of_confounder_only_model_is_one_half():
    ruler = np.repeat([0.0, 0, 1, 1], [180, 20, 60, 140])
    labels = np.repeat([0, 1, 0, 1], [180, 20, 60, 140])
    samples = Samples(np.arange(400), labels, pd.DataFrame({"ruler": ruler}))
    shortcut = np.stack([0.9 - 0.8 * ruler, 0.1 + 0.8 * ruler], axis=1)
    weighted, plain = (
        Criterion(name, samples, samples, 2)(shortcut) for name in ("weighted", "plain")
    )
    assert weighted["score"] == pytest.approx(0.5, abs=0.005)
    assert plain["score"] == pytest.approx(roc_auc_score(labels, ruler))


def test_artifact_auc_excludes_unlabelled_images():
    targets = np.array([[0, 1], [1, 1], [np.nan, 1], [0, 1]])
    probabilities = np.array([[0.1, 0.5], [0.5, 0.5], [0.9, 0.5], [0.7, 0.5]])
    assert compute_artifact_aucs(targets, probabilities) == pytest.approx(
        [0.5, np.nan], nan_ok=True
    )
    assert np.isnan(compute_artifact_aucs(targets * np.nan, probabilities)).all()


def test_dice_matches_pixel_f1_and_is_one_for_empty_masks():
    rng = np.random.default_rng(0)
    masks, probabilities = rng.random((3, 12, 12)) < 0.3, rng.random((3, 1, 12, 12), np.float32)
    masks[2] = probabilities[2] = 0
    expected = [
        f1_score(masks[index].ravel(), probabilities[index].ravel() > 0.5) for index in range(2)
    ]
    assert compute_dice(np.packbits(masks, axis=-1), probabilities) == pytest.approx([*expected, 1])
