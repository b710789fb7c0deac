"""The `fair-evaluate` stage."""

from fairderm.pipeline.branches import evaluate_conditions
from fairderm.study.conditions import load_fairness_conditions
from fairderm.study.study import Study


def run_stage(study: Study) -> None:
    """Score and audit each trained or pruned fairness run of `study`."""
    records = study.read_records("fair-train") + study.read_records("prune")
    evaluate_conditions(study, "fair-evaluate", load_fairness_conditions(study), records)
