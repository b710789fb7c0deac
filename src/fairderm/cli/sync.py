"""`fairderm sync`: rebuilding the MLflow store from a study's outputs."""

import typer

from fairderm.cli.printing import JsonFlag, print_json
from fairderm.errors import InputError
lazy from fairderm.registry.sync import sync_study
lazy from fairderm.study.study import Study


def sync_mlflow(as_json: JsonFlag = False) -> None:
    """Rebuild MLflow's runs and models from the study's files.

    Version numbers, aliases and their history come from registry/ledger.json. Changes made in
    MLflow's UI are copied to it first. Existing runs and versions are not duplicated.

    Example: dvc pull && fairderm sync
    """
    study = Study.find_current()
    with study.acquire_lock():
        if not study.has_run("prepare"):
            raise InputError(f"{study.root} has no outputs yet. Run `dvc pull` or `dvc repro`.")
        summary = sync_study(study)
    if as_json:
        print_json(summary)
        return
    typer.echo(f"{summary['runs']} runs are up to date in {summary['store']}.")
    for model_name, version in summary["versions"].items():
        typer.echo(f"The selected model for {model_name} is version {version}.")
