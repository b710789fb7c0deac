"""Finding a study's evaluated runs, and loading them as predictors."""

import filecmp
from dataclasses import replace
from pathlib import Path

from fairderm.inference.predictor import Predictor
from fairderm.inference.settings import SETTINGS_FILE, PredictionSettings
from fairderm.study.records import Record
from fairderm.study.sources import get_encoder_path
from fairderm.study.study import Study
from fairderm.training.run_directory import WEIGHTS_FILE, Run

EXTRA_STAGE = "extra"
"""The index of the runs that commands create outside the pipeline."""
SCORED_STAGES = ("evaluate", "fair-evaluate", EXTRA_STAGE)


def list_scored_records(study: Study) -> list[Record]:
    """Return the record of every evaluated classifier in `study`."""
    return [
        record
        for stage in SCORED_STAGES
        if study.has_run(stage)
        for record in study.read_records(stage)
    ]


def find_encoder_path(study: Study, run: Run) -> Path | None:
    """Return the stored weights of the frozen backbone of `run`, or None if `study` has none."""
    architecture = run.architecture
    if not architecture.frozen:
        return None
    # Until a run names its encoder, it is a current one, and the study's settings locate it.
    weights = study.get_weights_path(architecture.backbone)
    settings = PredictionSettings.load_from(run.folder)
    if settings and settings.encoder:
        path = study.outputs / "features" / settings.encoder["file"]
    else:
        path = get_encoder_path(study, replace(architecture, weights=weights))
    return path if path.exists() else None


def load_predictor(study: Study, record: Record, *, noisecrop: bool = False) -> Predictor:
    """Load a run of `study` with its own calibration and threshold.

    Args:
        study: The study that contains the run.
        record: The run's record. Its evaluation has the settings of the NoiseCrop view, and of a
            run that release 0.1 stored without `predictor.json`.
        noisecrop: Whether to apply NoiseCrop with the study's segmenter.
    """
    run = Run(study.get_run_directory(record))
    uses_evaluation = record.evaluation and (noisecrop or not (run.folder / SETTINGS_FILE).exists())
    return Predictor(
        run.folder,
        view_settings=study.load_evaluation(record).views if uses_evaluation else None,
        encoder=find_encoder_path(study, run),
        segmenter=study.outputs / "masks" / "model" if noisecrop else None,
        device=study.settings.compute.device,
    )


def find_record(run_directory: Path, *, match_copies: bool = False) -> tuple[Study, Record] | None:
    """Find the study and the record of an evaluated run.

    Args:
        run_directory: A run directory.
        match_copies: Also match a run with identical weights, in the study that contains
            `run_directory` or else the working directory.

    Returns:
        The study and the record, or None if no run matches.
    """
    study = Study.find_enclosing(run_directory)
    if study is None and match_copies:
        study = Study.find_enclosing(Path.cwd())
    if study is None:
        return None
    # An oracle shares its base method's directory if both selected the same hyperparameters.
    records = sorted(list_scored_records(study), key=lambda record: record.oracle)
    for record in records:
        if study.get_run_directory(record) == run_directory.resolve():
            return study, record
    for record in records if match_copies else ():
        weights = study.get_run_directory(record) / WEIGHTS_FILE
        if weights.exists() and filecmp.cmp(weights, run_directory / WEIGHTS_FILE, shallow=False):
            return study, record
    return None
