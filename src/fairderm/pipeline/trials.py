"""One run of a search trial. Its result is cached, so a restarted search does not repeat it."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from fairderm.methods._base import Samples
from fairderm.storage import compute_hash, read_json, write_json
from fairderm.training.config import DeviceConfig
from fairderm.training.criterion import compute_class_auc
from fairderm.training.loop import select_best_epoch, train_run
from fairderm.training.run_directory import VALIDATION_FILE, Run
from fairderm.training.spec import RunSpec, hash_samples
from fairderm.vision.inputs import open_inputs
from fairderm.vision.scorer import Scorer
from fairderm.vision.speedups import select_device

TrialResult = dict[str, Any]


@dataclass(frozen=True)
class TrialRun:
    """A run to train, fully or up to an epoch, and to score."""

    spec: RunSpec
    pause_epoch: int | None = None
    """Pause after this epoch, so that Optuna's pruner can compare scores. None trains fully."""
    test_samples: Samples | None = None
    """The test set that an oracle is scored on. None scores on the validation set."""

    @cached_property
    def key(self) -> str:
        """The cache key of the result."""
        test_hash = self.test_samples and hash_samples(self.test_samples)
        return compute_hash(self.spec.key, self.pause_epoch, test_hash)


def run_trial(
    trial: TrialRun,
    result_path: Path,
    run_directory: Path,
    checkpoint_directory: Path,
    compute: DeviceConfig,
) -> TrialResult:
    """Train and score a trial run, unless its result is cached.

    Args:
        trial: The run.
        result_path: The JSON file that caches the result.
        run_directory: Receives the finished run.
        checkpoint_directory: Holds the checkpoint of an unfinished or paused run.
        compute: The device to use.

    Returns:
        The fields of the `TrainingOutcome`, and `score`, which is None if the run failed.
    """
    if not result_path.exists():
        spec = trial.spec
        outcome = train_run(spec, run_directory, checkpoint_directory, compute, trial.pause_epoch)
        outcome.history = outcome.history[: trial.pause_epoch]
        if outcome.finished and not trial.pause_epoch and _has_constant_output(run_directory):
            # Its AUC of 0.5 would outrank every model that a shortcut pushes below 0.5.
            outcome.failure = "it gives every image the same probabilities"
        if outcome.failure:
            score = None
        elif trial.test_samples:
            score = _compute_test_auc(spec, run_directory, trial.test_samples, compute)
        else:
            score = select_best_epoch(outcome.history, spec.recipe.patience)["score"]
        write_json(result_path, asdict(outcome) | {"score": score})
    return read_json(result_path)


def _compute_test_auc(
    spec: RunSpec, run_directory: Path, samples: Samples, compute: DeviceConfig
) -> float:
    device = select_device(compute.device)
    inputs = open_inputs(spec.source.path, device, spec.recipe.augment)
    scorer = Scorer(Run(run_directory).load_network(), device)
    return compute_class_auc(samples.targets, scorer.predict_probabilities(inputs, samples.rows))


def _has_constant_output(run_directory: Path) -> bool:
    return not np.ptp(load_file(run_directory / VALIDATION_FILE)["probabilities"], axis=0).any()
