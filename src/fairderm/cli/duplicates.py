"""`fairderm data duplicates`: list the near-duplicates of a data set."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fairderm.cli import arguments
from fairderm.cli.output_paths import check_not_input
from fairderm.cli.printing import JsonFlag, print_json, print_message
from fairderm.cli.table_options import Encoding
from fairderm.errors import InputError
lazy from fairderm.data.tables import write_csv
lazy from fairderm.duplicates.contact_sheet import render_contact_sheet
lazy from fairderm.duplicates.listing import list_duplicates, read_image_collection
lazy from fairderm.storage import write_text

MAX_LISTED_ITEMS = 10


def list_duplicates_command(
    path: Annotated[
        Path,
        typer.Argument(description="A data set's directory or table, or a directory of images."),
    ],
    output_path: Annotated[
        Path, typer.Option("--out", description="The CSV file to write: image, cluster.")
    ],
    report_path: Annotated[
        Path | None, typer.Option("--report", description="An HTML contact sheet to write.")
    ] = None,
    ignore_ids: Annotated[
        bool,
        typer.Option("--ignore-ids", description="Do not join clusters by lesion or patient id."),
    ] = False,
    cache_directory: Annotated[
        Path | None,
        typer.Option("--cache", description="A directory that keeps results for the next run."),
    ] = None,
    no_pretrained: Annotated[
        bool,
        typer.Option("--no-pretrained", description="Use only keypoints, and download nothing."),
    ] = False,
    image_column: arguments.ImageColumn = None,
    label_column: arguments.LabelColumn = None,
    lesion_column: arguments.LesionColumn = None,
    patient_column: arguments.PatientColumn = None,
    encoding: Encoding = None,
    as_json: JsonFlag = False,
) -> None:
    """Find copies and repeated photographs, and conflicting labels among them.

    Images have the same cluster if they are near-duplicates, or have a lesion or patient id in
    common.

    Example: fairderm data duplicates photos/ --out clusters.csv --report duplicates.html
    """
    if report_path and report_path.resolve() == output_path.resolve():
        raise InputError(f"--out and --report are both {output_path}. Choose different files.")
    columns = arguments.collect_column_overrides(
        image_column, label_column, lesion_column, patient_column
    )
    dataset = read_image_collection(path, columns, encoding)
    input_paths = [path, *map(Path, dataset.table["path"].dropna())]
    for destination in filter(None, (output_path, report_path)):
        check_not_input(destination, input_paths)
    listing = list_duplicates(
        dataset,
        use_ids=not ignore_ids,
        cache_directory=cache_directory,
        pretrained=not (no_pretrained or dataset.phantom),
    )
    write_csv(listing.table[["image", "cluster"]], output_path)
    if report_path:
        write_text(report_path, render_contact_sheet(listing))
    for line in _truncate_lines([f"Not compared: {error}" for error in listing.errors]):
        print_message(line)
    summary = listing.build_summary()
    if as_json:
        print_json(summary)
        return
    typer.echo("\n".join(_format_summary(summary)))
    typer.echo(f"Wrote {output_path}" + (f" and {report_path}" if report_path else ""))


def _format_summary(summary: dict[str, Any]) -> list[str]:
    conflicts = [
        f"  {', '.join(group['images'])}: {'; '.join(group['conflicting_labels'])}"
        for group in summary["groups"]
        if group["conflicting_labels"]
    ]
    return [
        f"Images: {summary['images']:,}, of which {summary['duplicate_images']:,} have a "
        "near-duplicate",
        f"Clusters: {summary['clusters']:,}. Images in the largest: {summary['largest_cluster']:,}",
        f"Groups of near-duplicates: {len(summary['groups']):,}. With conflicting labels: "
        f"{len(conflicts):,}",
        *_truncate_lines(conflicts),
    ]


def _truncate_lines(lines: list[str]) -> list[str]:
    if len(lines) <= MAX_LISTED_ITEMS:
        return lines
    omitted_count = len(lines) - MAX_LISTED_ITEMS
    return [*lines[:MAX_LISTED_ITEMS], f"  and {omitted_count:,} more, which --json lists."]
