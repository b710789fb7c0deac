"""`fairderm data`: download and validate data sets."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fairderm.cli import arguments
from fairderm.cli.data_update import update_data_command
from fairderm.cli.duplicates import list_duplicates_command
from fairderm.cli.printing import JsonFlag, print_json
from fairderm.cli.repeated_options import StrictCommand
from fairderm.cli.table_options import Encoding
from fairderm.errors import InputError
lazy from fairderm.data.census import describe_problems, format_counts
lazy from fairderm.data.checking import check_dataset
lazy from fairderm.data.columns import normalize_column_name
lazy from fairderm.data.download import CATALOGUE, download_entry, read_catalogue
lazy from fairderm.data.files import describe_unsupported_images
lazy from fairderm.data.layouts import read_dataset
lazy from fairderm.data.missingness import describe_missingness
lazy from fairderm.data.values import BLANK_CELL_NAME, describe_missing_values
lazy from fairderm.snapshots.changes import describe_changes
lazy from fairderm.study.study import Study

MAX_LISTED_FILES = 10

app = typer.Typer(
    description="Download and validate data sets.\n\nExample: fairderm data check my-images",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command("check", cls=StrictCommand)
def validate_dataset(
    path: Annotated[
        Path | None,
        typer.Argument(
            description="A data set's directory or table, or a phantom YAML file. "
            "In a study, omit it to list what changed since the last run."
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
    quick: Annotated[
        bool, typer.Option("--quick", description="Do not decode the images.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Detect a data set's layout and list its problems.

    It also counts the images, lesions, classes and groups. A column option with the value none
    turns a detected column off.

    Example: fairderm data check photos/ --label-column Histology
    """
    columns = arguments.collect_column_overrides(
        image_column,
        label_column,
        lesion_column,
        patient_column,
        sex_column,
        age_column,
        skin_tone_column,
    )
    if path is None:
        if columns or encoding:
            raise InputError(
                "Column options and --encoding require a PATH. For a study, set data.columns "
                "and data.encoding in params.yaml."
            )
        _print_study_changes(as_json)
        return
    summary = check_dataset(read_dataset(path, columns, encoding), decode=not quick)
    if as_json:
        print_json(summary)
    else:
        typer.echo("\n".join(_format_statistics(summary) + _format_problems(summary)))


def _print_study_changes(as_json: bool) -> None:
    study = Study.find_enclosing(Path.cwd())
    if study is None:
        raise InputError(
            "PATH is required outside a study. Pass a data set's directory or table, as in "
            "`fairderm data check photos/`."
        )
    changes = describe_changes(study)
    if as_json:
        print_json(changes)
    else:
        typer.echo("\n".join(changes["lines"]))


def _format_statistics(summary: dict[str, Any]) -> list[str]:
    lines = [
        f"{summary['name']} (layout: {summary['layout']}; licence: {summary['licence']})",
        f"Images: {summary['images']:,} listed, {summary['files']:,} with a file, "
        f"{summary['masks']:,} with a mask",
        f"Lesion ids: {summary['lesions']:,}. Patient ids: {summary['patients']:,}",
        "Classes:"
        if summary["usable"] in (0, summary["images"])
        else f"Classes of the {summary['usable']:,} usable images:",
        *(f"  {count:7,}  {name}" for name, count in summary["classes"].items()),
        *(f"By {name}: {format_counts(sizes)}" for name, sizes in summary["groups"].items()),
    ]
    if absent_count := len(summary["listed_classes"]) - len(summary["classes"]):
        lines.append(f"Listed classes without a usable image: {absent_count:,}")
    if missing_counts := {name: count for name, count in summary["not_given"].items() if count}:
        lines.append(f"Missing values: {format_counts(missing_counts)}")
    lines += [
        describe_missing_values(header, counts)
        for header, counts in summary["read_as_missing"].items()
        if set(counts) != {BLANK_CELL_NAME}
    ]
    if summary["other_columns"]:
        lines.append(f"Other columns: {', '.join(summary['other_columns'])}")
    if not summary["lesions"] and not summary["patients"]:
        lines.append(
            "Without lesion or patient ids, one lesion can be on both sides of a split. "
            "`fairderm data duplicates` lists the images that look alike."
        )
    if summary["phantom"]:
        lines.append("These are synthetic phantoms. Metrics measured on them are not results.")
    return lines


def _format_problems(summary: dict[str, Any]) -> list[str]:
    lines = describe_problems(summary["problems"])
    lines += map(describe_missingness, summary["predictive_missingness"])
    if summary["unsupported"]:
        lines.append(describe_unsupported_images(summary["unsupported"]))
    conflict_messages = [
        "Identical files: " + ", ".join(f"{image} ({label})" for image, label in labels.items())
        for labels in summary["conflicts"]
    ]
    missing_messages = [f"{image} is missing." for image in summary["missing"]]
    for messages in (conflict_messages, missing_messages, summary["broken"]):
        lines += messages[:MAX_LISTED_FILES]
        if len(messages) > MAX_LISTED_FILES:
            lines.append(f"and {len(messages) - MAX_LISTED_FILES:,} more, which --json lists.")
    return ["Problems:", *(f"  {line}" for line in lines)] if lines else ["No problems found."]


@app.command("get", cls=StrictCommand)
def download_dataset(
    name: Annotated[str, typer.Argument(description="The data set's name in the catalogue.")],
    directory: Annotated[
        Path | None, typer.Argument(description="The output directory. Default: ./NAME.")
    ] = None,
    catalogue_path: Annotated[
        Path | None,
        typer.Option("--catalogue", description="A catalogue file, for example for a mirror."),
    ] = None,
) -> None:
    """Download a public data set and verify its files.

    Run it again to resume. It downloads isic2019, isic2018, artifact-labels, artifact-scores and
    trap-sets. For ham10000, isic-archive, ph2, derm7pt, pad-ufes-20 and fitzpatrick17k it prints
    where to request access.

    Example: fairderm data get isic2019 ~/datasets/isic2019
    """
    entries = read_catalogue(catalogue_path or CATALOGUE)
    entries_by_key = {normalize_column_name(key): entry for key, entry in entries.items()}
    entry = entries_by_key.get(normalize_column_name(name))
    if entry is None:
        raise InputError(f"No source is named {name!r}. Choose from: {', '.join(entries)}.")
    typer.echo(f"{entry.title}\nLicence: {entry.licence}\nCredit: {entry.credit}")
    if not entry.files:
        raise InputError(f"fairderm cannot fetch {name}. Go to {entry.address}\n{entry.request}.")
    directory = directory or Path(name)
    download_entry(entry, directory)
    typer.echo(f"Saved in {directory}")


app.command("duplicates", cls=StrictCommand)(list_duplicates_command)
app.command("update", cls=StrictCommand)(update_data_command)
