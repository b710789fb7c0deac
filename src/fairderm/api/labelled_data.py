"""Preparing a labelled data set for a trained model, outside the pipeline."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from fairderm.api.classifiers import EvaluatedModel, PredictorModel
from fairderm.config.settings import SENSITIVE, SensitiveAttribute, TaskSettings
from fairderm.data.columns import find_column
from fairderm.data.layouts import PHANTOM_CONFIG_SUFFIXES
from fairderm.data.prepare import prepare_dataset
from fairderm.data.source import Source
from fairderm.data.store import Store
from fairderm.errors import InputError
from fairderm.study.cohorts import Cohort, build_group_table, build_label_table
from fairderm.study.conditions import load_condition
from fairderm.study.study import Study
lazy from fairderm.study.models import find_record

log = logging.getLogger(__name__)
EXCLUDED_CLASS = "-"


@dataclass(frozen=True)
class DataOptions:
    """How to read a labelled data set."""

    columns: Mapping[Any, str | None] = field(default_factory=dict)
    """The table's headers by role, where they are not recognised."""
    label_mapping: dict[str, str] = field(default_factory=dict)
    """Maps diagnoses to class names, or to `-` to exclude them."""
    attribute: str | None = None
    """The one sensitive attribute to group by. By default, all the configured ones."""
    cut: float | None = None
    encoding: str | None = None


@dataclass(frozen=True)
class LabelledData:
    """The images of a data set that a model was not fitted on."""

    store: Store
    cohort: Cohort
    """The images of the model's classes."""
    excluded_rows: pd.Index
    """The images of diagnoses that the model's task excludes."""
    columns: Mapping[Any, str | None]
    """The headers that the table was read with."""


def load_labelled_data(
    model: EvaluatedModel, data_path: Path, store_directory: Path, options: DataOptions
) -> LabelledData:
    """Decode a data set into `store_directory`, and select its images of the classes of `model`.

    The images that the model was fitted on are excluded, and so are their patients' other images.
    Inside a study, its column names and sensitive attributes apply.

    Raises:
        InputError: The data set is invalid, a diagnosis maps to no class, or `options.attribute`
            has fewer than two groups.
    """
    study, training_set = Study.find_enclosing(Path.cwd()), model.training_set
    columns = dict(options.columns)
    if study:
        columns = _find_study_columns(study, data_path, options.encoding) | columns
    store = prepare_dataset(
        data_path,
        store_directory,
        size=model.image_size,
        preprocessing=model.preprocessing,
        columns=columns,
        encoding=options.encoding,
        exclude=None if training_set else _find_fitted_images(model),
        pseudonym_key=training_set.key if training_set else None,
    )
    diagnoses = store.table["label"]
    if training_set and (is_fitted := training_set.contains(store)).any():
        if is_fitted.all():
            raise InputError(
                f"No image of {data_path} is left: all {len(is_fitted)} are also in the training "
                "data, by image, patient or lesion. Use another data set."
            )
        log.warning(
            "Excluded %d images that are also in the training data, by image, patient or lesion.",
            is_fitted.sum(),
        )
        diagnoses = diagnoses[~is_fitted]
    class_indices = _encode_diagnoses(diagnoses, model, options.label_mapping)
    table = store.table.loc[class_indices.dropna().index]
    configured = study.settings.sensitive if study else SENSITIVE
    groups = build_group_table(
        table, resolve_attributes(options.attribute, options.cut, configured)
    )
    if options.attribute:
        check_groups(groups, options.attribute, str(data_path))
    cohort = Cohort(
        data_name=str(data_path),
        classes=tuple(model.classes),
        table=build_label_table(table, class_indices.dropna().to_numpy()),
        confounders=table[[]],
        groups=groups,
        extra_confounders=table[[]],
        diagnoses={},
    )
    return LabelledData(
        store, cohort, diagnoses.index[class_indices.isna() & diagnoses.notna()], columns
    )


def _find_study_columns(
    study: Study, data_path: Path, encoding: str | None
) -> dict[Any, str | None]:
    """Return the entries of `data.columns` in `study` that apply to the tables at `data_path`."""
    columns = study.settings.data.columns
    if not columns or not data_path.exists() or data_path.suffix in PHANTOM_CONFIG_SUFFIXES:
        return {}
    tables = Source(data_path.absolute(), None, encoding or study.settings.data.encoding).tables
    return {
        role: header
        for role, header in columns.items()
        if header is None or any(find_column(table, *header.split(","), header) for table in tables)
    }


def _encode_diagnoses(
    diagnoses: pd.Series, model: EvaluatedModel, label_mapping: dict[str, str]
) -> pd.Series:
    """Map `diagnoses` to the class indices of `model`. An excluded or missing one is NaN."""
    classes, default_task = model.classes, TaskSettings()
    if unknown_classes := sorted(set(label_mapping.values()) - {*classes, EXCLUDED_CLASS}):
        raise InputError(
            f"--treat maps to {unknown_classes}; expected {EXCLUDED_CLASS!r} or one of the model's "
            f"classes, {classes}."
        )
    mapping: dict[str, str] = {}
    if [name.casefold() for name in classes] == [default_task.negative_name, default_task.name]:
        mapping |= dict.fromkeys(default_task.negative, classes[0])
        mapping |= dict.fromkeys(default_task.left_out, EXCLUDED_CLASS)
    for diagnosis, name in model.diagnoses.items():
        mapping[diagnosis] = name or EXCLUDED_CLASS
    mapping |= {name: name for name in classes} | label_mapping
    mapping = {diagnosis.casefold(): name for diagnosis, name in mapping.items()}

    class_names = diagnoses.map(lambda label: mapping.get(label.casefold()), na_action="ignore")
    if unmapped := sorted(diagnoses[class_names.isna()].dropna().unique()):
        raise InputError(
            f"Labels {unmapped} map to none of the model's classes, {classes}. Map each with "
            f"--treat '{unmapped[0]}={classes[0]}', or exclude it with "
            f"--treat '{unmapped[0]}={EXCLUDED_CLASS}'."
        )
    class_indices = class_names.map({name: index for index, name in enumerate(classes)})
    if class_indices.isna().all():
        raise InputError(
            f"No image has a label that maps to the model's classes, {classes}. Use --treat."
        )
    if excluded_count := class_indices.isna().sum():
        log.warning("Excluded %d images of other diagnoses.", excluded_count)
    return class_indices


def resolve_attributes(
    by: str | None, cut: float | None, configured: dict[str, SensitiveAttribute] = SENSITIVE
) -> dict[str, SensitiveAttribute]:
    """Resolve the options `--by` and `--cut` to sensitive attributes.

    Args:
        by: The name of a configured attribute or of any column. None selects all `configured`.
        cut: A threshold that divides a numeric column into two groups.
        configured: The attributes that have a column and a cut already, by name.

    Raises:
        InputError: `cut` is set and `by` is not.
    """
    if by is None:
        if cut is not None:
            raise InputError(f"--cut needs --by, which names the column to divide at {cut:g}.")
        return configured
    attribute = configured.get(by) or configured.get(by.casefold(), SensitiveAttribute(column=by))
    return {by: attribute if cut is None else SensitiveAttribute(column=attribute.column, cut=cut)}


def check_groups(groups: pd.DataFrame, attribute: str, data_name: str) -> None:
    """Raise `InputError` unless `attribute` is a column of `groups`, the groups of `data_name`."""
    if attribute not in groups:
        raise InputError(
            f"Data set {data_name} has fewer than two groups by {attribute}. Check --by and --cut."
        )


def _find_fitted_images(model: EvaluatedModel) -> Store | None:
    """Return the training and validation images of a study's run that stores no training set."""
    if not isinstance(model, PredictorModel):
        return None
    match = find_record(model.predictor.run.folder, match_copies=True)
    if match is None:
        return None
    study, record = match
    condition = load_condition(study, record)
    split = condition.read_split(record.run)
    store = copy.copy(study.load_store(condition.cohort.data_name))
    store.table = store.table.loc[split.index[split.isin(("train", "val"))]]
    return store
