"""The `train` stage."""

from typing import Any

from fairderm.pipeline.branches import train_conditions
from fairderm.study.conditions import Condition, load_trap_conditions
from fairderm.study.study import Study


def run_stage(study: Study) -> None:
    """Train each method and run at each bias level of `study`, with the searched values."""
    best_params = {
        (entry["method"], entry["bias"]): entry["params"]
        for entry in study.read_index("search")["chosen"]
    }

    def get_hyperparameters(condition: Condition, method: str) -> dict[str, Any]:
        shared_params = best_params.get((method, study.settings.search.bias), {})
        return best_params.get((method, condition.bias), shared_params)

    train_conditions(study, "train", load_trap_conditions(study), get_hyperparameters)
