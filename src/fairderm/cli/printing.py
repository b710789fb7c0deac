"""Command output: JSON on standard output, and messages on standard error."""

import json
from typing import Annotated, Any

import typer

lazy from fairderm.storage import to_jsonable

JsonFlag = Annotated[
    bool, typer.Option("--json", description="Print only one JSON object on standard output.")
]


def print_json(content: dict[str, Any]) -> None:
    """Print `content` as one line of JSON, with null for NaN and infinity."""
    typer.echo(json.dumps(to_jsonable(content), allow_nan=False))


def print_message(message: str) -> None:
    """Print `message` on standard error, so that standard output contains only results."""
    typer.echo(message, err=True)
