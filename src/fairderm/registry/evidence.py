"""What the promotion gates know of one model version. Each part is computed on first use."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow.entities.model_registry import ModelVersion

from fairderm.errors import InputError
from fairderm.evaluation.results import read_predictions
from fairderm.registry.model_files import get_model_directory
from fairderm.registry.packaging import find_predictor_directory
from fairderm.registry.registry import Registry
from fairderm.registry.sources import find_release_source
from fairderm.registry.tags import CONTENT_TAG
from fairderm.registry.versions import fetch_model
from fairderm.storage import read_json
from fairderm.study.release_files import ACCOUNT_FILE, PREDICTIONS_FILE
from fairderm.study.selection import Selection
from fairderm.tracking.mirror import list_current_records
lazy from fairderm.inference.predictor import Predictor
lazy from fairderm.registry.documents import build_run_account
lazy from fairderm.registry.scoring import get_data_name, predict_rows


class VersionEvidence:
    """The files and test results of `version` in `registry`."""

    def __init__(self, registry: Registry, version: ModelVersion) -> None:
        self.version, self.study, self._tracking = version, registry.study, registry.tracking
        self._content = version.tags[CONTENT_TAG]
        self._record = registry.get_model(version.name).versions[self._content].record
        self._view = version.tags.get("view", "plain")

    @cached_property
    def directory(self) -> Path:
        """The packaged model: the study's copy, or else the store's."""
        directory = get_model_directory(self.study, self._content)
        return directory if directory.exists() else fetch_model(self._tracking, self.version)

    @cached_property
    def predictor(self) -> Predictor:
        """The model as it is served. Raises `InputError` if its files are missing."""
        directory = find_predictor_directory(self.directory)
        if directory is None:
            raise InputError(
                f"Version {self.version.version} of {self.version.name} has no model files, which "
                "the promotion gates need. Run `dvc pull && fairderm sync`, or pass --force."
            )
        return Predictor(directory, device=self.study.settings.compute.device)

    @cached_property
    def data_name(self) -> str:
        """The study's data set for the model's task."""
        return get_data_name(self.study, self._record)

    @cached_property
    def account(self) -> dict[str, Any] | None:
        """`build_account` on its own test set. None if multi-class, or that set is unknown."""
        if (self.directory / ACCOUNT_FILE).exists():
            return read_json(self.directory / ACCOUNT_FILE)
        if self._record and self._has_evaluation and len(self.predictor.classes) == 2:
            selection = Selection(self._record, "", noisecrop=self._view == "noisecrop")
            return build_run_account(self.study, selection, self.predictor)
        return None

    def find_unseen_rows(self, data_name: str) -> pd.Index:
        """Return the rows of the data set `data_name` whose cluster the model was not fitted on."""
        store = self.study.load_store(data_name)
        table, training_set = store.table, self.predictor.training_set
        if training_set is None:
            # A model of release 0.1 does not list its training images. Its test set is safe.
            return table.index[table["image"].isin(self._stored_predictions.index)]
        fitted_clusters = table["cluster"][training_set.contains(store)]
        return table.index[~table["cluster"].isin(fitted_clusters)]

    def predict_probabilities(self, data_name: str, rows: pd.Index) -> np.ndarray:
        """Return N x classes probabilities for N `rows` of the data set `data_name`."""
        columns = [f"p_{name}" for name in self.predictor.classes]
        images = self.study.load_store(data_name).table.loc[rows, "image"]
        table = (
            self._stored_predictions.reindex(images, columns=columns).set_index(rows).astype(float)
        )
        if len(missing_rows := rows[table.isna().any(axis=1)]):
            predictions = predict_rows(self.study, self.predictor, data_name, missing_rows)
            table.loc[missing_rows] = predictions[columns]
        return table.to_numpy()

    @property
    def _has_evaluation(self) -> bool:
        record = self._record
        return bool(
            record and record.evaluation and self.study.get_evaluation_directory(record).exists()
        )

    @cached_property
    def _stored_predictions(self) -> pd.DataFrame:
        """The test predictions by image name. Empty if the images may have changed since."""
        table, record = pd.DataFrame(columns=["image"]), self._record
        release = find_release_source(self.study)
        if release and release.content == self._content:
            table = pd.read_csv(release.directory / PREDICTIONS_FILE, dtype={"image": str})
        elif (
            record
            and self._has_evaluation
            and (self.predictor.training_set is None or record in list_current_records(self.study))
        ):
            table = read_predictions(
                self.study.get_evaluation_directory(record), "test", self._view
            )
        return table.drop_duplicates("image", keep=False).set_index("image")
