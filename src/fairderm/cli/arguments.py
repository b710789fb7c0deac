"""Declarations and parsers of the arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from fairderm.cli.printing import print_message
from fairderm.errors import InputError
lazy from fairderm.api.models import open_model
lazy from fairderm.inference.predictor import Predictor


def _declare_column_option(role: str, content: str) -> typer.models.OptionInfo:
    return typer.Option(
        f"--{role}-column",
        description=f"The column of {content}, if it is not detected, or none to turn it off.",
    )


ModelArgument = Annotated[
    str,
    typer.Argument(
        description="A run directory, or an MLflow URI such as models:/fairderm-melanoma@candidate."
    ),
]
ImagePaths = Annotated[
    list[Path], typer.Argument(description="Image files, or directories of images.")
]
TableArgument = Annotated[
    Path, typer.Argument(description="A CSV or Excel table with one row per image.")
]
ImageColumn = Annotated[str | None, _declare_column_option("image", "file names")]
LabelColumn = Annotated[str | None, _declare_column_option("label", "diagnoses")]
LesionColumn = Annotated[str | None, _declare_column_option("lesion", "lesion ids")]
PatientColumn = Annotated[str | None, _declare_column_option("patient", "patient ids")]
SexColumn = Annotated[str | None, _declare_column_option("sex", "sexes")]
AgeColumn = Annotated[str | None, _declare_column_option("age", "ages in years")]
SkinToneColumn = Annotated[str | None, _declare_column_option("skin-tone", "Fitzpatrick types")]
Cut = Annotated[
    float | None,
    typer.Option(
        "--cut",
        description="Form two groups from a numeric column: below this value, and the rest.",
    ),
]
Treat = Annotated[
    list[str] | None,
    typer.Option(
        "--treat",
        description="DIAGNOSIS=CLASS maps a diagnosis to a class of the model, and DIAGNOSIS=- "
        "excludes it. Repeatable.",
    ),
]


def open_predictor(model: str) -> Predictor:
    """Open `model`, a run directory or MLflow URI, and warn if it was trained on phantoms."""
    predictor = open_model(model)
    if predictor.phantom:
        print_message(
            "This model was trained on synthetic phantoms. Its output is not valid for real skin."
        )
    return predictor


def collect_column_overrides(
    image: str | None,
    label: str | None,
    lesion: str | None,
    patient: str | None,
    sex: str | None = None,
    age: str | None = None,
    skin_tone: str | None = None,
) -> dict[str, str]:
    """Return {role: header} for each `--ROLE-column` option that is set."""
    headers = {
        "image": image,
        "label": label,
        "lesion": lesion,
        "patient": patient,
        "sex": sex,
        "age": age,
        "skin_tone": skin_tone,
    }
    return {role: header for role, header in headers.items() if header}


def parse_label_mapping(pairs: list[str] | None) -> dict[str, str]:
    """Parse the `--treat` values in `pairs` into {diagnosis: class}.

    Raises:
        InputError: A value contains no `=`.
    """
    label_mapping = {}
    for pair in pairs or ():
        diagnosis, separator, class_name = pair.rpartition("=")
        if not separator:
            raise InputError(
                f"--treat is {pair!r}; expected DIAGNOSIS=CLASS, such as 'blue nevus=benign'."
            )
        label_mapping[diagnosis.strip()] = class_name.strip()
    return label_mapping


def parse_names(text: str | None) -> list[str]:
    """Split `text` at commas into stripped, non-empty names."""
    return [name.strip() for name in (text or "").split(",") if name.strip()]
