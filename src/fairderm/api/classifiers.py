"""The models that `evaluate` takes: a fairderm model, or any Python function."""

import pkgutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fairderm.data.images import read_image
from fairderm.data.preprocessing import Preprocessing
from fairderm.data.store import Store
from fairderm.errors import InputError
from fairderm.inference.abstention import OK
from fairderm.inference.class_order import order_classes
from fairderm.inference.decision import Decision, build_prediction_table
from fairderm.inference.settings import PredictionSettings
from fairderm.inference.training_set import TrainingSet
from fairderm.report.model.account import ModelDescription
lazy from fairderm.release.testing import describe_predictor

if TYPE_CHECKING:
    from fairderm.inference.predictor import Predictor

type ModelFunction = Callable[[list[np.ndarray]], Any]
FUNCTION_BATCH_SIZE = 16


class EvaluatedModel(ABC):
    """What `evaluate` needs of a model."""

    name: str
    classes: list[str]
    decision: Decision
    batch_size: int
    image_size = 128
    """The side that images are decoded to."""
    preprocessing: Preprocessing | None = None
    training_set: TrainingSet | None = None
    phantom = False

    def __init__(self) -> None:
        self.diagnoses: dict[str, str | None] = {}

    @abstractmethod
    def predict_rows(
        self, store: Store, rows: np.ndarray, get_path: Callable[[int], Path]
    ) -> pd.DataFrame:
        """Return `prediction`, `p_CLASS` and `status` for at most `batch_size` rows of `store`."""

    @abstractmethod
    def predict_arrays(self, images: list[np.ndarray]) -> np.ndarray:
        """Return N x classes probabilities for N uint8 RGB `images` of any size."""

    @abstractmethod
    def describe_model(self) -> ModelDescription:
        """Return what the model's page says of it."""

    def embed_rows(self, store: Store, rows: np.ndarray) -> list[np.ndarray]:
        """Return the model's own N x D embedding of `rows` in a list; empty without one."""
        return []


class PredictorModel(EvaluatedModel):
    """A run, a registered model, or an imported checkpoint."""

    batch_size = 128

    def __init__(self, predictor: Predictor, name: str = "model") -> None:
        super().__init__()
        self.predictor, self.name = predictor, name
        self.classes, self.decision = predictor.classes, predictor.decision
        self.image_size, self.preprocessing = predictor.run.image_size, predictor.run.preprocessing
        self.training_set, self.phantom = predictor.training_set, predictor.phantom
        self.diagnoses = predictor.run.description["notes"].get("diagnoses", {})

    def predict_rows(
        self, store: Store, rows: np.ndarray, get_path: Callable[[int], Path]
    ) -> pd.DataFrame:
        return self.predictor.predict_pixels(store.images[rows], store.table["aspect"][rows])

    def predict_arrays(self, images: list[np.ndarray]) -> np.ndarray:
        return self.predictor.predict_arrays(images)

    def describe_model(self) -> ModelDescription:
        return describe_predictor(self.predictor, self.name)

    def embed_rows(self, store: Store, rows: np.ndarray) -> list[np.ndarray]:
        batches = np.array_split(rows, range(self.batch_size, len(rows), self.batch_size))
        return [np.concatenate([self.predictor.embed_pixels(store.images[b]) for b in batches])]


class FunctionModel(EvaluatedModel):
    """A function from a list of H x W x 3 uint8 RGB arrays to N x C probabilities.

    Args:
        function: The function.
        classes: The name of each of its C outputs.
        positive: Of two classes, the positive one. See `order_classes` for the default.
        threshold: With two classes, the probability from which the prediction is positive.
        sensitivity: Refused with an explanation, since a function has no held-out scores.
    """

    batch_size = FUNCTION_BATCH_SIZE

    def __init__(
        self,
        function: ModelFunction,
        classes: Sequence[str],
        positive: str | None = None,
        threshold: float | None = None,
        sensitivity: float | None = None,
    ) -> None:
        super().__init__()
        self.function, self.name = function, getattr(function, "__name__", type(function).__name__)
        self._order = order_classes(list(classes), positive)
        self.classes = [classes[index] for index in self._order]
        settings = PredictionSettings().with_operating_point(threshold, sensitivity, len(classes))
        self.decision = settings.decision

    def predict_rows(
        self, store: Store, rows: np.ndarray, get_path: Callable[[int], Path]
    ) -> pd.DataFrame:
        probabilities = self.predict_arrays([read_image(get_path(row)) for row in rows])
        return build_prediction_table(probabilities, self.decision, self.classes).assign(status=OK)

    def predict_arrays(self, images: list[np.ndarray]) -> np.ndarray:
        batches = [images[i : i + self.batch_size] for i in range(0, len(images), self.batch_size)]
        return np.concatenate([self._call_function(batch) for batch in batches])[:, self._order]

    def describe_model(self) -> ModelDescription:
        return ModelDescription(
            self.name, (self.classes[0], self.classes[1]), threshold=self.decision.threshold
        )

    def _call_function(self, images: list[np.ndarray]) -> np.ndarray:
        try:
            # The function may normalize its input in place.
            result = self.function([image.copy() for image in images])
        except Exception as error:
            raise InputError(
                f"The model function {self.name} raised {type(error).__name__}: {error}. It was "
                f"given a list of {len(images)} uint8 RGB arrays, such as {images[0].shape}."
            ) from error
        try:
            values = np.array(result.tolist() if hasattr(result, "tolist") else result, dtype=float)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The model function {self.name} returned a {type(result).__name__}; expected an "
                "array of probabilities."
            ) from error
        if values.shape != (expected_shape := (len(images), len(self.classes))):
            raise InputError(
                f"The model function {self.name} returned shape {values.shape}; expected "
                f"{expected_shape}: a row for each image, and a column for each of --classes."
            )
        if not np.isfinite(values).all():
            raise InputError(f"The model function {self.name} returned NaN or infinity.")
        if values.min() < 0 or not np.allclose(values.sum(1), 1, atol=0.02):
            raise InputError(
                f"The model function {self.name} returned values from {values.min():.3g} to "
                f"{values.max():.3g}; expected probabilities that add up to 1. Apply a softmax."
            )
        return values


def is_function_reference(model: str) -> bool:
    """Return whether `model` has the form `module:function`, and is no path."""
    parts = model.replace(".py:", ":").split(":")
    is_dotted = all(name.isidentifier() for part in parts for name in part.split("."))
    return len(parts) == 2 and is_dotted and not Path(model).exists()


def import_function(reference: str) -> ModelFunction:
    """Import `module:function`, looking in the working directory first."""
    module_name, function_name = reference.replace(".py:", ":").split(":")
    sys.path.insert(0, str(Path.cwd()))
    try:
        function = pkgutil.resolve_name(f"{module_name}:{function_name}")
    except Exception as error:
        raise InputError(
            f"{reference} could not be imported from {Path.cwd()}: {type(error).__name__}: {error}"
        ) from error
    if not callable(function):
        raise InputError(f"{reference} is a {type(function).__name__}; expected a function.")
    return function
