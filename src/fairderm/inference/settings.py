"""`predictor.json`: everything besides the weights that determines a model's predictions."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from fairderm.errors import InputError
from fairderm.inference.decision import Decision, fit_decision
from fairderm.storage import read_json, write_json

SETTINGS_FILE = "predictor.json"


@dataclass(frozen=True)
class PredictionSettings:
    """Test-time augmentation, calibration, threshold and scope limits. Fields are JSON keys."""

    count: int = 1
    """The number of test-time views."""
    decision: Decision = field(default_factory=Decision)
    sensitivity: float | None = None
    """The target sensitivity of the threshold, if it was fitted for one."""
    positive_scores: list[float] = field(default_factory=list)
    """Calibrated probabilities of held-out positive images, to fit other thresholds on."""
    quality_limits: dict[str, float] = field(default_factory=dict)
    """The minimum of each image quality measure. Empty turns the quality check off."""
    excluded_threshold: float | None = None
    """The probability of an excluded diagnosis from which a negative prediction abstains."""
    encoder: dict[str, str] | None = None
    """A frozen backbone's `file` name in its study's features, and the `hash` of its weights."""

    @classmethod
    def from_validation(
        cls, probabilities: np.ndarray, labels: np.ndarray, sensitivity: float, **fields: Any
    ) -> Self:
        """Fit the decision to N x classes held-out raw `probabilities` and N class indices."""
        decision = fit_decision(probabilities, labels, sensitivity=sensitivity)
        if probabilities.shape[1] > 2:
            return cls(decision=decision, **fields)
        scores = np.sort(decision.calibrate_probabilities(probabilities)[labels == 1, 1]).tolist()
        return cls(decision=decision, sensitivity=sensitivity, positive_scores=scores, **fields)

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        """Parse the content of `predictor.json`, or an entry of `Evaluation.views`."""
        fields: dict[str, Any] = content | {"decision": Decision(**content["decision"])}
        return cls(**fields)

    @classmethod
    def load_from(cls, directory: Path) -> Self | None:
        """Read the settings of the model in `directory`. A run of release 0.1 may have none."""
        path = directory / SETTINGS_FILE
        return cls.from_dict(read_json(path)) if path.exists() else None

    def save_to(self, directory: Path) -> None:
        """Write the settings into the model directory `directory`."""
        write_json(directory / SETTINGS_FILE, asdict(self))

    def with_operating_point(
        self, threshold: float | None, sensitivity: float | None, class_count: int = 2
    ) -> Self:
        """Return a copy with `threshold`, or with the threshold for `sensitivity`.

        Raises:
            InputError: Both are given, one is out of range, no held-out scores are stored, or
                `class_count` is above 2.
        """
        if class_count > 2 and (threshold, sensitivity) != (None, None):
            raise InputError(
                f"A threshold or a sensitivity needs two classes, and the model has {class_count}."
            )
        if threshold is not None and sensitivity is not None:
            raise InputError("Give either a threshold or a sensitivity, not both.")
        if threshold is not None:
            if not 0 <= threshold <= 1:
                raise InputError(f"threshold={threshold} is out of range; expected 0 to 1.")
            decision = replace(self.decision, threshold=threshold)
            return replace(self, decision=decision, sensitivity=None)
        if sensitivity is None:
            return self
        if not 0 < sensitivity <= 1:
            raise InputError(
                f"sensitivity={sensitivity} is out of range; expected a fraction, such as 0.95."
            )
        if not self.positive_scores:
            raise InputError(
                "This model stores no held-out scores to set a sensitivity from. Give a threshold: "
                "`fairderm audit --score COLUMN --sensitivity S` finds one from labelled scores."
            )
        decision = self.decision.fit_threshold(sensitivity, np.array(self.positive_scores))
        return replace(self, decision=decision, sensitivity=sensitivity)
