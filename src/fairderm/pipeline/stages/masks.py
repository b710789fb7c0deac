"""A lesion mask for each image: the given one, or else the segmenter's."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fairderm.config.settings import MAIN
from fairderm.data.store import pack_masks
from fairderm.inference.segmentation import Segmentation
from fairderm.methods._base import Samples
from fairderm.pipeline.holdout import build_holdout_folds
from fairderm.pipeline.inferred_rows import (
    KEY_COLUMN,
    compute_row_keys,
    find_stored_rows,
    read_stored_table,
)
from fairderm.pipeline.jobs import train_runs
from fairderm.storage import compute_hash, write_atomically
from fairderm.study.records import Record
from fairderm.study.sources import get_image_array, get_masks_path
from fairderm.study.specs import build_architecture, build_run_notes
from fairderm.study.study import Study
from fairderm.tracking.hooks import log_records
from fairderm.training.config import add_criterion
from fairderm.training.run_directory import Run
from fairderm.training.spec import RunSpec
from fairderm.vision.speedups import select_device

log = logging.getLogger(__name__)


def run_stage(study: Study) -> None:
    settings, model_directory = study.settings, study.outputs / "masks" / "model"
    should_infer = settings.masks.infer and settings.trap.enabled
    segmenter_directory = study.get_input_path("segmenter")
    records = _train_segmenter(study) if should_infer and not segmenter_directory else []
    if records:
        segmenter_directory = study.root / str(records[0].folder)

    shutil.rmtree(model_directory, ignore_errors=True)
    segmentation = None
    if should_infer and segmenter_directory:
        segmentation = Segmentation(segmenter_directory, select_device(settings.compute.device))
        shutil.copytree(segmenter_directory, model_directory)
    summaries = {
        name: _write_masks(study, name, segmentation, model_directory)
        for name in (MAIN, *settings.outside)
    }
    study.write_index("masks", records, data=summaries)
    log_records(study, records)


def _train_segmenter(study: Study) -> list[Record]:
    settings, store = study.settings.masks, study.load_store(MAIN)
    with_mask = store.table[store.table["has_mask"]]
    folds = build_holdout_folds(with_mask, 1, settings.max_images, study.settings.seed)
    if not folds:
        log.info("Too few masks are given to train a segmenter.")
        return []
    training, validation = (Samples(rows, np.asarray(store.masks[rows])) for rows in folds[0])
    spec = RunSpec(
        method="_masks",
        architecture=build_architecture(study, settings.model),
        recipe=add_criterion(settings.train, "dice"),
        classes=("lesion",),
        source=get_image_array(study, MAIN),
        training=training,
        validation=validation,
        seed=study.settings.seed,
        notes=build_run_notes(study, MAIN),
    )
    (record,) = train_runs(
        study, "masks", [(Record("masks", "masks", "segmenter", spec.key), spec)]
    )
    dice = Run(study.root / str(record.folder)).description["best"]["score"]
    log.info("Mean Dice on %d held-out images: %.3f", len(validation), dice)
    return [replace(record, metrics={"dice": dice, "held_out_images": len(validation)})]


def _write_masks(
    study: Study, name: str, segmentation: Segmentation | None, model_directory: Path
) -> dict[str, Any]:
    """Write the masks of the data set `name`, and return their counts and hash."""
    store, masks_path = study.load_store(name), get_masks_path(study, name)
    table_path = masks_path.with_suffix(".parquet")
    packed, is_given = np.array(store.masks), store.table["has_mask"].to_numpy(bool)
    origin = pd.Series(np.where(is_given, "given", "inferred" if segmentation else "none"))
    keys = compute_row_keys(store, model_directory)

    rows = np.flatnonzero(origin == "inferred")
    if len(rows) and (stored := read_stored_table(table_path)) is not None:
        stored_keys = stored.loc[stored["origin"] == "inferred", KEY_COLUMN]
        stored_rows = find_stored_rows(keys[rows], stored_keys)
        if (is_stored := stored_rows >= 0).any():
            packed[rows[is_stored]] = np.load(masks_path, mmap_mode="r")[stored_rows[is_stored]]
        rows = rows[~is_stored]
    if segmentation and len(rows):
        batches = segmentation.iterate_masks(store.images, rows)
        packed[rows] = np.concatenate([pack_masks(batch) for batch in batches])

    # After an interruption, the previous table must not describe the new array.
    table_path.unlink(missing_ok=True)
    with write_atomically(masks_path) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, packed)
    with write_atomically(table_path) as temporary_path:
        origin.to_frame("origin").join(keys).to_parquet(temporary_path)

    counts = {kind: int((origin == kind).sum()) for kind in ("given", "inferred", "none")}
    counts["empty"] = int((~packed.any((1, 2)) & (origin != "none")).sum())
    log.info("Masks of %s: %s", name, ", ".join(f"{n} {kind}" for kind, n in counts.items()))
    return counts | {"digest": compute_hash(packed)}
