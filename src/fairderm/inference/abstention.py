"""The status of a prediction: whether the model answers, and why not."""

import numpy as np
import pandas as pd

OK = "ok"
ABSTAIN = "abstain"


def apply_abstentions(
    predictions: pd.DataFrame,
    *,
    low_quality: np.ndarray,
    out_of_distribution: np.ndarray,
    excluded_diagnosis: np.ndarray,
) -> pd.DataFrame:
    """Add the column `status` to N `predictions`, and abstain where it is not `ok`.

    Each keyword is a status with the N rows that it applies to. The first that applies is given.
    """
    status = np.select(
        [low_quality, out_of_distribution, excluded_diagnosis],
        ["low_quality", "out_of_distribution", "excluded_diagnosis"],
        OK,
    )
    return predictions.assign(
        prediction=predictions["prediction"].where(status == OK, ABSTAIN), status=status
    )
