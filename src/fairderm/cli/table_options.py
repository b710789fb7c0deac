"""Declarations of the options of every command that reads a table."""

from typing import Annotated

import typer

Encoding = Annotated[
    str | None,
    typer.Option(
        "--encoding",
        description="The encoding of tables that are not UTF-8 or UTF-16, such as windows-1250. "
        "Default: Windows-1252.",
    ),
]
