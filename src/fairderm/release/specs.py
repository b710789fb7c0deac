"""The training runs of the release stage: each candidate on each fold, and the final fit."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from fairderm.config.settings import MAIN
from fairderm.methods._base import Samples
from fairderm.release.data import ReleaseData
from fairderm.release.selection import BASELINE, Candidate
from fairderm.study.sources import get_input_array
from fairderm.study.specs import build_architecture, build_run_notes
from fairderm.study.study import Study
from fairderm.training.config import TrainingConfig
from fairderm.training.spec import RunSpec

MIN_HEAD_STEPS = 200
MONITORED_IMAGES = 256


def list_candidates(study: Study, data: ReleaseData) -> list[Candidate]:
    """Return the baseline, and the remedies that `data` has the columns for."""
    strengths, candidates = study.settings.release.strengths, [BASELINE]
    if len(data.confounders.columns):
        candidates += [Candidate("confounders", strength) for strength in strengths]
    if len(data.groups.columns):
        candidates += [Candidate("sensitive attributes", strength) for strength in strengths]
    return candidates


def build_release_spec(
    study: Study, data: ReleaseData, candidate: Candidate, fold: int | None = None
) -> RunSpec:
    """Return the run of `candidate` that holds out `fold`, or with None the final fit."""
    settings = study.settings
    overrides = settings.resolve_overrides(settings.release)
    architecture = build_architecture(study, overrides.model)
    if fold is None:
        # Nothing is held out. These rows only draw the training curve: there is no early stopping.
        training_rows = data.development_rows
        validation_rows = training_rows[:: math.ceil(len(training_rows) / MONITORED_IMAGES)]
    else:
        training_rows, validation_rows = data.split_fold(fold)
    columns = {"confounders": data.confounders, "sensitive attributes": data.groups}
    confounders = columns.get(candidate.adjusts_for or "", data.table[[]])

    def select_samples(rows: pd.Index) -> Samples:
        return Samples(
            rows.to_numpy(), data.table.loc[rows, "output"].to_numpy(), confounders.loc[rows]
        )

    # Early stopping would select on the very images whose scores set the threshold.
    config = replace(overrides.train, patience=None, criterion="plain")
    if architecture.frozen:
        config = _lengthen_training(config, len(data.development_rows))
    strength = {"strength": candidate.strength} if candidate.adjusts_for else {}
    return RunSpec(
        method=candidate.method,
        architecture=architecture,
        recipe=config,
        classes=tuple(f"output {index}" for index in range(len(data.output_classes))),
        source=get_input_array(study, architecture, MAIN),
        training=select_samples(training_rows),
        validation=select_samples(validation_rows),
        options=settings.options.get(candidate.method, {}) | strength,
        seed=int(np.random.SeedSequence([settings.seed, 0]).generate_state(1)[0]),
        notes=build_run_notes(study, MAIN),
    )


def _lengthen_training(config: TrainingConfig, image_count: int) -> TrainingConfig:
    """Shrink the batch until a head takes `MIN_HEAD_STEPS` steps, which a small data set lacks."""
    batch_size = max(16, min(config.batch, image_count * config.epochs // MIN_HEAD_STEPS))
    return replace(config, batch=min(config.batch, batch_size))
