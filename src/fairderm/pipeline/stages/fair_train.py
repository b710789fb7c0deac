"""The `fair-train` stage."""

from fairderm.pipeline.branches import train_conditions
from fairderm.study.conditions import load_fairness_conditions
from fairderm.study.study import Study


def run_stage(study: Study) -> None:
    """Train each method and run of each fairness task of `study`."""
    train_conditions(study, "fair-train", load_fairness_conditions(study))
