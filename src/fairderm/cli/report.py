"""`fairderm report`: opening the HTML report."""

from typing import Annotated
lazy import webbrowser

import typer

from fairderm.errors import InputError
lazy from fairderm.study.study import Study


def open_report(
    browser: Annotated[bool, typer.Option(description="Open the report in a browser.")] = True,
) -> None:
    """Open the study's report and print its path.

    Example: fairderm report --no-browser
    """
    report_path = Study.find_current().reports / "index.html"
    if not report_path.is_file():
        raise InputError(f"{report_path} does not exist. Run `dvc repro` to create it.")
    typer.echo(report_path)
    if browser:
        webbrowser.open(report_path.as_uri())
