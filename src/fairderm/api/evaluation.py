"""Scoring, auditing and examining any model on a labelled data set."""

import copy
import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from fairderm.api.classifiers import (
    EvaluatedModel,
    FunctionModel,
    ModelFunction,
    PredictorModel,
    import_function,
    is_function_reference,
)
from fairderm.api.labelled_data import DataOptions, LabelledData, load_labelled_data
from fairderm.data.dataset import Dataset
from fairderm.data.layouts import read_dataset
from fairderm.errors import InputError
from fairderm.inference.abstention import OK
from fairderm.inference.class_order import POSITIVE_CLASS_NAMES
from fairderm.metrics.audit import Audit
from fairderm.metrics.calibration import compute_sensitivity_specificity
from fairderm.metrics.group_audit import compute_audit
from fairderm.shortcuts.counterfactuals import DEFAULT_IMAGE_COUNT
from fairderm.storage import to_jsonable
from fairderm.study.cohorts import join_groups
lazy from fairderm.api.model_report import write_model_report
lazy from fairderm.api.models import open_model
lazy from fairderm.evaluation.scoring import compute_set_metrics

if TYPE_CHECKING:
    from fairderm.inference.predictor import Predictor

PHANTOM_MODEL_WARNING = (
    "This model was trained on synthetic phantoms. Its output is not valid for real skin."
)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationResult:
    """What `evaluate` found."""

    predictions: pd.DataFrame
    """A row per image: `image`, `label`, `prediction`, `p_CLASS`, `status`, `lesion`, groups."""
    metrics: dict[str, Any]
    audits: dict[str, Audit]
    """By sensitive attribute."""
    image_tests: dict[str, Any]
    """`shortcuts`, `hidden_lesion`, `frame_probe` and `slices`. Empty without a report."""
    phantom: bool

    def to_dict(self) -> dict[str, Any]:
        """Return everything but the predictions, as `fairderm evaluate --json` prints it."""
        audits = {name: audit.to_dict() for name, audit in self.audits.items()}
        return to_jsonable(
            self.metrics | {"audits": audits, "phantom": self.phantom} | self.image_tests
        )


def evaluate(
    model: str | Path | Predictor | ModelFunction,
    data: str | Path,
    *,
    classes: Sequence[str] | None = None,
    positive: str | None = None,
    threshold: float | None = None,
    sensitivity: float | None = None,
    report: str | Path | None = None,
    shortcut_images: int = DEFAULT_IMAGE_COUNT,
    by: str | None = None,
    cut: float | None = None,
    treat: Mapping[str, str] | None = None,
    columns: Mapping[str, str | None] | None = None,
    encoding: str | None = None,
) -> EvaluationResult:
    """Score and audit a model on labelled images, and with `report` test it for shortcuts.

    Args:
        model: A model's directory or MLflow URI, a result of `open_model`, a function, or
            `module:function`. A function maps a list of H x W x 3 uint8 RGB arrays to N x C
            probabilities.
        data: A labelled data set's directory or table.
        classes: The names of a function's C outputs.
        positive: The positive class: of a function's two, or for the report of more than two.
        threshold: The probability from which to predict positive. By default the model's own, and
            0.5 for a function.
        sensitivity: Use the threshold that reached this sensitivity on the model's held-out images.
        report: The HTML page to write.
        shortcut_images: The number of images that each counterfactual test uses.
        by: The one column to audit. By default sex, age and skin tone, or a study's attributes.
        cut: Divides a numeric `by` into two groups.
        treat: Maps diagnoses to the model's classes, or to `-` to exclude them.
        columns: The table's headers by role, such as `{"label": "Diagnosis"}`.
        encoding: The table's text encoding.

    Raises:
        InputError: An argument or the data is invalid, or a function fails or returns no
            probabilities.
    """
    opened = _open_any_model(model, classes, positive, threshold, sensitivity)
    positive_index = _find_positive_index(opened.classes, positive) if report else None
    options = DataOptions(columns or {}, dict(treat or {}), by, cut, encoding)
    with tempfile.TemporaryDirectory() as temporary_directory:
        labelled = load_labelled_data(
            opened, Path(data), Path(temporary_directory, "store"), options
        )
        get_path = _locate_originals(Path(data), labelled, encoding)
        rows = labelled.cohort.table.index
        answers = _predict_rows(
            opened, labelled, rows.union(labelled.excluded_rows) if report else rows, get_path
        )
        image_tests = {}
        if report and positive_index is not None:
            image_tests = write_model_report(
                opened, labelled, answers, get_path, Path(report), positive_index, shortcut_images
            )
    is_phantom = labelled.store.meta["phantom"]
    if is_phantom:
        log.warning("These images are synthetic phantoms, so the metrics are not results.")
    return _summarize_answers(
        opened, labelled, answers.loc[rows], image_tests, opened.phantom or is_phantom
    )


def _open_any_model(
    model: Any,
    classes: Sequence[str] | None,
    positive: str | None,
    threshold: float | None,
    sensitivity: float | None,
) -> EvaluatedModel:
    if isinstance(model, str) and is_function_reference(model):
        model = import_function(model)
    if callable(model):
        if not classes:
            raise InputError("A model function needs --classes, the name of each of its outputs.")
        is_binary = len(classes) == 2
        return FunctionModel(
            model, classes, positive if is_binary else None, threshold, sensitivity
        )
    if classes:
        raise InputError("--classes is for a model function. This model has its own classes.")
    is_path = isinstance(model, str | Path)
    predictor = open_model(model) if is_path else copy.copy(model)
    predictor.set_operating_point(threshold=threshold, sensitivity=sensitivity)
    if predictor.phantom:
        log.warning(PHANTOM_MODEL_WARNING)
    name = str(model) if str(model).startswith("models:") else predictor.run.folder.name
    return PredictorModel(predictor, name)


def _find_positive_index(classes: list[str], positive: str | None) -> int:
    """Return the class that the report tests against the rest."""
    if len(classes) == 2 and positive in (None, classes[1]):
        return 1
    matches = (
        [name for name in classes if name == positive]
        if positive
        else [name for name in classes if name.casefold() in POSITIVE_CLASS_NAMES]
    )
    if len(classes) == 2 or len(matches) != 1:
        raise InputError(
            f"The report tests one class against the rest, and --positive is {positive!r}. "
            f"Name one of {classes[1:] if len(classes) == 2 else classes}."
        )
    return classes.index(matches[0])


def _locate_originals(
    data_path: Path, labelled: LabelledData, encoding: str | None
) -> Callable[[int], Path]:
    """Return a function from a store row to its original file. A store keeps no such path."""

    @cache
    def read_paths() -> tuple[Dataset, pd.Series]:
        # A phantom data set's files last only as long as its `Dataset`.
        dataset = read_dataset(data_path, labelled.columns, encoding)
        return dataset, dataset.table.drop_duplicates("image").set_index("image")["path"]

    return lambda row: Path(read_paths()[1][labelled.store.table.at[row, "image"]])


def _predict_rows(
    model: EvaluatedModel, labelled: LabelledData, rows: pd.Index, get_path: Callable[[int], Path]
) -> pd.DataFrame:
    batches = np.array_split(rows.to_numpy(), range(model.batch_size, len(rows), model.batch_size))
    return pd.concat(
        model.predict_rows(labelled.store, batch, get_path).set_index(batch)
        for batch in tqdm(batches, "Scoring", unit="batch", delay=3, leave=False)
    )


def _summarize_answers(
    model: EvaluatedModel,
    labelled: LabelledData,
    answers: pd.DataFrame,
    image_tests: dict[str, Any],
    is_phantom: bool,
) -> EvaluationResult:
    """Rank and calibrate all images, and count decisions only where the model answers."""
    cohort, classes = labelled.cohort, model.classes
    labels, is_answered = cohort.table["label"].to_numpy(), (answers["status"] == OK).to_numpy()
    probabilities = answers[[f"p_{name}" for name in classes]].to_numpy()
    predicted = model.decision.predict_labels(probabilities)[is_answered]
    metrics = compute_set_metrics(cohort.table, probabilities, model.decision)
    metrics["accuracy"] = float(pd.Series(labels[is_answered] == predicted).mean())
    metrics["abstained"] = int((~is_answered).sum())

    table = cohort.table[["image"]].assign(label=np.array(classes)[labels]).join(answers)
    outcomes = table[["label", "prediction"]].assign(cluster=cohort.table["cluster"])
    options: dict[str, Any] = {"attribute_count": cohort.groups.shape[1]}
    if len(classes) == 2:
        rates = compute_sensitivity_specificity(labels[is_answered], predicted)
        metrics["sensitivity"], metrics["specificity"] = rates
        metrics["threshold"], outcomes["score"] = model.decision.threshold, probabilities[:, 1]
        options |= {"positive": classes[1], "threshold": model.decision.threshold}
    audits = {
        str(name): compute_audit(outcomes, groups, **options)
        for name, groups in cohort.groups.items()
    }
    table = join_groups(table.assign(lesion=cohort.table["cluster"]), cohort.groups)
    return EvaluationResult(table, metrics, audits, image_tests, is_phantom)
