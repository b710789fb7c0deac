import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from fairderm.report.model.account import ModelDescription, build_account

CLASS_BY_DIAGNOSIS = {"melanoma": "melanoma", "nevus": "benign", "keratosis": "benign", "bcc": None}
THRESHOLD = 0.15


@pytest.fixture(scope="module")
def inputs():
    """A model that relies on the ruler, and has a lower specificity from age 55."""
    rng, image_count = np.random.default_rng(1), 1200
    diagnoses = pd.Series(
        rng.choice(list(CLASS_BY_DIAGNOSIS), image_count, p=[0.25, 0.5, 0.15, 0.1])
    )
    is_positive = diagnoses == "melanoma"
    groups = pd.DataFrame(
        {
            "sex": rng.choice(["female", "male", None], image_count, p=[0.5, 0.45, 0.05]),
            "age": rng.choice(["under 55", "55 and over"], image_count),
        }
    )
    confounders = pd.DataFrame(
        {
            "ruler": rng.random(image_count) < 0.2 + 0.3 * is_positive,
            "hair": rng.random(image_count),
        }
    )
    is_older_negative = (groups["age"] == "55 and over") & ~is_positive
    log_odds = 4 * is_positive + 1.5 * is_older_negative + 2 * confounders["ruler"] - 4
    probabilities = expit(log_odds + 1.8 * rng.normal(size=image_count))
    statuses = rng.choice(["ok", "low_quality"], image_count, p=[0.95, 0.05])
    classes = np.where(probabilities >= THRESHOLD, "melanoma", "benign")
    predictions = pd.DataFrame(
        {
            "diagnosis": diagnoses,
            "label": diagnoses.map(CLASS_BY_DIAGNOSIS),
            "cluster": np.arange(image_count) // 2,
            "status": statuses,
            "prediction": np.where(statuses == "ok", classes, "abstain"),
            "p_melanoma": probabilities,
        }
    )
    description = ModelDescription(
        name="fairderm-melanoma",
        classes=("benign", "melanoma"),
        diagnoses=CLASS_BY_DIAGNOSIS,
        threshold=THRESHOLD,
        target_sensitivity=0.9,
        operating_points={0.8: 0.3, 0.9: THRESHOLD, 0.95: 0.05},
        method="erm",
        reason="No remedy is better by more than noise.",
        candidates=[{"name": "erm", "auc": 0.876, "selected": True, "note": ""}],
        data={"name": "example", "licence": "CC0", "phantom": False, "training_images": 4800},
    )
    return {
        "description": description,
        "predictions": predictions,
        "groups": groups,
        "confounders": confounders,
    }


@pytest.fixture(scope="module")
def account(inputs):
    return build_account(**inputs)
