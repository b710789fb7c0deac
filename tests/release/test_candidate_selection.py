"""The choice of the release method, on simulated out-of-fold scores whose truth is known."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from fairderm.release.selection import BASELINE, Candidate, compare_candidates

FOR_CONFOUNDERS = Candidate("confounders", 1)
FOR_GROUPS = Candidate("sensitive attributes", 1)


def simulate_study(seed, count=1500):
    rng = np.random.default_rng(seed)
    labels, is_old = rng.random((2, count)) < [[0.3], [0.5]]
    return rng, labels.astype(int), is_old, 2.5 * labels + rng.normal(size=count)


def compare_logits(logits, labels, is_old, weights=None):
    return compare_candidates(
        {candidate: 1 / (1 + np.exp(-values)) for candidate, values in logits.items()},
        labels=labels,
        clusters=np.arange(len(labels)),
        weights=np.ones(len(labels)) if weights is None else weights,
        groups=pd.DataFrame({"age": np.where(is_old, "old", "young")}),
        sensitivity=0.9,
    )


def test_equally_good_remedies_rarely_win():
    wins = 0
    for seed in range(20):
        rng, labels, is_old, signal = simulate_study(seed, 500)
        logits = {
            c: signal + rng.normal(0, 0.4, 500) for c in (BASELINE, FOR_CONFOUNDERS, FOR_GROUPS)
        }
        wins += compare_logits(logits, labels, is_old).selected != BASELINE
    assert wins <= 2


def test_remedy_for_a_shortcut_wins_despite_lower_plain_auc():
    rng, labels, is_old, signal = simulate_study(0)
    agrees = rng.random(len(labels)) < 0.9
    logits = {BASELINE: signal + 2.5 * (agrees == labels), FOR_CONFOUNDERS: signal}
    comparison = compare_logits(logits, labels, is_old, np.where(agrees, 0.1, 0.9))
    assert comparison.selected == FOR_CONFOUNDERS
    assert comparison.rows[0]["auc"] > comparison.rows[1]["auc"]
    assert comparison.rows[1]["auc"] == pytest.approx(roc_auc_score(labels, signal), abs=1e-5)


def test_remedy_for_a_gap_wins_and_names_the_group_that_loses():
    _, labels, is_old, signal = simulate_study(1)
    comparison = compare_logits({BASELINE: signal + 2 * is_old, FOR_GROUPS: signal}, labels, is_old)
    assert comparison.selected == FOR_GROUPS
    assert "Sensitivity for age old falls" in comparison.reason


def test_remedy_that_closes_a_gap_by_degrading_the_model_is_rejected():
    rng, labels, is_old, signal = simulate_study(1, 4000)
    logits = {BASELINE: signal + 2 * is_old, FOR_GROUPS: signal + rng.normal(0, 2, len(labels))}
    comparison = compare_logits(logits, labels, is_old)
    assert comparison.selected == BASELINE
    assert "Rejected" in comparison.rows[1]["note"]
