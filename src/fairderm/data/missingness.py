"""Detect columns in which the absence of a value predicts the label."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from scipy.stats import fisher_exact

SIGNIFICANCE_LEVEL = 0.01
# Applies if all rows without a value have one class, which few rows suffice to make harmful.
SINGLE_CLASS_SIGNIFICANCE_LEVEL = 0.05
MIN_ODDS_RATIO = 2


def find_predictive_missingness(
    is_missing: pd.DataFrame, labels: pd.Series
) -> list[dict[str, Any]]:
    """Compare each class's frequency between the rows with and without a value.

    The test is Fisher's, of each class against the rest, with a Bonferroni correction.

    Args:
        is_missing: A boolean column for each attribute, indexed like `labels`.
        labels: Each row's class. Rows without one are ignored.

    Returns:
        An entry for each column with a significant odds ratio of at least `MIN_ODDS_RATIO`:
        `column`, the count of `missing` rows, the `class` that is most over-represented in them,
        its `fraction_if_missing` and `fraction_if_present`, and `p`.
    """
    labels = labels.dropna()
    findings = []
    for name, flags in is_missing.loc[labels.index].items():
        if flags.nunique() < 2 or labels.nunique() < 2:
            continue
        counts = pd.crosstab(labels, flags).set_axis(["present", "missing"], axis=1)
        tests = [fisher_exact([row, counts.sum() - row]) for _, row in counts.iterrows()]
        p_values = [
            test.pvalue
            for test in tests
            if not 1 / MIN_ODDS_RATIO < test.statistic < MIN_ODDS_RATIO
        ]
        # With two classes, both tests are the same.
        p_value = min(p_values, default=1) * (len(tests) if len(tests) > 2 else 1)
        has_single_class = (counts["missing"] > 0).sum() == 1
        if p_value < (SINGLE_CLASS_SIGNIFICANCE_LEVEL if has_single_class else SIGNIFICANCE_LEVEL):
            fractions = counts / counts.sum()
            class_name = (fractions["missing"] - fractions["present"]).idxmax()
            findings.append(
                {
                    "column": name,
                    "missing": int(counts["missing"].sum()),
                    "class": class_name,
                    "fraction_if_missing": float(fractions.loc[class_name, "missing"]),
                    "fraction_if_present": float(fractions.loc[class_name, "present"]),
                    "p": float(p_value),
                }
            )
    return findings


def describe_missingness(finding: Mapping[str, Any]) -> str:
    """Format an entry of `find_predictive_missingness` as one sentence."""
    return (
        f"Missingness of {finding['column']} predicts the label: "
        f"{finding['fraction_if_missing']:.0%} of the {finding['missing']:,} rows without it are "
        f"{finding['class']}, against {finding['fraction_if_present']:.0%} of the others."
    )
