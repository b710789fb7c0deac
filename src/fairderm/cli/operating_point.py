"""The options that move a two-class model's threshold."""

from typing import Annotated

import typer

Threshold = Annotated[
    float | None,
    typer.Option(
        "--threshold", description="Predict positive from this probability. Default: the model's."
    ),
]
Sensitivity = Annotated[
    float | None,
    typer.Option(
        "--sensitivity",
        description="Use the threshold that reached this sensitivity on held-out images.",
    ),
]
