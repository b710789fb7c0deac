"""The account of a model: every figure of its page and its card, computed once."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_curve

from fairderm.errors import InputError
from fairderm.metrics.calibration import compute_calibration_curve
from fairderm.metrics.confounding import assess_confounders
from fairderm.metrics.group_audit import add_intersection, compute_audit
from fairderm.metrics.performance import (
    ABSTAIN,
    count_outcomes,
    estimate_performance,
    has_probabilities,
    summarize_diagnoses,
    summarize_predictions,
)
from fairderm.metrics.proportions import summarize_rate
from fairderm.storage import to_jsonable

# A calibration curve has 10 bins from this many images, and otherwise 5.
MIN_IMAGES_FOR_FINE_BINS = 500


@dataclass(frozen=True)
class ModelDescription:
    """What is known of a two-class model without its test set.

    Attributes:
        name: The model's name.
        classes: The negative class and the positive class.
        diagnoses: Each diagnosis's class, or None if the task excludes it.
        threshold: The minimum probability that predicts the positive class.
        target_sensitivity: The sensitivity that `threshold` was fitted for.
        operating_points: A threshold for each target sensitivity, fitted without the test set.
        method: The training method.
        reason: Why this candidate was selected.
        candidates: For each candidate that was compared: `name`, `auc`, `selected` and `note`.
        architecture: The network, in words.
        data: The training data's `name`, `licence`, `phantom` and `training_images`.
        notes: Further limits.
    """

    name: str
    classes: tuple[str, str]
    diagnoses: dict[str, str | None] = field(default_factory=dict)
    threshold: float | None = None
    target_sensitivity: float | None = None
    operating_points: dict[float, float] = field(default_factory=dict)
    method: str = ""
    reason: str = ""
    candidates: list[dict[str, Any]] = field(default_factory=list)
    architecture: str = ""
    data: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def build_account(
    description: ModelDescription,
    predictions: pd.DataFrame,
    groups: pd.DataFrame,
    confounders: pd.DataFrame,
) -> dict[str, Any]:
    """Compute every figure of a model's page and card.

    The AUC and calibration are over all labelled images. Sensitivity, specificity and predictive
    values are over the answered ones.

    Args:
        description: The model.
        predictions: One row per test image, with `label` (missing for an excluded diagnosis) and
            `prediction`. `p_CLASS`, `cluster`, `diagnosis` and `status` are optional.
        groups: One column per sensitive attribute, indexed like `predictions`.
        confounders: One column per confounder, indexed like `predictions`.

    Returns:
        JSON types only, with None for an undefined figure. The keys are the fields of
        `description`, `counts`, `overall`, `prevalence`, `abstentions`, `operating_points`, `roc`,
        `calibration`, `by_diagnosis`, `excluded`, `audits`, `intersections` and `confounders`. A
        part without data is empty or None.

    Raises:
        InputError: The indexes differ, a class is unknown, or no image has a label.
    """
    _validate_inputs(description, predictions, groups, confounders)
    positive = description.classes[1]
    table = _build_prediction_table(predictions, positive)
    is_labelled = table["label"].notna().to_numpy()
    labelled, excluded = table[is_labelled], table[~is_labelled]
    is_positive, clusters = (
        labelled["label"].eq(positive).to_numpy(),
        labelled["cluster"].to_numpy(),
    )
    with_calibration = has_probabilities(table)
    account: dict[str, Any] = asdict(description) | {
        "counts": count_outcomes(labelled, positive) | {"clusters": len(np.unique(clusters))},
        "overall": estimate_performance(labelled, positive, with_calibration=with_calibration),
        "prevalence": summarize_rate(is_positive, clusters),
        "abstentions": _count_abstentions(labelled),
        "by_diagnosis": summarize_diagnoses(table, positive) if "diagnosis" in table else {},
        "excluded": summarize_predictions(excluded, positive) if len(excluded) else None,
        **_audit_attributes(labelled, groups[is_labelled], description),
        "operating_points": [],
        "roc": None,
        "calibration": [],
        "confounders": None,
    }
    if "score" in table:
        scores = labelled["score"].to_numpy()
        account["operating_points"] = _evaluate_operating_points(labelled, description)
        account["confounders"] = assess_confounders(
            is_positive, scores, clusters, confounders[is_labelled]
        )
        if 0 < is_positive.sum() < len(is_positive):
            false_positive_rates, true_positive_rates, _ = roc_curve(is_positive, scores)
            account["roc"] = {"fpr": false_positive_rates, "tpr": true_positive_rates}
        if with_calibration:
            bin_count = 10 if len(scores) >= MIN_IMAGES_FOR_FINE_BINS else 5
            account["calibration"] = compute_calibration_curve(
                is_positive, scores, clusters, bin_count
            )
    return to_jsonable(account)


def _validate_inputs(
    description: ModelDescription,
    predictions: pd.DataFrame,
    groups: pd.DataFrame,
    confounders: pd.DataFrame,
) -> None:
    classes = list(description.classes)
    if len(classes) != 2:
        raise InputError(f"classes is {classes}; expected a negative and a positive class.")
    for name, frame in {"groups": groups, "confounders": confounders}.items():
        if not frame.index.equals(predictions.index):
            raise InputError(f"The index of {name} differs from that of predictions. Align them.")
    labels = predictions["label"].dropna()
    if labels.empty:
        raise InputError("No row of predictions has a label; expected at least one.")
    for values, allowed in ((labels, classes), (predictions["prediction"], [*classes, ABSTAIN])):
        if len(unknown_values := values[~values.isin(allowed)]):
            raise InputError(
                f"{values.name!r} holds {unknown_values.iloc[0]!r}; expected one of {allowed}."
            )


def _build_prediction_table(predictions: pd.DataFrame, positive: str) -> pd.DataFrame:
    """Return `predictions` in the columns that `fairderm.metrics.performance` describes."""
    table = predictions.filter(["label", "prediction", "diagnosis", "status"]).astype(object)
    table["cluster"] = np.arange(len(table))
    if "cluster" in predictions:
        table["cluster"] = pd.factorize(predictions["cluster"], use_na_sentinel=False)[0]
    if f"p_{positive}" in predictions:
        table["score"] = predictions[f"p_{positive}"].to_numpy(dtype=float)
    return table.reset_index(drop=True)


def _count_abstentions(table: pd.DataFrame) -> dict[str, int]:
    """Return the number of abstentions for each `status`."""
    if "status" not in table:
        return {}
    return table.loc[table["prediction"].eq(ABSTAIN), "status"].value_counts().to_dict()


def _audit_attributes(
    table: pd.DataFrame, groups: pd.DataFrame, description: ModelDescription
) -> dict[str, dict[str, Any]]:
    """Return `audits` of the attributes that have two groups, and `intersections` of those."""
    attributes = groups.loc[:, groups.nunique() > 1]
    all_groups = add_intersection(attributes)
    results: dict[str, dict[str, Any]] = {"audits": {}, "intersections": {}}
    for name, values in all_groups.items():
        if values.nunique() > 1:
            results["audits" if name in attributes else "intersections"][str(name)] = compute_audit(
                table.drop(columns="diagnosis", errors="ignore"),
                values,
                positive=description.classes[1],
                threshold=description.threshold,
                attribute_count=all_groups.shape[1],
            ).to_dict()
    return results


def _evaluate_operating_points(
    table: pd.DataFrame, description: ModelDescription
) -> list[dict[str, Any]]:
    """Return the rates at each threshold, on the images that the deployed one answers."""
    negative, positive = description.classes
    thresholds: dict[float | None, float] = dict(description.operating_points.items())
    if description.threshold is not None:
        thresholds[description.target_sensitivity] = description.threshold
    points = []
    for target, threshold in sorted(thresholds.items(), key=lambda item: -item[1]):
        is_deployed = (target, threshold) == (description.target_sensitivity, description.threshold)
        rows = table.drop(columns="score")
        if not is_deployed:
            classes = np.where(table["score"] >= threshold, positive, negative)
            rows["prediction"] = rows["prediction"].where(rows["prediction"].eq(ABSTAIN), classes)
        points.append(
            {"target_sensitivity": target, "threshold": threshold, "is_deployed": is_deployed}
            | estimate_performance(rows, positive)
        )
    return points
