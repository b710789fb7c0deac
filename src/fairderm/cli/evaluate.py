"""`fairderm evaluate`: a model's metrics on a labelled data set, and its page."""

from pathlib import Path
from typing import Annotated

import typer

from fairderm.cli import arguments
from fairderm.cli.operating_point import Sensitivity, Threshold
from fairderm.cli.output_paths import check_not_input
from fairderm.cli.printing import JsonFlag, print_json, print_message
from fairderm.cli.table_options import Encoding
lazy from fairderm.api.evaluation import evaluate
lazy from fairderm.data.tables import write_csv


def evaluate_model(
    model: Annotated[
        str,
        typer.Argument(description="A model directory, an MLflow URI, or module:function."),
    ],
    data: Annotated[
        Path, typer.Argument(description="Labelled images that the model was not trained on.")
    ],
    output_path: Annotated[
        Path | None,
        typer.Option(
            "--out", dir_okay=False, description="The output CSV of predictions, labels and groups."
        ),
    ] = None,
    report_path: Annotated[
        Path | None,
        typer.Option(
            "--report", dir_okay=False, description="Test for shortcuts, and write this HTML page."
        ),
    ] = None,
    class_names: Annotated[
        str | None,
        typer.Option("--classes", description="A function's classes, in order: benign,melanoma."),
    ] = None,
    positive: Annotated[
        str | None, typer.Option(description="The positive class, if it is not evident.")
    ] = None,
    shortcut_images: Annotated[
        int, typer.Option(ge=10, description="The images that each counterfactual test uses.")
    ] = 120,
    attribute_name: Annotated[
        str | None,
        typer.Option(
            "--by", description="The sensitive attribute to audit. Default: sex, age and skin tone."
        ),
    ] = None,
    cut: arguments.Cut = None,
    label_pairs: arguments.Treat = None,
    image_column: arguments.ImageColumn = None,
    label_column: arguments.LabelColumn = None,
    lesion_column: arguments.LesionColumn = None,
    patient_column: arguments.PatientColumn = None,
    sex_column: arguments.SexColumn = None,
    age_column: arguments.AgeColumn = None,
    skin_tone_column: arguments.SkinToneColumn = None,
    encoding: Encoding = None,
    threshold: Threshold = None,
    sensitivity: Sensitivity = None,
    as_json: JsonFlag = False,
) -> None:
    """Score and audit any model on a labelled data set.

    A function maps a list of H x W x 3 uint8 RGB arrays to N x C probabilities.

    Example: fairderm evaluate models:/fairderm-melanoma@candidate clinic/ --report page.html
    """
    for path in filter(None, (output_path, report_path)):
        check_not_input(path, [model, data])
    headers = (image_column, label_column, lesion_column, patient_column)
    result = evaluate(
        model,
        data,
        classes=arguments.parse_names(class_names),
        positive=positive,
        threshold=threshold,
        sensitivity=sensitivity,
        report=report_path,
        shortcut_images=shortcut_images,
        by=attribute_name,
        cut=cut,
        treat=arguments.parse_label_mapping(label_pairs),
        columns=arguments.collect_column_overrides(
            *headers, sex_column, age_column, skin_tone_column
        ),
        encoding=encoding,
    )
    if output_path:
        write_csv(result.predictions, output_path)
    if report_path:
        print_message(f"Wrote {report_path}.")
    if as_json:
        print_json(result.to_dict())
        return
    for name, value in result.metrics.items():
        text = f"{value:.3f}" if isinstance(value, float) else value
        typer.echo(f"{name.replace('_', ' '):<19}{text}".replace(" nan", " undefined"))
    for name, audit in result.audits.items():
        typer.echo(f"\nBy {name}\n\n{audit}")
    if tests := result.image_tests.get("shortcuts"):
        flagged = [f"{test['name']} ({test['effect']:+.2f})" for test in tests if test["flagged"]]
        typer.echo(f"\nReacts to: {', '.join(flagged) or 'none of the changes tested'}")
