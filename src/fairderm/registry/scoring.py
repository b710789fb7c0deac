"""Predictions of a model for a study's images, from stored features where they fit."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from fairderm.config.settings import MAIN
from fairderm.inference.encoders import describe_encoder_file
from fairderm.inference.predictor import CHUNK_SIZE, Predictor
from fairderm.study.cohorts import get_task_name
from fairderm.study.records import Record
from fairderm.study.sources import get_encoder_path, get_input_array
from fairderm.study.study import Study
from fairderm.vision.inputs import Inputs, open_inputs


def get_data_name(study: Study, record: Record | None) -> str:
    """Return the name of the data set in `study` that the task of `record` uses."""
    data_names = {get_task_name(task): task.data for task in study.settings.fairness.tasks}
    return data_names.get(record.task, MAIN) if record and record.branch == "fairness" else MAIN


def predict_rows(
    study: Study, predictor: Predictor, data_name: str, rows: pd.Index
) -> pd.DataFrame:
    """Return `Predictor.predict` for the non-empty `rows` of a data set, indexed by `rows`."""
    store, features = study.load_store(data_name), _open_features(study, predictor, data_name)

    def iterate_tables() -> Iterator[pd.DataFrame]:
        for chunk in map(np.array, itertools.batched(rows, CHUNK_SIZE, strict=False)):
            if features is None:
                yield predictor.predict_pixels(store.images[chunk], store.table["aspect"][chunk])
            else:
                yield predictor.predict_inputs(features, chunk, store.images[chunk])

    return pd.concat(iterate_tables()).set_index(rows)


def _open_features(study: Study, predictor: Predictor, data_name: str) -> Inputs | None:
    """Open the study's features if the frozen backbone of `predictor` would compute the same."""
    if predictor.segmentation or not predictor.encoder_file:
        return None
    run = predictor.run
    architecture = replace(
        run.architecture, weights=study.get_weights_path(run.architecture.backbone)
    )
    encoder_path = get_encoder_path(study, architecture)
    features = get_input_array(study, architecture, data_name)
    if not (
        encoder_path.exists() and features.path.exists() and features.image_size == run.image_size
    ):
        return None
    hashes = {
        describe_encoder_file(path)["hash"] for path in (encoder_path, predictor.encoder_file)
    }
    return (
        open_inputs(features.path, predictor.device, run.augmentation) if len(hashes) == 1 else None
    )
