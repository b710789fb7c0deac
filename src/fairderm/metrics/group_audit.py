"""The audit of a prediction table whose classes and groups are already validated."""

from typing import Any

import numpy as np
import pandas as pd

from fairderm.metrics.audit_result import Audit
from fairderm.metrics.fairness import (
    compute_point_estimates,
    compute_recall_by_class,
    encode_outcomes,
    summarize_groups,
)
from fairderm.metrics.gaps import (
    DEFAULT_MARGIN,
    GAP,
    INCONCLUSIVE,
    NO_GAP,
    compare_groups,
    compute_required_images,
)
from fairderm.metrics.performance import (
    ABSTAIN,
    build_rate_masks,
    estimate_performance,
    flatten_estimate,
    has_probabilities,
    summarize_diagnoses,
    summarize_performance,
)
from fairderm.metrics.proportions import (
    SIGNIFICANCE_LEVEL,
    Proportion,
    estimate_rates,
    summarize_rate,
)
from fairderm.metrics.significance import estimate_fairness_scores

INTERSECTION_SEPARATOR = " & "
UNDEFINED_MACRO_SCORES = dict.fromkeys(("precision", "recall", "f1"), np.nan)


def add_intersection(groups: pd.DataFrame) -> pd.DataFrame:
    """Append to two or more columns of `groups` one that joins them. It is missing if any is."""
    if groups.shape[1] < 2:
        return groups
    first, *others = (values.astype("string") for _, values in groups.items())
    intersection = first.str.cat(others, sep=INTERSECTION_SEPARATOR)
    name = INTERSECTION_SEPARATOR.join(map(str, groups.columns))
    return groups.assign(**{name: intersection.astype(object)})


def compute_audit(
    table: pd.DataFrame,
    groups: pd.Series,
    *,
    positive: str | None = None,
    threshold: float | None = None,
    margin: float = DEFAULT_MARGIN,
    attribute_count: int = 1,
    draws: int = 1000,
    seed: int = 0,
) -> Audit:
    """Audit one sensitive attribute, without the input checks of `fairderm.audit`.

    Args:
        table: A prediction table (see `fairderm.metrics.performance`) of N rows. Its clusters may
            be ids of any type.
        groups: N group names, in the order of the rows. A missing one excludes its row.
        positive: The positive one of two classes. If None, each class's recall is compared.
        threshold: The score from which the predictions are positive. It is only reported.
        margin: The size of the gaps that `no_gap` rules out.
        attribute_count: The number of attributes that are audited together.
        draws: The number of bootstrap resamples, and of permutations.
        seed: The seed of both.
    """
    table = table.assign(
        group=pd.Series(groups).astype(object).to_numpy(), cluster=pd.factorize(table["cluster"])[0]
    )
    labelled = table[table["label"].notna()]
    answered = labelled[labelled["prediction"].ne(ABSTAIN)]
    outcomes = encode_outcomes(answered["label"], answered["prediction"], answered["group"])
    estimates, p_overall = estimate_fairness_scores(outcomes, answered["cluster"], draws, seed)

    grouped = labelled[labelled["group"].notna() & labelled["group"].ne("")]
    group_indices, unique_groups = pd.factorize(grouped["group"], sort=True)
    group_names = [str(name) for name in unique_groups]
    rates = _estimate_group_rates(grouped, group_indices, len(group_names), positive)
    comparison = compare_groups(rates, group_names, margin, attribute_count)
    scores = compute_point_estimates(outcomes) | {"without_group": len(labelled) - len(grouped)}
    is_significant = any(gap["is_significant"] for gap in comparison.gaps.values())
    if positive is None:
        # One joint test has far more power than a corrected test for each of many classes.
        has_abstention_gap = comparison.gaps.get("abstention_rate", {}).get("is_significant", False)
        is_significant = p_overall < SIGNIFICANCE_LEVEL / attribute_count or has_abstention_gap
    else:
        scores["tpr_gap"] = _compute_range(rates["sensitivity"].value)
        scores["fpr_gap"] = _compute_range(rates["specificity"].value)

    outcome, images_needed = INCONCLUSIVE, None
    if is_significant:
        outcome = GAP
    elif not scores["one_class"]:
        if comparison.is_within_margin:
            outcome = NO_GAP
        else:
            images_needed = compute_required_images(len(grouped), comparison.size_factor)

    with_calibration, macro_scores = has_probabilities(table), summarize_groups(outcomes)
    by_group = {
        name: macro_scores.get(name, UNDEFINED_MACRO_SCORES)
        | _summarize_group(grouped[group_indices == index], positive, with_calibration)
        for index, name in enumerate(group_names)
    }
    ranked_groups = [name for name in group_names if not np.isnan(by_group[name]["error_rate"])]
    binary_fields: dict[str, Any] = {}
    if positive is not None and len(labelled):
        binary_fields = {
            "overall": estimate_performance(labelled, positive, with_calibration=with_calibration),
            "by_diagnosis": summarize_diagnoses(table, positive) if "diagnosis" in table else {},
        }
    return Audit(
        estimates=estimates,
        scores=scores,
        by_group=by_group,
        recall_by_class=compute_recall_by_class(outcomes),
        p_overall=p_overall,
        outcome=outcome,
        margin=margin,
        images_needed=images_needed,
        gaps=comparison.gaps,
        ranking=sorted(ranked_groups, key=lambda name: -by_group[name]["error_rate"]),
        positive=positive,
        threshold=threshold,
        **binary_fields,
    )


def _estimate_group_rates(
    table: pd.DataFrame, group_indices: np.ndarray, group_count: int, positive: str | None
) -> dict[str, Proportion]:
    """Return the rates that the verdict compares, each with one estimate per group."""
    is_abstained = table["prediction"].eq(ABSTAIN).to_numpy()
    if positive is None:
        is_correct = table["label"].eq(table["prediction"]).to_numpy()
        class_indices, classes = pd.factorize(table["label"], sort=True)
        masks = {
            f"recall of {name}": (is_correct, ~is_abstained & (class_indices == index))
            for index, name in enumerate(classes)
        }
    else:
        all_masks = build_rate_masks(table, positive)
        masks = {name: all_masks[name] for name in ("sensitivity", "specificity")}
    if is_abstained.any():
        masks["abstention_rate"] = (is_abstained, np.ones(len(table), bool))
    clusters = table["cluster"].to_numpy()
    return {
        name: estimate_rates(is_success[rows], clusters[rows], group_indices[rows], group_count)
        for name, (is_success, rows) in masks.items()
    }


def _summarize_group(
    table: pd.DataFrame, positive: str | None, with_calibration: bool
) -> dict[str, float]:
    """Return a group's figures. `error_rate` is a mean over classes, which ignores prevalence."""
    if positive is not None:
        summary = summarize_performance(table, positive, with_calibration=with_calibration)
        return summary | {"error_rate": 1 - (summary["sensitivity"] + summary["specificity"]) / 2}
    is_abstained = table["prediction"].eq(ABSTAIN)
    answered = table[~is_abstained]
    error_rates = answered["label"].ne(answered["prediction"]).groupby(answered["label"]).mean()
    return {
        "images": len(table),
        "abstained": int(is_abstained.sum()),
        "error_rate": float(error_rates.mean()),
        **flatten_estimate("abstention_rate", summarize_rate(is_abstained, table["cluster"])),
    }


def _compute_range(rates: np.ndarray) -> float:
    defined_rates = rates[~np.isnan(rates)]
    return float(np.ptp(defined_rates)) if len(defined_rates) > 1 else np.nan
