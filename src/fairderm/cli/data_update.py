"""`fairderm data update`: copy original data into a study's snapshot."""

from pathlib import Path
from typing import Annotated

import typer

lazy from fairderm.snapshots.updating import update_snapshots
lazy from fairderm.snapshots.usage import describe_disk_usage
lazy from fairderm.study.study import Study


def update_data_command(
    path: Annotated[
        Path | None,
        typer.Argument(
            resolve_path=True,
            description="The original data set's directory or table. Default: the recorded ones.",
        ),
    ] = None,
    name: Annotated[
        str,
        typer.Option("--set", description="The data set: main, or a key of outside or other_data."),
    ] = "main",
    masks: Annotated[
        Path | None,
        typer.Option(exists=True, resolve_path=True, description="A directory of lesion masks."),
    ] = None,
    artifacts: Annotated[
        Path | None,
        typer.Option(exists=True, resolve_path=True, description="A table of artifact labels."),
    ] = None,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            description="Allow the removal of a class, or of over a quarter of the images.",
        ),
    ] = False,
) -> None:
    """Copy the original data into the study's snapshot, and update data.dvc.

    PATH is recorded on this machine, and `dvc repro` then imports its changes. If the study read
    the data from outside, params.yaml is pointed at the snapshot. The originals are only read.

    Example: fairderm data update ~/photos
    """
    study = Study.find_current()
    study.check_upgraded()
    annotation_paths = {"masks": masks, "artifacts": artifacts}
    annotations = {key: value for key, value in annotation_paths.items() if value}
    update_snapshots(study, name, path, annotations, force=force)
    typer.echo(f"Snapshot: {describe_disk_usage(study.root)}.")
    typer.echo("Run `dvc repro`, then commit and `dvc push`.")
