"""Validate the audit's labels, predictions and scores, and convert them to a prediction table."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fairderm.data.class_names import (
    format_values,
    infer_positive_class,
    match_class,
    parse_classes,
)
from fairderm.data.columns import get_table_name
from fairderm.data.values import normalize_labels, parse_numbers
from fairderm.errors import InputError, format_suggestion
from fairderm.metrics.delong import estimate_auc
from fairderm.metrics.performance import ABSTAIN, has_probabilities

log = logging.getLogger(__name__)

MAX_CLASS_COUNT = 2000
# If a larger fraction of predictions matches no label, the columns use different class names.
MAX_UNKNOWN_FRACTION = 0.1
PROBABILITY_PATTERN = r"[-+]?(\d*[.,]\d+(e[-+]?\d+)?%?|\d+e-\d+|\d+\s*%)"
DEFAULT_THRESHOLD = 0.5


@dataclass(frozen=True)
class ParsedPredictions:
    """A prediction `table` without clusters, its `positive` class and the `threshold` applied."""

    table: pd.DataFrame
    positive: str | None
    threshold: float | None


def parse_predictions(
    columns: Mapping[str, pd.Series],
    positive_names: Sequence[object],
    threshold: float | None,
    sensitivity: float | None,
) -> ParsedPredictions:
    """Parse the aligned `columns`: `labels`, and any of `predictions`, `scores` and `diagnoses`.

    The other arguments are those of `fairderm.audit`.

    Raises:
        InputError: A value is missing or invalid, or the arguments contradict each other.
    """
    _validate_threshold_options(columns, threshold, sensitivity)
    labels = columns["labels"]
    table = pd.DataFrame(index=labels.index)
    if "diagnoses" in columns:
        table["diagnosis"] = diagnoses = normalize_labels(columns["diagnoses"])
        # The task excludes a diagnosis that never has a label.
        labels = labels[diagnoses.isna() | diagnoses.isin(diagnoses[labels.notna()])]
    is_abstained = pd.Series(False, table.index)
    if "predictions" in columns:
        is_abstained = columns["predictions"].astype(str).str.strip().str.casefold().eq(ABSTAIN)
    uses_predictions = "predictions" in columns and threshold is None and sensitivity is None
    if uses_predictions:
        labels, predictions = parse_classes(labels, columns["predictions"][~is_abstained])
        _validate_class_names(labels, predictions)
    else:
        (labels,), predictions = parse_classes(labels), labels.iloc[:0]
    _validate_labels(labels)

    classes = sorted({*labels.unique(), *predictions.unique()})
    positive_classes = _select_positive_classes(classes, positive_names, columns.get("scores"))
    positive, negative = None, None
    if positive_classes:
        positive, negative = _name_binary_classes(classes, positive_classes)
        if len(classes) > 2 and "diagnosis" not in table:
            table["diagnosis"] = labels
        binary_classes = dict.fromkeys(classes, negative) | dict.fromkeys(
            positive_classes, positive
        )
        labels, predictions = labels.map(binary_classes), predictions.map(binary_classes)
    table = table.assign(label=labels.astype(object), prediction=predictions.astype(object))
    if "scores" in columns:
        table["score"] = _parse_scores(columns["scores"])
        _warn_of_reversed_scores(table.loc[labels.index], positive)
    if not uses_predictions:
        if threshold is None:
            is_answered_positive = table["label"].eq(positive) & ~is_abstained
            threshold = _select_threshold(table, is_answered_positive, sensitivity)
        table["prediction"] = table["score"].ge(threshold).map({True: positive, False: negative})
    table["prediction"] = table["prediction"].mask(is_abstained, ABSTAIN)
    if table.loc[~is_abstained, "prediction"].nunique() == 1:
        log.warning("Warning: the model predicts one class for every image.")
    return ParsedPredictions(table, positive, threshold)


def _validate_threshold_options(
    columns: Mapping[str, pd.Series], threshold: float | None, sensitivity: float | None
) -> None:
    if "predictions" not in columns and "scores" not in columns:
        raise InputError("Neither predictions nor scores is set. Pass at least one of them.")
    if threshold is not None and sensitivity is not None:
        raise InputError("--threshold and --sensitivity both set the threshold. Pass only one.")
    if "scores" not in columns and (threshold is not None or sensitivity is not None):
        raise InputError("--threshold and --sensitivity need scores. Pass them with --score.")
    if threshold is not None and not math.isfinite(threshold):
        raise InputError(f"--threshold is {threshold}; expected a finite number.")
    if sensitivity is not None and not 0 < sensitivity <= 1:
        raise InputError(f"--sensitivity is {sensitivity:g}; expected above 0 and at most 1.")


def _validate_labels(labels: pd.Series) -> None:
    table_name = get_table_name(labels)
    if labels.empty:
        raise InputError(f"{table_name}: column {labels.name!r} is empty; expected classes.")
    if match_class(ABSTAIN, labels.unique()):
        raise InputError(
            f"{table_name}: column {labels.name!r} holds {ABSTAIN!r}, which is only valid as a "
            "prediction. Check --label."
        )
    if labels.nunique() == 1:
        log.warning(
            "Warning: every image is of the class %s, so the gaps describe only that class, and "
            "Eodd is undefined. Add images of the other classes.",
            format_values(labels),
        )


def _validate_class_names(labels: pd.Series, predictions: pd.Series) -> None:
    """Reject probabilities, too many classes, and columns that name the classes differently."""
    table_name = get_table_name(labels)
    unknown_predictions = predictions[~predictions.isin(labels)]
    is_probability = unknown_predictions.astype(str).str.fullmatch(PROBABILITY_PATTERN, case=False)
    if is_probability.any():
        row = is_probability.idxmax()
        raise InputError(
            f"{table_name}, row {row}: {predictions[row]!r} in column {predictions.name!r} looks "
            "like a probability; expected a class. Pass it with --score (in Python, scores=)."
        )
    if (class_count := labels.nunique() + unknown_predictions.nunique()) > MAX_CLASS_COUNT:
        raise InputError(
            f"{table_name}: columns {labels.name!r} and {predictions.name!r} have {class_count} "
            f"classes; expected at most {MAX_CLASS_COUNT}. Check --label and --prediction."
        )
    unpredicted_labels = labels[~labels.isin(predictions)]
    if unknown_count := len(unknown_predictions):
        message = (
            f"{table_name}, row {unknown_predictions.index[0]}: column {predictions.name!r} holds "
            f"{format_values(unknown_predictions)}, which is not in column {labels.name!r}"
        )
        has_many_unknown = unknown_count > MAX_UNKNOWN_FRACTION * len(labels)
        if len(unpredicted_labels) and (labels.nunique() <= 2 or has_many_unknown):
            raise InputError(f"{message} ({format_values(labels)}). Use the same names in both.")
        log.warning(
            "Warning: %s. Those predictions count as errors (%d in total).", message, unknown_count
        )
    if len(unpredicted_labels):
        log.warning(
            "Warning: %s, row %s: column %r holds %s, which is never predicted. A misspelled label "
            "counts as a separate class.",
            *(table_name, unpredicted_labels.index[0], labels.name),
            format_values(unpredicted_labels),
        )


def _select_positive_classes(
    classes: list[str], names: Sequence[object], scores: pd.Series | None
) -> list[str]:
    """Return the `classes` that are positive, or none for an audit of each class's recall."""
    if names:
        matches = [match_class(name, classes) for name in names]
        if None in matches:
            name = str(names[matches.index(None)])
            raise InputError(
                f"--positive is {name!r}, which no image has. {format_suggestion(name, classes)}"
            )
        if len(classes) > 1 and set(matches) == set(classes):
            raise InputError(f"--positive has every class, {classes}. Leave at least one negative.")
        return [name for name in classes if name in matches]
    score_header = "" if scores is None else str(scores.name)
    if score_header.startswith("p_") and (match := match_class(score_header[2:], classes)):
        return [match]
    if len(classes) == 2 and (match := infer_positive_class(*classes)):
        return [match]
    if scores is not None:
        raise InputError(
            f"Column {score_header!r} could be the score of any of the classes "
            f"{format_values(pd.Series(classes))}. Name its class with --positive."
        )
    if len(classes) != 2:
        return []
    log.warning(
        "Warning: taking %r as the positive class. Set --positive %r to swap sensitivity and "
        "specificity.",
        *reversed(classes),
    )
    return classes[1:]


def _name_binary_classes(classes: list[str], positive_classes: list[str]) -> tuple[str, str]:
    """Return the names of the positive class and of the negative class."""
    positive = " or ".join(positive_classes)
    negative_classes = [name for name in classes if name not in positive_classes]
    return positive, negative_classes[0] if len(negative_classes) == 1 else f"not {positive}"


def _parse_scores(values: pd.Series) -> pd.Series:
    header = str(values.name)
    if pd.api.types.is_numeric_dtype(values):
        scores = values.astype(float)
    else:
        scores = parse_numbers(values.to_frame(header), header)
    if (is_invalid := ~np.isfinite(scores)).any():
        raise InputError(
            f"{get_table_name(values)}, row {is_invalid.idxmax()}: {header!r} has no finite score. "
            f"Fill in or remove such cells ({is_invalid.sum()} in total)."
        )
    return scores


def _warn_of_reversed_scores(table: pd.DataFrame, positive: str | None) -> None:
    is_positive, scores = table["label"].eq(positive).to_numpy(), table["score"].to_numpy()
    if (auc := estimate_auc(is_positive, scores, np.arange(len(table)))[0].value) < 0.5:
        log.warning(
            "Warning: the AUC is %.3f, so the score may not be that of %r. Check --positive.",
            *(auc, positive),
        )


def _select_threshold(
    table: pd.DataFrame, is_positive: pd.Series, sensitivity: float | None
) -> float:
    """Return the highest threshold that reaches `sensitivity`, or else `DEFAULT_THRESHOLD`."""
    if sensitivity is None:
        if not has_probabilities(table):
            raise InputError(
                f"The scores range from {table['score'].min():g} to {table['score'].max():g}, so "
                "they are not probabilities. Set --threshold or --sensitivity."
            )
        return DEFAULT_THRESHOLD
    if not is_positive.any():
        raise InputError("--sensitivity needs a positive image with an answer. Set --threshold.")
    descending_scores = np.sort(table.loc[is_positive, "score"])[::-1]
    detected_count = max(1, math.ceil(round(sensitivity * len(descending_scores), 9)))
    return float(descending_scores[detected_count - 1])
