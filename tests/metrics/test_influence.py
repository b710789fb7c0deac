import numpy as np
import pandas as pd
import pytest

from fairderm.metrics.influence import estimate_influence


def compute_influence(scores, labels, attributes):
    estimates = estimate_influence(scores, labels, attributes, np.arange(len(labels)))
    return {name: estimate["value"] for name, estimate in estimates.items()}


def test_intervals_control_false_alarms_for_rare_and_clustered_attributes():
    rng, clusters, alarm_count = np.random.default_rng(0), np.arange(400) // 2, 0
    for _ in range(200):
        labels = rng.integers(2, size=200)[clusters]
        scores = labels + rng.normal(size=200)[clusters] + rng.normal(size=400) / 2
        attributes = pd.DataFrame({"ink": clusters < 3, "hair": clusters % 3 == 0}, dtype=float)
        estimates = estimate_influence(scores, labels, attributes, clusters)
        alarm_count += any(row["low"] * row["high"] > 0 for row in estimates.values())
    assert estimates["ink"]["images"] == 6
    print(f"influence false alarms: {alarm_count}")
    assert alarm_count <= 14


def test_influence_recovers_true_slope_controlling_for_class():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=4000)
    ruler, ink = (rng.random((2, 4000)) + labels) / 2
    scores = 3 * labels + 2 * ruler + rng.normal(size=4000) / 10
    influence = compute_influence(scores, labels, pd.DataFrame({"ruler": ruler, "ink": ink}))
    assert influence == pytest.approx({"ruler": 2 / scores.std(), "ink": 0}, abs=0.02)


def test_one_hot_columns_without_effect_have_zero_influence():
    rng = np.random.default_rng(0)
    labels, north = rng.integers(2, size=(2, 4000))
    scores = labels - 9 + rng.normal(size=4000) / 10
    influence = compute_influence(
        scores, labels, pd.DataFrame({"north": north, "south": 1 - north})
    )
    assert influence == pytest.approx({"north": 0, "south": 0}, abs=0.02)
