"""The sets and views that a run is scored on."""

from collections.abc import Sequence

import pandas as pd

from fairderm.config.settings import MAIN
from fairderm.evaluation.scoring import ScoredSet
from fairderm.study.cohorts import Cohort
from fairderm.study.conditions import Condition
from fairderm.study.sources import NOISECROP, PLAIN, get_input_array, get_masks_path
from fairderm.study.specs import build_architecture, build_samples
from fairderm.study.study import Study
from fairderm.training.criterion import compute_sample_weights
from fairderm.training.spec import InputArray


def list_views(study: Study, data_name: str) -> list[str]:
    """Return the views that trap runs are scored in on the data set `data_name`.

    NoiseCrop requires masks in that data set, and in the main one, on which it is calibrated.
    """
    counts = study.read_index("masks")["data"]
    has_masks = all(counts[name]["given"] + counts[name]["inferred"] for name in (MAIN, data_name))
    return [PLAIN, NOISECROP] if has_masks and study.settings.evaluate.noisecrop else [PLAIN]


def get_comparable_rows(study: Study, cohort: Cohort) -> pd.Index:
    """Return the rows of `cohort` that every view can score, so that views are comparable."""
    if NOISECROP not in list_views(study, cohort.data_name):
        return cohort.table.index
    path = get_masks_path(study, cohort.data_name).with_suffix(".parquet")
    mask_origins = pd.read_parquet(path)["origin"]
    return cohort.table.index.intersection(mask_origins.index[mask_origins != "none"])


def build_scored_sets(
    cohort: Cohort,
    split: pd.Series,
    inputs: InputArray,
    *,
    view: str = PLAIN,
    allowed_rows: pd.Index | None = None,
    is_trap: bool = False,
) -> list[ScoredSet]:
    """Return the validation and test sets of a split in one view.

    Args:
        cohort: The task's images.
        split: `train`, `val` or `test`, indexed by store row.
        inputs: The network's input array in `view`.
        view: `plain` or `noisecrop`. Only `plain` sets are audited.
        allowed_rows: The store rows to score. By default all.
        is_trap: Whether to measure the confounders' influence, and audit only the test set.
    """
    training, scored_sets = build_samples(cohort, split.index[split == "train"]), []
    for set_name in ("val", "test"):
        rows = split.index[split == set_name]
        rows = rows if allowed_rows is None else rows.intersection(allowed_rows)
        table = cohort.table.loc[rows]
        if set_name == "val":
            validation = build_samples(cohort, rows)
            weights = compute_sample_weights(training, validation, len(cohort.classes))
            table = table.assign(weight=weights.round(9))
        is_audited = view == PLAIN and (set_name == "test" or not is_trap)
        groups = cohort.groups.loc[rows] if is_audited else pd.DataFrame()
        confounders = cohort.confounders.loc[rows] if is_trap and view == PLAIN else pd.DataFrame()
        scored_sets.append(ScoredSet(set_name, view, inputs, table, groups, confounders))
    return scored_sets


def build_condition_sets(
    condition: Condition, run: int, external_sets: Sequence[ScoredSet] = ()
) -> tuple[ScoredSet, ...]:
    """Return all sets that a run is scored on, ordered by view.

    Args:
        condition: The run's condition. A fairness task is scored in the plain view only.
        run: The run number.
        external_sets: External test sets. Each follows the test set of its view.
    """
    study, cohort, split = condition.study, condition.cohort, condition.read_split(run)
    architecture, is_trap = build_architecture(study, condition.model), condition.branch == "trap"
    allowed_rows = get_comparable_rows(study, cohort) if is_trap else None
    scored_sets = []
    for view in list_views(study, cohort.data_name) if is_trap else [PLAIN]:
        inputs = get_input_array(study, architecture, cohort.data_name, view)
        scored_sets += build_scored_sets(
            cohort, split, inputs, view=view, allowed_rows=allowed_rows, is_trap=is_trap
        )
        scored_sets += [external_set for external_set in external_sets if external_set.view == view]
    return tuple(scored_sets)


def build_external_sets(study: Study, cohort: Cohort) -> list[ScoredSet]:
    """Return `cohort`, an external test set of the trap runs, in each of its views."""
    name, architecture = cohort.data_name, build_architecture(study, study.settings.model)
    table = cohort.table.loc[get_comparable_rows(study, cohort)]
    return [
        ScoredSet(name, view, get_input_array(study, architecture, name, view), table)
        for view in list_views(study, name)
    ]
