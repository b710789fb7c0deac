import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fairderm.metrics.auc import compute_auc, compute_auc_interval
from fairderm.metrics.calibration import compute_calibration_error, compute_sensitivity_specificity

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def labels_and_scores():
    rng = np.random.default_rng(0)
    labels = (rng.random(400) < 0.3).astype(int)
    return labels, (labels + rng.normal(size=400)).round(1)


def test_auc_equals_weighted_pair_count_with_ties(labels_and_scores):
    weights = np.random.default_rng(1).random(400)
    labels, scores = labels_and_scores
    pair_scores = (1 + np.sign(np.subtract.outer(scores[labels == 1], scores[labels == 0]))) / 2
    pair_weights = np.outer(weights[labels == 1], weights[labels == 0])
    assert compute_auc(labels, scores) == pytest.approx(pair_scores.mean())
    assert compute_auc(labels, scores, weights) == pytest.approx(
        np.average(pair_scores, weights=pair_weights)
    )


@pytest.mark.parametrize(
    ("labels", "scores"),
    [([1, 1], [0.2, 0.7]), ([0, 0], [0.2, 0.7]), ([0, 1], [np.nan, 1]), ([], [])],
)
def test_auc_is_nan_for_one_class_or_nan_score(labels, scores):
    assert np.isnan(compute_auc(labels, scores))
    assert np.isnan(compute_auc_interval(labels, scores, range(len(labels)))).all()


def test_auc_is_nan_if_one_class_has_zero_weight():
    assert np.isnan(compute_auc([0, 1, 1], [0.1, 0.5, 0.9], weights=[0, 1, 1]))


def test_auc_accepts_infinite_scores():
    assert compute_auc([0, 0, 1, 1], [-np.inf, np.inf, 0, np.inf]) == 0.625


def test_interval_matches_naive_bootstrap(labels_and_scores):
    labels, scores = labels_and_scores
    resamples = np.random.default_rng(5).integers(400, size=(500, 400))
    expected = np.quantile(
        [roc_auc_score(labels[rows], scores[rows]) for rows in resamples], [0.025, 0.975]
    )
    assert compute_auc_interval(*labels_and_scores, range(400), draws=2000) == pytest.approx(
        expected, abs=0.01
    )


def test_interval_is_invariant_to_duplicated_and_reordered_rows(labels_and_scores):
    rows = np.random.default_rng(0).permutation(np.repeat(np.arange(400), 5))
    interval = compute_auc_interval(labels_and_scores[0][rows], labels_and_scores[1][rows], rows)
    assert interval == pytest.approx(compute_auc_interval(*labels_and_scores, range(400)))


def test_calibration_error_weights_bins_by_size():
    probabilities = [[0.9, 0.1]] * 3 + [[0.3, 0.7]]
    expected = 0.75 * (0.9 - 2 / 3) + 0.25 * (1 - 0.7)
    assert compute_calibration_error([0, 0, 1, 1], probabilities) == pytest.approx(expected)


def test_sensitivity_and_specificity_match_counts():
    rates = compute_sensitivity_specificity(
        [1, 1, 0, 0, 0, 0], [True, False, True, False, False, False]
    )
    assert rates == (0.5, 0.75)
    assert np.isnan(compute_sensitivity_specificity([0, 0], [0, 1])[0])
