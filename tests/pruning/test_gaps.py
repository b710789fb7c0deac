import math

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, recall_score

from fairderm.errors import InputError
from fairderm.pruning import gaps
from fairderm.pruning.gaps import smoothed_scores


def make_predictions(classes):
    torch.manual_seed(0)
    labels = (torch.rand(500) ** 2 * classes).long()
    groups = torch.randint(2, (500,))
    logits = torch.randn(500, classes)
    logits[range(500), labels] += 1 + groups
    return logits, labels, groups


@pytest.mark.parametrize("classes", [2, 5])
def test_smoothed_scores_match_scikit_learn_at_low_temperature(classes, monkeypatch):
    monkeypatch.setattr(gaps, "RELATIVE_TEMPERATURE", 1e-6)
    logits, labels, groups = make_predictions(classes)
    log_odds = logits[:, 1] - logits[:, 0]
    predicted_labels = (
        (log_odds > np.quantile(log_odds, 0.8)).long() if classes == 2 else logits.argmax(1)
    )
    group_pairs = [(labels[groups == group], predicted_labels[groups == group]) for group in (0, 1)]
    first, second = (recall_score(*pair, average=None) for pair in group_pairs)
    standard_errors = np.sqrt(sum(1 / np.bincount(group_labels) for group_labels, _ in group_pairs))
    expected = (
        np.average(abs(second - first), weights=1 / standard_errors),
        np.mean([f1_score(*pair, average="macro") for pair in group_pairs]),
    )
    assert smoothed_scores(logits, labels, groups) == pytest.approx(expected, abs=1e-4)


def test_smoothed_scores_are_invariant_to_scale_and_shift():
    logits, labels, groups = make_predictions(2)
    actual = smoothed_scores(logits / 50 + torch.tensor([0, 1]), labels, groups)
    assert actual == pytest.approx(smoothed_scores(logits, labels, groups), abs=1e-4)


def test_smoothed_scores_are_invariant_to_monotonic_transform():
    logits, labels, groups = make_predictions(2)
    compressed = torch.nn.functional.pad((logits.diff() / 2).exp(), (1, 0))
    before, after = (smoothed_scores(values, labels, groups) for values in (logits, compressed))
    assert after == pytest.approx(before, abs=1e-6)


def test_gap_is_nan_without_common_class():
    logits, labels, _ = make_predictions(2)
    assert math.isnan(smoothed_scores(logits, labels, labels).gap)


def test_smoothed_scores_rejects_unknown_group():
    logits, labels, groups = make_predictions(2)
    with pytest.raises(InputError, match="group is unknown"):
        smoothed_scores(logits, labels, groups - 1)
