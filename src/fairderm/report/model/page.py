"""The model page."""

from fairderm.report.model.blocks import Account
from fairderm.report.model.sections import render_sections


def render_model_page(account: Account) -> str:
    """Return the result of `build_account` as one printable HTML file, without scripts."""
    return render_sections("page.html.jinja", account)
