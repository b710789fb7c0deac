"""Assembling the self-contained release model from its runs and their out-of-fold outputs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from fairderm.config.settings import MAIN
from fairderm.inference.encoders import describe_encoder_file
from fairderm.inference.novelty import NoveltyDetector
from fairderm.inference.outputs import RawOutputs, compute_embeddings, compute_raw_outputs
from fairderm.inference.predictor import Predictor
from fairderm.inference.quality import fit_limits
from fairderm.inference.settings import PredictionSettings
from fairderm.inference.training_set import TrainingSet, hash_rows
from fairderm.release.data import EXCLUDED, ReleaseData
from fairderm.study.sources import get_encoder_path
from fairderm.study.study import Study
from fairderm.training.run_directory import VALIDATION_FILE, Run
from fairderm.training.spec import RunSpec
from fairderm.vision.inputs import Inputs, open_inputs
from fairderm.vision.networks import Heads
from fairderm.vision.scorer import Scorer
from fairderm.vision.speedups import select_device

MAX_EXCLUDED_NEGATIVE_RATE = 0.08
"""The target fraction of excluded diagnoses that are answered as negative."""
MAX_EXCLUDED_ABSTENTION_RATE = 0.035
"""The fraction of the task's own images that may abstain to reach it."""
NOVELTY_IMAGES = 2000


def open_spec_inputs(study: Study, spec: RunSpec) -> Inputs:
    """Open the stored images or features that `spec` is trained on."""
    device = select_device(study.settings.compute.device)
    return open_inputs(spec.source.path, device, spec.recipe.augment)


def _load_scorer(run_directory: Path, data: ReleaseData, inputs: Inputs) -> Scorer:
    network = Run(run_directory).load_network()
    assert isinstance(network.head, Heads)
    network.head.pool_outputs(data.output_classes)
    return Scorer(network, inputs.device)


def predict_out_of_fold(
    study: Study, data: ReleaseData, runs: Sequence[tuple[Path, RunSpec]]
) -> RawOutputs:
    """Concatenate the outputs of each fold's run for the images that it held out."""
    outputs = []
    for directory, spec in runs:
        inputs = open_spec_inputs(study, spec)
        scorer, view_count = _load_scorer(directory, data, inputs), study.settings.evaluate.views
        outputs.append(compute_raw_outputs(scorer, inputs, spec.validation.rows, view_count))
    return RawOutputs(*map(np.concatenate, zip(*outputs, strict=True)))


def fit_settings(outputs: RawOutputs, labels: np.ndarray, sensitivity: float) -> PredictionSettings:
    """Fit the calibration and both thresholds to out-of-fold `outputs` with N `labels`."""
    in_task = labels != EXCLUDED
    settings = PredictionSettings.from_validation(
        outputs.probabilities[in_task], labels[in_task], sensitivity
    )
    if in_task.all():
        return settings
    decision = settings.decision
    is_negative = (
        decision.predict_labels(decision.calibrate_probabilities(outputs.probabilities)) == 0
    )
    # Only a negative prediction can abstain, so the others lie on the harmless side of each limit.
    excluded = outputs.excluded_probabilities.astype(float)
    target = np.quantile(np.where(is_negative, excluded, 1)[~in_task], MAX_EXCLUDED_NEGATIVE_RATE)
    floor = np.quantile(
        np.where(is_negative, excluded, 0)[in_task], 1 - MAX_EXCLUDED_ABSTENTION_RATE
    )
    return replace(settings, excluded_threshold=float(max(min(target, 0.5), floor)))


def write_model(
    study: Study,
    data: ReleaseData,
    run: tuple[Path, RunSpec],
    settings: PredictionSettings,
    directory: Path,
) -> None:
    """Write the two-class model of `run` into the new `directory`, without a frozen backbone.

    Args:
        study: The study.
        data: The release model's images.
        run: The directory and the specification of a run on `data`.
        settings: The calibration and thresholds, from `fit_settings`.
        directory: The directory to create.
    """
    run_directory, spec = run
    store, inputs = study.load_store(MAIN), open_spec_inputs(study, spec)
    development_rows = data.development_rows.to_numpy()
    Run(run_directory).copy_to(
        directory,
        classes=data.classes,
        output_classes=data.output_classes,
        notes=spec.notes | {"diagnoses": data.diagnoses},
    )
    (directory / VALIDATION_FILE).unlink()
    is_frozen = spec.architecture.frozen
    replace(
        settings,
        count=len(inputs.get_view_transforms(study.settings.evaluate.views)),
        quality_limits=fit_limits(store.images, development_rows),
        encoder=describe_encoder_file(get_encoder_path(study, spec.architecture))
        if is_frozen
        else None,
    ).save_to(directory)

    key = study.settings.data.pseudonym_key
    TrainingSet.from_row_hashes(hash_rows(store, key)[development_rows], key).save_to(directory)

    scorer = _load_scorer(run_directory, data, inputs)
    fitted, held_out = (
        compute_embeddings(scorer, inputs, _sample_rows(rows)) for rows in data.split_fold(0)
    )
    NoveltyDetector.fit_embeddings(fitted, held_out).save_to(directory)


def _sample_rows(rows: pd.Index) -> np.ndarray:
    return rows.to_numpy()[:: 1 + len(rows) // NOVELTY_IMAGES]


def open_study_model(study: Study, spec: RunSpec, directory: Path) -> Predictor:
    """Open what `write_model` wrote for `spec`, with the study's copy of a frozen backbone."""
    encoder = get_encoder_path(study, spec.architecture) if spec.architecture.frozen else None
    return Predictor(directory, encoder=encoder, device=study.settings.compute.device)
