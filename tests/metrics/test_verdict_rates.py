"""A seeded subset of `benchmarks/audit.py --verdicts`."""

import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
STUDY_COUNT = 60
MAX_ERROR_RATE = 0.07


@pytest.fixture(scope="module")
def benchmark():
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "audit.py"))


@pytest.mark.parametrize(
    ("verdict", "design_name", "effect_outcome", "effect"),
    [
        ("group", "five_groups_small", "gap", 0.105),
        ("group", "two_groups_large", "gap", 0.105),
        ("confounder", "large", "shortcut", 0.155),
    ],
)
def test_verdict_error_rates_are_bounded(benchmark, verdict, design_name, effect_outcome, effect):
    design = benchmark[f"{verdict.upper()}_DESIGNS"][design_name]
    null_rates, effect_rates = (
        benchmark["compute_outcome_rates"](
            benchmark[f"simulate_{verdict}_outcome"], size, design, STUDY_COUNT
        )
        for size in (0, effect)
    )
    assert null_rates.get(effect_outcome, 0) <= MAX_ERROR_RATE
    assert effect_rates.get(f"no_{effect_outcome}", 0) <= MAX_ERROR_RATE
    if design_name.endswith("large"):
        assert null_rates[f"no_{effect_outcome}"] > 0.8
        assert effect_rates[effect_outcome] > 0.8
