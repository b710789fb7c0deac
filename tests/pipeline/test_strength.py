import numpy as np
import pytest
from scipy.special import expit

from fairderm.methods._base import Samples
from fairderm.pipeline.strength import STRENGTHS, select_strength


@pytest.mark.parametrize("expected", STRENGTHS)
def test_select_strength_finds_strength_that_cancels_group_offset(expected):
    rng, rows = np.random.default_rng(0), np.arange(3000)
    labels, groups = rng.integers(2, size=(2, len(rows)))
    logits = 2 * labels + rng.normal(size=len(rows))
    scores = {strength: expit(logits + (expected - strength) * groups) for strength in STRENGTHS}
    probabilities = {key: np.column_stack([1 - values, values]) for key, values in scores.items()}
    validation = Samples(rows, labels, groups=groups)
    assert select_strength(probabilities, validation, rows, 0.9) == expected
