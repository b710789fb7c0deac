"""Artifact scores from a trained artifact model."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fairderm.errors import InputError
from fairderm.inference.features import STORED_VIEWS, encode_images
from fairderm.training.run_directory import Run
from fairderm.vision.inputs import Features, Images, open_inputs
from fairderm.vision.networks import Encoder
from fairderm.vision.scorer import Scorer

VIEW_COUNT = 4


def infer_artifact_scores(
    run: Run, array_path: Path, rows: np.ndarray, device: torch.device
) -> pd.DataFrame:
    """Predict the probability of each artifact.

    Args:
        run: A trained artifact model.
        array_path: A `.npy` file of images, or of the features of that model's frozen backbone.
        rows: The row indices to predict.
        device: The device to compute on.

    Returns:
        One column per artifact, indexed by `rows`.

    Raises:
        InputError: `run` is not an artifact model.
    """
    method = run.description["method"]
    if method != "_artifacts":
        raise InputError(f"{run.folder} is not an artifact model: its method is {method!r}.")
    inputs, input_rows = open_inputs(array_path, device, STORED_VIEWS), rows
    if run.architecture.frozen and isinstance(inputs, Images):
        encoder = Scorer(Encoder(run.architecture), device)
        images = np.load(array_path, mmap_mode="r")
        features = encode_images(encoder, images, run.architecture.views, rows)
        inputs, input_rows = Features(features, device, STORED_VIEWS), np.arange(len(rows))
    scorer = Scorer(run.load_network(), device)
    scores = scorer.predict_probabilities(inputs, input_rows, VIEW_COUNT)
    return pd.DataFrame(scores.astype(float), index=rows, columns=run.classes)
