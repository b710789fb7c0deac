"""`fairderm predict`: a CSV of predictions for image files."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from fairderm.cli.arguments import ImagePaths, ModelArgument, open_predictor
from fairderm.cli.operating_point import Sensitivity, Threshold
from fairderm.cli.output_paths import check_not_input
from fairderm.cli.printing import print_message
lazy from fairderm.data.images import find_images
lazy from fairderm.data.tables import write_csv


def predict_images(
    model: ModelArgument,
    paths: ImagePaths,
    output_path: Annotated[
        Path, typer.Option("--out", dir_okay=False, description="The output CSV.")
    ],
    threshold: Threshold = None,
    sensitivity: Sensitivity = None,
) -> None:
    """Write each image's predicted class and probabilities.

    The probabilities are calibrated, and the class uses the model's stored threshold. Unless
    `status` is ok, the prediction is abstain.

    Example: fairderm predict models:/fairderm-melanoma@candidate photos/ --out predictions.csv
    """
    image_paths = find_images(paths)
    check_not_input(output_path, [model, *paths, *image_paths])
    predictor = open_predictor(model)
    predictor.set_operating_point(threshold=threshold, sensitivity=sensitivity)
    predictions = predictor.predict(image_paths)
    predictions.insert(0, "image", _build_image_ids(image_paths))
    write_csv(predictions, output_path)
    print_message(f"Wrote {len(predictions)} predictions to {output_path}.")
    for status, count in predictions["status"].value_counts().drop("ok", errors="ignore").items():
        print_message(f"The model abstains on {count}: {status}.")


def _build_image_ids(image_paths: list[Path]) -> list[str]:
    """Return each file's stem, or its full path if the stem is not unique."""
    stem_counts = Counter(path.stem for path in image_paths)
    return [path.stem if stem_counts[path.stem] == 1 else path.as_posix() for path in image_paths]
