from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from fairderm.methods._base import Samples
from fairderm.methods._propensity import compute_log_propensity, select_flexible_model


def build_samples(probabilities, **confounders):
    labels = (np.random.default_rng(1).random(len(probabilities)) < probabilities).astype(int)
    return Samples(np.arange(len(labels)), labels, pd.DataFrame(confounders))


def compute_propensity_auc(training, samples):
    return roc_auc_score(samples.targets, compute_log_propensity(training, samples, 2)[:, 1])


def test_u_shaped_confounder_is_recovered():
    ages = np.random.default_rng(0).uniform(0, 90, 2000)
    probabilities = 0.05 + 0.7 * ((ages - 45) / 45) ** 2
    samples = build_samples(probabilities, age=ages)
    training, held_out = map(samples.select_rows, np.split(np.arange(2000), 2))
    expected = roc_auc_score(held_out.targets, probabilities[1000:])
    assert compute_propensity_auc(training, held_out) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("count", [400, 1500])
def test_noise_column_with_many_levels_is_not_memorized(count):
    levels = np.random.default_rng(0).integers(150, size=count).astype(str)
    samples = build_samples(np.full(count, 0.25), clinic=levels)
    assert compute_propensity_auc(samples, samples) < 0.56


@pytest.mark.parametrize("count", [100, 1000])
def test_monotonic_scores_keep_logistic_model_exactly(count):
    scores = expit(np.random.default_rng(0).normal(size=(count, 7)) * 2)
    samples = build_samples(
        expit(2 * scores[:, 0] - 2), **dict(zip("abcdefg", scores.T, strict=True))
    )
    design = logit(scores.clip(0.01, 0.99))
    model = LogisticRegression(max_iter=1000).fit(design, samples.targets)
    assert select_flexible_model(samples) is None
    actual = compute_log_propensity(samples, samples, 2)
    np.testing.assert_allclose(actual, np.log(model.predict_proba(design)), rtol=1e-10)


def test_flexible_model_changes_run_key(small_spec, monkeypatch):
    spec = small_spec("adjusted")
    default_key = spec.key
    monkeypatch.setattr("fairderm.training.spec.select_flexible_model", lambda _: 0.1)
    assert replace(spec).key != default_key
