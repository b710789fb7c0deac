"""Scoring the release model once on the locked test set, exactly as it is served."""

from typing import Any

import pandas as pd

from fairderm.config.settings import MAIN
from fairderm.inference.predictor import CHUNK_SIZE, Predictor
from fairderm.release.data import ReleaseData
from fairderm.report.model.account import ModelDescription
from fairderm.study.study import Study
from fairderm.vision.inputs import Inputs

OPERATING_SENSITIVITIES = (0.8, 0.85, 0.9, 0.95, 0.98)


def predict_test_set(
    study: Study, data: ReleaseData, predictor: Predictor, inputs: Inputs
) -> pd.DataFrame:
    """Return `image`, `diagnosis`, `label`, `cluster` and the prediction of each test image."""
    images, rows = study.load_store(MAIN).images, data.test_rows.to_numpy()
    chunks = [rows[start : start + CHUNK_SIZE] for start in range(0, len(rows), CHUNK_SIZE)]
    predictions = pd.concat(
        predictor.predict_inputs(inputs, chunk, images[chunk]).set_index(chunk) for chunk in chunks
    )
    table = data.table.loc[rows, ["image", "diagnosis", "label", "cluster"]]
    return table.assign(label=table["diagnosis"].map(data.diagnoses)).join(predictions)


def describe_predictor(predictor: Predictor, name: str, **fields: Any) -> ModelDescription:
    """Describe a two-class `predictor` for its page. `fields` override the derived ones."""
    settings, run = predictor.settings, predictor.run
    notes, architecture = run.description["notes"], run.architecture
    targets = OPERATING_SENSITIVITIES if settings.positive_scores else ()
    derived = {
        "classes": tuple(predictor.classes),
        "diagnoses": notes.get("diagnoses", {}),
        "threshold": settings.decision.threshold,
        "target_sensitivity": settings.sensitivity,
        "operating_points": {
            target: settings.with_operating_point(None, target).decision.threshold
            for target in targets
        },
        "method": run.description["method"],
        "architecture": f"{architecture.backbone}{', frozen' * architecture.frozen}, "
        f"{architecture.size} px",
        "data": {key: notes.get(key) for key in ("name", "licence", "phantom")}
        | {"training_images": run.description.get("images", {}).get("train")},
    }
    return ModelDescription(name=name, **derived | fields)
