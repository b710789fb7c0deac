"""The card of a model with over two classes. `fairderm.report.model` has the two-class card."""

import re
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

from fairderm.evaluation.results import Evaluation
from fairderm.registry.served import MAX_IMAGES
from fairderm.study.selection import Selection, get_model_name


def render_multiclass_card(
    selection: Selection, description: dict[str, Any], evaluation: Evaluation
) -> str:
    """Return a model card in Markdown.

    Args:
        selection: The selected run, its view, and the reason for selecting it.
        description: The run's `run.json`.
        evaluation: The run's evaluation.
    """
    environment = Environment(finalize=_format_value, trim_blocks=True, undefined=StrictUndefined)
    template = files(__package__).joinpath("card.md.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        name=get_model_name(selection.record.task),
        record=selection.record,
        run=description,
        reason=selection.why,
        view_settings=evaluation.views[selection.view],
        scores=[scores for scores in evaluation.scores if scores["view"] == selection.view],
        audits=list(evaluation.get_audits("test").values()),
        max_images=MAX_IMAGES,
    )


def _format_value(value: Any) -> str:
    """Round a float to three decimals, or escape any other `value` for Markdown."""
    if value is None:
        return "undefined"
    if isinstance(value, float):
        return f"{value:.3f}"
    return re.sub(r"([\\`*\[\]<>|])", r"\\\1", " ".join(str(value).split()))
