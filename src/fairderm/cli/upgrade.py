"""`fairderm upgrade`."""

import typer


def upgrade_study_command() -> None:
    """Migrate the study in the working directory to this release. It is safe to repeat.

    Example: fairderm upgrade && dvc repro
    """
    from fairderm.scaffold.upgrade import PIPELINE_BACKUP, upgrade_study
    from fairderm.study.study import Study

    if upgrade_study(Study.find_current()):
        typer.echo(
            f"Upgraded the study. The previous pipeline is in {PIPELINE_BACKUP}.\n"
            "Run `dvc repro`: it keeps the stored runs and features."
        )
    else:
        typer.echo("The study is up to date.")
