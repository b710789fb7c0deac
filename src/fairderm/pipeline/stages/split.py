"""The `split` stage."""

import logging
from typing import Any

import numpy as np

from fairderm.splits.published import compute_lesion_overlap, read_published_split
from fairderm.splits.trap import correlations, trap_split
from fairderm.study.cohorts import Cohort, build_trap_cohort
from fairderm.study.conditions import Condition, build_trap_condition
from fairderm.study.split_files import SET_NAMES, StableSplit, delete_split_files
from fairderm.study.study import Study

log = logging.getLogger(__name__)


def run_stage(study: Study) -> None:
    """Write the trap sets of each bias level and run of `study`, and their correlations."""
    delete_split_files(study, "split")
    if not study.settings.trap.enabled:
        study.write_index("split", levels=[], attributes=[], notes=[])
        return

    cohort = build_trap_cohort(study)
    biases = [0] if cohort.confounders.empty else sorted(study.settings.trap.biases)
    levels = [_split_condition(build_trap_condition(study, cohort, bias), bias) for bias in biases]
    notes = _list_exclusions(study, cohort)
    for note in notes:
        log.warning(note)
    study.write_index("split", levels=levels, attributes=list(cohort.confounders), notes=notes)


def _list_exclusions(study: Study, cohort: Cohort) -> list[str]:
    """Describe the configured confounders and task images that `cohort` does not contain."""
    task, trap, notes = study.settings.task, study.settings.trap, []
    if cohort.confounders.empty:
        notes.append("The data has no artifact labels or confounders, so only bias 0 is run.")
    elif empty_names := [name for name in trap.attributes if name not in cohort.confounders]:
        notes.append(
            f"The trap leaves out {', '.join(empty_names)}, which no image has a value for."
        )
    labels = study.load_store(cohort.data_name).table["label"]
    if unscored_count := labels.isin(task.positive + task.negative).sum() - len(cohort.table):
        notes.append(
            f"The trap sets leave out {unscored_count} images that have no artifact scores."
        )
    return notes


def _split_condition(condition: Condition, bias: float) -> dict[str, Any]:
    """Write the splits of `condition`, and return its index entry, which describes run 1."""
    study, cohort, search = condition.study, condition.cohort, condition.study.settings.search
    run_count = max(condition.run_count, 0 if search.sampler == "none" else search.runs)
    if bias == 0 and not study.get_input_path("splits"):
        seed, shares = study.settings.seed, study.settings.trap.shares
        stable_split = StableSplit(study, condition.split_path, cohort.data_name, seed, shares)
        splits = stable_split.compute_splits(cohort.table["label"], run_count, has_fixed_test=True)
        digest = condition.write_splits(splits)
        stable_split.record_assignments()
    else:
        splits = {run: _compute_split(study, cohort, bias, run) for run in range(1, run_count + 1)}
        digest = condition.write_splits(splits)
    first_split = condition.read_split(1).to_numpy()
    correlation_table = correlations(cohort.table["label"], cohort.confounders, first_split)
    return {
        "bias": bias,
        "digest": digest,
        "images": {set_name: (first_split == set_name).sum() for set_name in SET_NAMES},
        "lesion_overlap": compute_lesion_overlap(first_split, cohort.table["cluster"].to_numpy()),
        "correlations": correlation_table.to_dict("records"),
    }


def _compute_split(study: Study, cohort: Cohort, bias: float, run: int) -> np.ndarray:
    if published_path := study.get_input_path("splits"):
        return read_published_split(published_path, cohort.table["image"], bias, run)
    return trap_split(
        labels=cohort.table["label"],
        attributes=cohort.confounders,
        clusters=cohort.table["cluster"],
        bias=bias,
        seed=study.settings.seed,
        run=run,
        shares=study.settings.trap.shares,
    )
