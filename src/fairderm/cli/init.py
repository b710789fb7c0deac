"""`fairderm init`: creation of a study."""

from pathlib import Path
from typing import Annotated

import typer

from fairderm.cli import arguments
from fairderm.cli.table_options import Encoding
lazy from fairderm.scaffold.creation import check_directory_available, write_study
lazy from fairderm.scaffold.overview import describe_outputs
lazy from fairderm.scaffold.planning import StudyRequest, plan_study


def _declare_path_option(description: str) -> typer.models.OptionInfo:
    return typer.Option(exists=True, resolve_path=True, description=description)


def create_study(
    directory: Annotated[Path, typer.Argument(description="The new study's directory.")],
    profile: Annotated[
        str | None,
        typer.Option(description="demo, cpu, gpu or paper. Default: cpu with --data, else demo."),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(
            resolve_path=True,
            description="A public data set, one subdirectory per class, or images with a table.",
        ),
    ] = None,
    masks: Annotated[
        Path | None, _declare_path_option("A directory of lesion masks, for some or all images.")
    ] = None,
    artifacts: Annotated[
        Path | None, _declare_path_option("A table of artifact labels or scores.")
    ] = None,
    external_paths: Annotated[
        list[Path] | None,
        typer.Option("--ood", resolve_path=True, description="An external test set. Repeatable."),
    ] = None,
    splits: Annotated[
        Path | None, _declare_path_option("The published trap sets, to use unchanged.")
    ] = None,
    reuse: Annotated[
        Path | None,
        _declare_path_option("A study whose models and cached features to reuse."),
    ] = None,
    positive: Annotated[
        list[str] | None,
        typer.Option(
            description="A positive class. Repeatable. Default: by name, such as melanoma."
        ),
    ] = None,
    negative: Annotated[
        list[str] | None,
        typer.Option(
            description="A negative class, or `rest`. Repeatable. Unlisted classes are excluded."
        ),
    ] = None,
    task_name: Annotated[
        str | None,
        typer.Option("--name", description="The task's name. Its model is fairderm-NAME."),
    ] = None,
    confounders: Annotated[
        list[str] | None,
        typer.Option(description="Comma-separated confounder columns for the trap sets."),
    ] = None,
    sensitive: Annotated[
        list[str] | None,
        typer.Option(
            description="Comma-separated sensitive attributes, besides sex, age and skin tone."
        ),
    ] = None,
    image_column: arguments.ImageColumn = None,
    label_column: arguments.LabelColumn = None,
    lesion_column: arguments.LesionColumn = None,
    patient_column: arguments.PatientColumn = None,
    sex_column: arguments.SexColumn = None,
    age_column: arguments.AgeColumn = None,
    skin_tone_column: arguments.SkinToneColumn = None,
    encoding: Encoding = None,
    no_copy: Annotated[
        bool,
        typer.Option("--no-copy", description="Read the data where it is, without versioning it."),
    ] = False,
) -> None:
    """Create a study that is ready for `dvc repro`.

    The images and the used columns are copied under data.dvc, without identifying metadata. It
    prints the task, the stages that the data supports, an estimated duration and the disk usage.
    A column flag with the value `none` turns that column off.

    Example: fairderm init my-study --data photos/ --confounders clinic,camera
    """
    check_directory_available(directory)
    input_paths = {"images": data, "masks": masks, "artifacts": artifacts, "splits": splits}
    request = StudyRequest(
        profile=profile or ("cpu" if data else "demo"),
        input_paths={name: path for name, path in input_paths.items() if path},
        external_paths=external_paths or [],
        reused_study=reuse,
        positive=positive or [],
        negative=negative or [],
        task_name=task_name,
        confounders=arguments.parse_names(",".join(confounders or ())),
        sensitive=arguments.parse_names(",".join(sensitive or ())),
        encoding=encoding,
        copy=not no_copy,
        columns=arguments.collect_column_overrides(
            image_column,
            label_column,
            lesion_column,
            patient_column,
            sex_column,
            age_column,
            skin_tone_column,
        ),
    )
    plan = plan_study(request, directory.resolve())
    write_study(directory, plan.settings, plan.placement)
    for title, text in (*plan.overview, *describe_outputs(plan.settings, directory)):
        typer.echo(f"{title:<14}{text}")
    typer.echo(
        f"\nThe settings are in {directory / 'params.yaml'}. Run `dvc repro` in that directory."
    )
