"""The model card."""

from fairderm.report.model.blocks import Account
from fairderm.report.model.sections import render_sections


def render_model_card(account: Account) -> str:
    """Return the result of `build_account` as Markdown: the page's content, without the plots."""
    return render_sections("card.md.jinja", account)
