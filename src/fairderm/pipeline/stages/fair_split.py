"""The `fair-split` stage."""

import logging
from typing import Any

from fairderm.config.settings import MAIN
from fairderm.study.cohorts import get_task_name
from fairderm.study.conditions import Condition, build_fairness_condition
from fairderm.study.split_files import StableSplit, delete_split_files
from fairderm.study.study import Study

log = logging.getLogger(__name__)


def run_stage(study: Study) -> None:
    """Write a cluster-disjoint split for each fairness task and run of `study`."""
    settings, tasks, notes = study.settings, {}, []
    delete_split_files(study, "fair-split")
    for task in settings.fairness.tasks if settings.fairness.enabled else ():
        name = get_task_name(task)
        if task.data not in (MAIN, *settings.other_data):
            notes.append(f"{name} is skipped: other_data has no {task.data}.")
        elif condition := build_fairness_condition(study, task):
            tasks[name] = _split_condition(condition)
        else:
            notes.append(f"{name} is skipped: the data does not have two groups by {task.by}.")
    for note in notes:
        log.warning(note)
    study.write_index("fair-split", tasks=tasks, notes=notes)


def _split_condition(condition: Condition) -> dict[str, Any]:
    """Write the splits of `condition`, and return its entry in the index."""
    study, cohort = condition.study, condition.cohort
    seed, shares = study.settings.seed, study.settings.fairness.shares
    stable_split = StableSplit(study, condition.split_path, cohort.data_name, seed, shares)
    digest = condition.write_splits(
        stable_split.compute_splits(
            cohort.table["label"], condition.run_count, has_fixed_test=False
        )
    )
    stable_split.record_assignments()
    return {
        "attribute": condition.attribute,
        "data": cohort.data_name,
        "classes": cohort.classes,
        "groups": cohort.groups[condition.attribute].value_counts().sort_index().to_dict(),
        "without_group": len(study.load_store(cohort.data_name).table) - len(cohort.table),
        "digest": digest,
    }
