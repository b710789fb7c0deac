"""The release model's images: a locked test set, and cross-validation folds over the rest."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedGroupKFold

from fairderm.config.settings import MAIN, TaskSettings
from fairderm.study.cohorts import build_group_table, load_data_table, select_columns
from fairderm.study.split_files import assign_locked_test
from fairderm.study.study import Study

EXCLUDED = -1
"""The `label` of a diagnosis that the task excludes."""
TEST_FOLD = -1
MIN_DIAGNOSIS_IMAGES = 20
"""A rarer diagnosis shares one output with the other rare diagnoses of its class."""
MIN_CLASS_CLUSTERS = 5
HOLDOUT_PARTS = 5


class TooFewImagesError(Exception):
    """The data cannot support a release model. The message says why."""


@dataclass(frozen=True)
class ReleaseData:
    """All labelled images of the main data set. Each frame is indexed by store row."""

    classes: tuple[str, str]
    diagnoses: dict[str, str | None]
    """The class of each diagnosis in the data. None is excluded from the task."""
    table: pd.DataFrame
    """`image`, `diagnosis`, `cluster`, `label` (a class index or `EXCLUDED`), `output` (the
    network output that the image trains), and `fold` (`TEST_FOLD` in the locked test set)."""
    output_classes: list[int | None]
    """The class index of each network output."""
    fold_count: int
    """Folds 0 to `fold_count` - 1 are held out in turn."""
    confounders: pd.DataFrame
    groups: pd.DataFrame

    @property
    def development_rows(self) -> pd.Index:
        """The rows outside the locked test set."""
        return self.table.index[self.table["fold"] != TEST_FOLD]

    @property
    def test_rows(self) -> pd.Index:
        """The rows of the locked test set."""
        return self.table.index[self.table["fold"] == TEST_FOLD]

    def split_fold(self, fold: int) -> tuple[pd.Index, pd.Index]:
        """Return the training rows and the held-out rows of `fold`."""
        rows = self.development_rows
        is_held_out = self.table.loc[rows, "fold"] == fold
        return rows[~is_held_out], rows[is_held_out]


def load_release_data(study: Study) -> ReleaseData:
    """Select the task's images, lock the test set, and divide the rest into folds by cluster.

    Raises:
        TooFewImagesError: A class has too few clusters to cross-validate, or none to test on.
    """
    settings, source = study.settings, load_data_table(study, MAIN)
    task, classes = settings.task, (settings.task.negative_name, settings.task.name)
    source = source[source["label"].isin(task.positive + task.negative + task.left_out)]
    table = source[["image", "cluster"]].assign(
        diagnosis=source["label"], label=source["label"].map(_map_labels(task)).astype(np.int64)
    )
    is_test = assign_locked_test(study, settings.release.test_share).loc[table.index]
    development = table[~is_test]
    for label, name in enumerate(classes):
        cluster_count = development.loc[development["label"] == label, "cluster"].nunique()
        if cluster_count < MIN_CLASS_CLUSTERS:
            raise TooFewImagesError(
                f"Class {name!r} has {cluster_count} lesion(s) or patient(s) outside the test set; "
                f"expected at least {MIN_CLASS_CLUSTERS}. Add images."
            )
    if not (table.loc[is_test, "label"] != EXCLUDED).any():
        raise TooFewImagesError("The locked test set is empty. Increase release.test_share.")

    table["fold"] = TEST_FOLD
    table.loc[~is_test, "fold"] = _assign_folds(development, settings.release.folds, settings.seed)
    table["output"], output_classes = _assign_outputs(table, development)
    return ReleaseData(
        classes=classes,
        diagnoses={
            diagnosis: None if label == EXCLUDED else classes[label]
            for diagnosis, label in _map_labels(task).items()
            if (table["diagnosis"] == diagnosis).any()
        },
        table=table,
        output_classes=output_classes,
        fold_count=min(settings.release.folds, table["fold"].max() + 1),
        confounders=select_columns(source, settings.trap.attributes, "trap.attributes"),
        groups=build_group_table(source, settings.sensitive),
    )


def _map_labels(task: TaskSettings) -> dict[str, int]:
    return (
        dict.fromkeys(task.positive, 1)
        | dict.fromkeys(task.negative, 0)
        | dict.fromkeys(task.left_out, EXCLUDED)
    )


def _assign_folds(table: pd.DataFrame, fold_count: int, seed: int) -> np.ndarray:
    part_count = min(fold_count if fold_count > 1 else HOLDOUT_PARTS, table["cluster"].nunique())
    splitter = StratifiedGroupKFold(part_count, shuffle=True, random_state=seed)
    folds = np.empty(len(table), np.int64)
    with warnings.catch_warnings(action="ignore"):  # Excluded diagnoses may be rarer than folds.
        for fold, (_, rows) in enumerate(splitter.split(table, table["label"], table["cluster"])):
            folds[rows] = fold
    return folds


def _assign_outputs(
    table: pd.DataFrame, development: pd.DataFrame
) -> tuple[pd.Series, list[int | None]]:
    """Give each common diagnosis of `development` an output. A test row may have none: -1."""
    counts = development["diagnosis"].value_counts()
    is_common = table["diagnosis"].isin(counts.index[counts >= MIN_DIAGNOSIS_IMAGES])
    keys = pd.MultiIndex.from_arrays([table["label"], table["diagnosis"].where(is_common, "")])
    outputs = keys[table.index.isin(development.index)].unique().sort_values()
    output_classes = [None if label == EXCLUDED else int(label) for label, _ in outputs]
    return pd.Series(outputs.get_indexer(keys).astype(np.int64), table.index), output_classes
