"""The run and the images that `fairderm prune` works on: a study's, or another data set's."""

import filecmp
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from fairderm.api.labelled_data import LabelledData, check_groups, resolve_attributes
from fairderm.config.params import PARAMS
from fairderm.config.settings import MAIN
from fairderm.errors import InputError
from fairderm.inference.decision import DEFAULT_SENSITIVITY
from fairderm.inference.features import write_features
from fairderm.inference.predictor import Predictor
from fairderm.inference.settings import PredictionSettings
from fairderm.inference.training_set import TrainingSet, hash_rows
from fairderm.release.data import EXCLUDED, load_release_data
from fairderm.splits.disjoint import split_by_cluster
from fairderm.study.cohorts import Cohort, build_group_table, build_label_table, load_data_table
from fairderm.study.conditions import load_condition
from fairderm.study.models import find_encoder_path
from fairderm.study.records import Record
from fairderm.study.release_files import HOLDOUT_MODEL_DIRECTORY, MODEL_DIRECTORY, RELEASE_STAGE
from fairderm.study.sources import PLAIN, get_input_array
from fairderm.study.study import Study
from fairderm.training.config import DeviceConfig
from fairderm.training.run_directory import WEIGHTS_FILE, Run
from fairderm.training.spec import InputArray

SPLIT_FRACTIONS = (0.4, 0.2, 0.4)
"""The training, validation and test fractions of a data set that has no split."""


@dataclass(frozen=True)
class PruningInput:
    """A run, the images to prune and test it on, and the settings of its evaluation."""

    run_directory: Path
    encoder_path: Path | None
    cohort: Cohort
    split: pd.Series
    inputs: InputArray
    settings: PredictionSettings
    """The unpruned model's views and scope limits, which the pruned model keeps."""
    training_set: TrainingSet | None
    """The images that the pruned model has been fitted on."""
    target_sensitivity: float
    compute: DeviceConfig


def find_release_study(run_directory: Path) -> Study | None:
    """Return the enclosing or current study, if `run_directory` has its release model's weights."""
    study = Study.find_enclosing(run_directory) or Study.find_enclosing(Path.cwd())
    if study is None:
        return None
    for name in (MODEL_DIRECTORY, HOLDOUT_MODEL_DIRECTORY):
        weights = study.outputs / RELEASE_STAGE / name / WEIGHTS_FILE
        if weights.exists() and filecmp.cmp(weights, run_directory / WEIGHTS_FILE, shallow=False):
            return study
    return None


def load_record_input(
    study: Study, record: Record, attribute: str, cut: float | None
) -> PruningInput:
    """Return the run of `record` with the split that it was trained on, grouped by `attribute`."""
    condition = load_condition(study, record)
    cohort = _regroup_cohort(study, condition.cohort, attribute, cut)
    pruning_input = _build_study_input(
        study, study.get_run_directory(record), cohort, condition.read_split(record.run)
    )
    view_count = study.load_evaluation(record).views[PLAIN]["count"]
    return replace(pruning_input, settings=replace(pruning_input.settings, count=view_count))


def load_release_input(study: Study, attribute: str, cut: float | None) -> PruningInput:
    """Return the release stage's run that held out fold 0, grouped by `attribute`.

    The release model itself was fitted on every image outside the test set, so it has no validation
    set to select a pruning setting on.
    """
    data = load_release_data(study)
    table = data.table[data.table["label"] != EXCLUDED]
    split = table["fold"].map({0: "val"}).fillna("train")
    split = split.mask(table.index.isin(data.test_rows), "test")
    cohort = Cohort(
        data_name=MAIN,
        classes=data.classes,
        table=build_label_table(table, table["label"].to_numpy()),
        confounders=table[[]],
        groups=table[[]],
        extra_confounders=table[[]],
        diagnoses={},
    )
    run_directory = study.outputs / RELEASE_STAGE / HOLDOUT_MODEL_DIRECTORY
    return _build_study_input(
        study, run_directory, _regroup_cohort(study, cohort, attribute, cut), split
    )


def _regroup_cohort(study: Study, cohort: Cohort, attribute: str, cut: float | None) -> Cohort:
    table = load_data_table(study, cohort.data_name).loc[cohort.table.index]
    attributes = resolve_attributes(attribute, cut, study.settings.sensitive)
    column = attributes[attribute].column
    if column.casefold() not in {str(header).casefold() for header in table}:
        raise InputError(
            f"--by {attribute}: the study's copy of {cohort.data_name} has no column {column!r}. "
            f"It keeps only the columns that {PARAMS} names, so add the column to `sensitive` and "
            "run `dvc repro`, or pass --data."
        )
    groups = build_group_table(table, attributes)
    check_groups(groups, attribute, cohort.data_name)
    return replace(cohort, groups=groups)


def _build_study_input(
    study: Study, run_directory: Path, cohort: Cohort, split: pd.Series
) -> PruningInput:
    run = Run(run_directory)
    weights = study.get_weights_path(run.architecture.backbone)
    return PruningInput(
        run_directory=run_directory,
        encoder_path=find_encoder_path(study, run),
        cohort=cohort,
        split=split,
        inputs=get_input_array(study, replace(run.architecture, weights=weights), cohort.data_name),
        settings=PredictionSettings.load_from(run_directory) or PredictionSettings(),
        training_set=TrainingSet.load_from(run_directory),
        target_sensitivity=study.settings.evaluate.sensitivity,
        compute=DeviceConfig(study.settings.compute.device),
    )


def build_external_input(predictor: Predictor, data: LabelledData) -> PruningInput:
    """Return the run of `predictor` with a new cluster-disjoint split of `data`."""
    store, table, training_set = data.store, data.cohort.table, predictor.training_set
    split = split_by_cluster(
        labels=table["label"], clusters=table["cluster"], shares=SPLIT_FRACTIONS, seed=0
    )
    if training_set:
        new_hashes = hash_rows(store, training_set.key)[table.index[split != "test"]]
        hashes = np.append(training_set.hashes, new_hashes)
        training_set = TrainingSet.from_row_hashes(hashes, training_set.key)
    input_path = store.folder / "images.npy"
    if predictor.encoder:
        input_path = store.folder / "features.npy"
        write_features(predictor.encoder, store.images, predictor.views, input_path)
    return PruningInput(
        run_directory=predictor.run.folder,
        encoder_path=predictor.encoder_file,
        cohort=data.cohort,
        split=pd.Series(split, table.index),
        inputs=InputArray(input_path, store.meta["digest"], predictor.run.image_size),
        settings=predictor.settings,
        training_set=training_set,
        target_sensitivity=predictor.settings.sensitivity or DEFAULT_SENSITIVITY,
        compute=DeviceConfig(predictor.device.type),  # type: ignore[arg-type]
    )
