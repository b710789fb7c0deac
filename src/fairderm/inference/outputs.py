"""The uncalibrated outputs of a classifier, from which predictions and abstentions follow."""

from typing import NamedTuple

import numpy as np
import torch

from fairderm.vision.inputs import Features, Inputs
from fairderm.vision.networks import Heads
from fairderm.vision.scorer import Scorer


class RawOutputs(NamedTuple):
    probabilities: np.ndarray
    """N x classes."""
    excluded_probabilities: np.ndarray
    """For each of N images, the probability of a diagnosis that the task excludes."""


@torch.no_grad()
def compute_raw_outputs(
    scorer: Scorer, inputs: Inputs, rows: np.ndarray, view_count: int
) -> RawOutputs:
    """Run the classifier of `scorer` on `rows` of `inputs`, and average `view_count` views."""
    head = scorer.network.head
    assert isinstance(head, Heads)
    probabilities, excluded = [], []
    for features in scorer.iterate_features(inputs, rows, view_count):
        flat, shape = features.flatten(0, 1), features.shape[:2]
        probabilities.append(head(flat).softmax(1).unflatten(0, shape).mean(1))
        excluded.append(head.compute_excluded_probability(flat).unflatten(0, shape).mean(1))
    return RawOutputs(torch.cat(probabilities).cpu().numpy(), torch.cat(excluded).cpu().numpy())


def compute_embeddings(scorer: Scorer, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
    """Return N x width backbone features of the original view of `rows`."""
    if isinstance(inputs, Features):
        return inputs.entries[inputs.to_row_indices(rows), 0].float().cpu().numpy()
    return torch.cat([batch[:, 0] for batch in scorer.iterate_features(inputs, rows)]).cpu().numpy()
