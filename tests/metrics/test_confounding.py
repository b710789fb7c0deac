import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from fairderm.metrics.confounding import assess_confounders

IMAGE_COUNT = 1500


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assess_model(rng, is_positive, values, shortcut=0.0):
    scores = 2 * is_positive + shortcut + rng.normal(size=IMAGE_COUNT)
    confounders = pd.DataFrame({"confounder": values})
    return scores, assess_confounders(is_positive, scores, np.arange(IMAGE_COUNT), confounders)


def test_agreeing_and_conflicting_aucs_match_scikit_learn(rng):
    is_positive = rng.random(IMAGE_COUNT) < 0.3
    ruler_scores = 0.3 * is_positive + 0.7 * rng.random(IMAGE_COUNT)
    scores, result = assess_model(rng, is_positive, ruler_scores, shortcut=ruler_scores > 0.5)
    is_agreeing = (ruler_scores > 0.5) == is_positive
    for name, rows in {"agreeing": is_agreeing, "conflicting": ~is_agreeing}.items():
        expected = roc_auc_score(is_positive[rows], scores[rows])
        assert result["by_confounder"]["confounder"][name]["value"] == pytest.approx(expected)
    assert result["outcome"] == "shortcut"


@pytest.mark.parametrize(("weight", "expected"), [(0, "no_shortcut"), (1.5, "shortcut")])
def test_attribute_independent_of_label_is_a_shortcut_only_if_used(rng, weight, expected):
    is_positive, has_ink = rng.random((2, IMAGE_COUNT)) < 0.5
    assert assess_model(rng, is_positive, has_ink, weight * has_ink)[1]["outcome"] == expected


@pytest.mark.parametrize("agreement", [0.97, 1])
def test_confounder_that_determines_label_is_inconclusive(rng, agreement):
    is_positive = rng.random(IMAGE_COUNT) < 0.5
    clinics = np.where(is_positive == (rng.random(IMAGE_COUNT) < agreement), "north", "south")
    _, result = assess_model(rng, is_positive, clinics)
    assert (result["outcome"], result["determines_label"]) == ("inconclusive", True)
    assert result["confounder_auc"] == pytest.approx(agreement, abs=0.02)


def test_u_shaped_confounder_is_detected(rng):
    ages = rng.uniform(20, 80, IMAGE_COUNT)
    is_extreme = abs(ages - 50) > 15
    is_positive = rng.random(IMAGE_COUNT) < np.where(is_extreme, 0.7, 0.2)
    _, result = assess_model(rng, is_positive, ages, shortcut=is_extreme)
    assert result["outcome"] == "shortcut"
    assert result["confounder_auc"] > 0.7


def test_noise_with_many_levels_does_not_predict_label(rng):
    levels = rng.integers(150, size=IMAGE_COUNT).astype(str)
    _, result = assess_model(rng, rng.random(IMAGE_COUNT) < 0.3, levels)
    assert result["outcome"] == "no_shortcut"
    assert result["confounder_auc"] == pytest.approx(0.5, abs=0.06)


def test_constant_confounder_is_not_assessed(rng):
    assert assess_model(rng, rng.random(IMAGE_COUNT) < 0.3, np.zeros(IMAGE_COUNT))[1] is None
