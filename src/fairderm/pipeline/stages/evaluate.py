"""The `evaluate` stage."""

import logging

from fairderm.pipeline.branches import evaluate_conditions
from fairderm.study.cohorts import build_trap_cohort
from fairderm.study.conditions import load_trap_conditions
from fairderm.study.study import Study
from fairderm.study.views import build_external_sets, get_comparable_rows

log = logging.getLogger(__name__)


def run_stage(study: Study) -> None:
    """Score each trap run of `study` on its validation, test and external sets, in each view."""
    conditions, records = load_trap_conditions(study), study.read_records("train")
    if not (conditions and records):
        study.write_index("evaluate", notes=[])
        return
    external_cohorts = [build_trap_cohort(study, name) for name in study.settings.outside]
    notes = []
    for cohort in (conditions[0].cohort, *external_cohorts):
        if unmasked_count := len(cohort.table) - len(get_comparable_rows(study, cohort)):
            notes.append(
                f"{unmasked_count} images of {cohort.data_name} have no mask, and neither view "
                "scores them."
            )
            log.warning(notes[-1])
    external_sets = [
        scored_set
        for cohort in external_cohorts
        for scored_set in build_external_sets(study, cohort)
    ]
    evaluate_conditions(study, "evaluate", conditions, records, external_sets, notes=notes)
