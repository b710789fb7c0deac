"""A score for each image and artifact: the given one, or else the artifact model's."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fairderm.config.settings import MAIN
from fairderm.errors import InputError
from fairderm.inference.artifacts import infer_artifact_scores
from fairderm.methods._base import Samples
from fairderm.pipeline.holdout import build_holdout_folds
from fairderm.pipeline.inferred_rows import (
    KEY_COLUMN,
    compute_row_keys,
    find_stored_rows,
    read_stored_table,
)
from fairderm.pipeline.jobs import train_runs
from fairderm.storage import hash_file, write_atomically
from fairderm.study.records import Record
from fairderm.study.sources import get_image_array, get_input_array
from fairderm.study.specs import build_architecture, build_run_notes
from fairderm.study.split_files import assign_locked_test
from fairderm.study.study import Study
from fairderm.tracking.hooks import log_records
from fairderm.training.config import add_criterion
from fairderm.training.criterion import compute_artifact_aucs
from fairderm.training.run_directory import DESCRIPTION_FILE, Run
from fairderm.training.spec import RunSpec
from fairderm.vision.speedups import select_device

log = logging.getLogger(__name__)


def run_stage(study: Study) -> None:
    settings, model_directory = study.settings.artifacts, study.outputs / "artifacts" / "model"
    reused = study.get_input_path("artifact_model")
    records, aucs = _train_models(study) if settings.infer and not reused else ([], {})
    run_directories = [study.root / str(record.folder) for record in records]
    if reused and settings.infer:
        run_directories = sorted(path.parent for path in reused.rglob(DESCRIPTION_FILE))
        if not run_directories:
            raise InputError(
                f"inputs.artifact_model={reused} holds no model. "
                "A study's is in outputs/artifacts/model."
            )

    shutil.rmtree(model_directory, ignore_errors=True)
    model_directory.mkdir(parents=True)
    for directory in run_directories:
        shutil.copytree(directory, model_directory / directory.name)

    summaries = {
        name: _write_scores(study, name, run_directories, model_directory)
        for name in study.read_index("prepare")["data"]
    }
    study.write_index("artifacts", records, names=settings.names, data=summaries, auc=aucs)
    log_records(study, records)


def _write_scores(
    study: Study, name: str, run_directories: list[Path], model_directory: Path
) -> dict[str, Any]:
    """Write the scores of the data set `name`, and return their counts and hash."""
    store, path = study.load_store(name), model_directory.with_name(f"{name}.parquet")
    scores = given = store.table[study.settings.artifacts.names]
    keys = compute_row_keys(store, model_directory)
    if run_directories and name not in study.settings.other_data:
        predicted = given.columns.intersection(
            [artifact for directory in run_directories for artifact in Run(directory).classes]
        )
        scores = scores.fillna(_read_inferred_scores(path, keys))
        if len(rows := np.flatnonzero(scores[predicted].isna().any(axis=1))):
            scores = scores.fillna(_infer_scores(study, run_directories, name, rows))

    origins = np.select([given.notna(), scores.notna()], ["given", "inferred"], "none")
    origin_table = pd.DataFrame(origins, columns=given.columns).add_suffix(":origin")
    with write_atomically(path) as temporary_path:
        scores.join([origin_table, keys]).to_parquet(temporary_path)
    given_count = int(given.notna().all(axis=1).sum())
    complete_count = int(scores.notna().all(axis=1).sum())
    return {
        "given": given_count,
        "inferred": complete_count - given_count,
        "none": len(given) - complete_count,
        "digest": hash_file(path),
    }


def _read_inferred_scores(path: Path, keys: pd.Series) -> pd.DataFrame:
    """Return the scores that the table at `path` has inferred for `keys`, NaN elsewhere."""
    if (stored := read_stored_table(path)) is None:
        return pd.DataFrame(index=keys.index)
    inferred = {
        name: stored[name].where(is_inferred)
        for name in stored
        if f"{name}:origin" in stored
        and (is_inferred := stored[f"{name}:origin"] == "inferred").any()
    }
    table = pd.DataFrame(inferred).dropna(how="all")
    rows = find_stored_rows(keys, stored.loc[table.index, KEY_COLUMN])
    return table.reindex(rows).set_axis(keys.index)


def _infer_scores(
    study: Study, run_directories: list[Path], name: str, rows: np.ndarray
) -> pd.DataFrame:
    """Average the models' scores for `rows` of the data set `name`."""
    if study.get_input_path("artifact_model"):
        # Another study's frozen model needs features that this study has not stored.
        inputs = get_image_array(study, name)
    else:
        inputs = get_input_array(
            study, build_architecture(study, study.settings.artifacts.model), name
        )
    device = select_device(study.settings.compute.device)
    scores = [
        infer_artifact_scores(Run(path), inputs.path, rows, device) for path in run_directories
    ]
    return pd.concat(scores).groupby(level=0).mean()


def _train_models(study: Study) -> tuple[list[Record], dict[str, float]]:
    """Train a model per fold, and return their records and each artifact's held-out AUC."""
    settings, table = study.settings.artifacts, study.load_store(MAIN).table
    if settings.exclude_test:
        table = table[~assign_locked_test(study, study.settings.release.test_share)]
    labels = table[settings.names].select_dtypes("number")
    labels = labels.loc[:, (labels.min() >= 0) & (labels.max() <= 1) & (labels.nunique() > 1)]
    labelled = table.loc[labels.notna().any(axis=1), ["cluster"]]
    folds = build_holdout_folds(labelled, settings.folds, settings.max_images, study.settings.seed)
    if not folds:
        log.info("Too few artifact labels are given to train an artifact model.")
        return [], {}

    architecture, planned = build_architecture(study, settings.model), []
    for names in [[name] for name in labels] if settings.separate else [list(labels)]:
        for fold, (training_rows, validation_rows) in enumerate(folds, 1):
            spec = RunSpec(
                "_artifacts",
                architecture,
                add_criterion(settings.train, "artifacts"),
                tuple(names),
                get_input_array(study, architecture, MAIN),
                Samples(training_rows, labels.loc[training_rows, names].to_numpy(np.float32)),
                Samples(validation_rows, labels.loc[validation_rows, names].to_numpy(np.float32)),
                seed=study.settings.seed + fold,
                notes=build_run_notes(study, MAIN),
            )
            method = names[0] if settings.separate else "artifacts"
            planned.append((Record("artifacts", "artifacts", method, spec.key, fold), spec))

    records, held_out_scores = [], []
    for record, (_, spec) in zip(train_runs(study, "artifacts", planned), planned, strict=True):
        scores = _infer_scores(study, [study.root / str(record.folder)], MAIN, spec.validation.rows)
        metrics = {f"auc_{name}": auc for name, auc in _compute_aucs(labels, scores).items()}
        records.append(replace(record, metrics=dict(metrics)))
        held_out_scores.append(scores)
    aucs = _compute_aucs(labels, pd.concat(held_out_scores).groupby(level=0).mean())
    log.info("Held-out AUC: %s", ", ".join(f"{name} {auc:.3f}" for name, auc in aucs.items()))
    return records, aucs


def _compute_aucs(labels: pd.DataFrame, scores: pd.DataFrame) -> dict[str, float]:
    targets = labels.loc[scores.index, scores.columns].to_numpy(float)
    return dict(zip(scores, compute_artifact_aucs(targets, scores.to_numpy()), strict=True))
