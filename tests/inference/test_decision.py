import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_curve

from fairderm.inference.decision import fit_calibration, fit_decision


def make_overconfident_predictions(classes, count):
    """Return true probabilities, sampled labels, and overconfident ones without the prior."""
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(count, classes))
    true_probabilities = softmax(logits - np.arange(classes), axis=1)
    return (
        true_probabilities,
        rng.multinomial(1, true_probabilities).argmax(1),
        softmax(3 * logits, axis=1),
    )


def test_binary_calibration_matches_logistic_regression():
    _, labels, raw = make_overconfident_predictions(2, 3000)
    log_odds = np.log(raw[:, 1:] / raw[:, :1])
    expected = LogisticRegression(alpha=1e-9).fit(log_odds, labels).predict_proba(log_odds)
    assert fit_calibration(raw, labels).calibrate_probabilities(raw) == pytest.approx(
        expected, abs=0.002
    )


def test_multiclass_calibration_recovers_true_probabilities():
    true_probabilities, labels, raw = make_overconfident_predictions(4, 20000)
    decision = fit_decision(raw, labels)
    calibrated = decision.calibrate_probabilities(raw)
    assert np.abs(calibrated - true_probabilities).max() < 0.04
    assert (decision.predict_labels(calibrated) == true_probabilities.argmax(1)).mean() > 0.98


@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0]])
def test_calibration_is_finite_and_preserves_ranking(labels):
    raw = np.array([[1, 0], [0.7, 0.3], [0.2, 0.8], [0, 1]], np.float32)
    scores = fit_decision(raw, np.array(labels)).calibrate_probabilities(raw)[:, 1]
    assert (np.diff(scores) > 0).all()


@pytest.mark.parametrize("sensitivity", [0.5, 0.9, 1])
def test_threshold_matches_first_roc_point_with_target_sensitivity(sensitivity):
    _, labels, raw = make_overconfident_predictions(2, 300)
    decision = fit_decision(raw, labels, sensitivity=sensitivity)
    predictions = decision.predict_labels(decision.calibrate_probabilities(raw))
    _, sensitivities, _ = roc_curve(labels, raw[:, 1], drop_intermediate=False)
    assert predictions[labels == 1].mean() == pytest.approx(
        sensitivities[sensitivities >= sensitivity][0]
    )


def test_threshold_for_positive_rate_selects_highest_scores():
    _, labels, raw = make_overconfident_predictions(2, 300)
    decision = fit_decision(raw, labels, called=0.2)
    predictions = decision.predict_labels(decision.calibrate_probabilities(raw))
    assert set(np.flatnonzero(predictions)) == set(raw[:, 1].argsort()[-60:])
