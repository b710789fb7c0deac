"""Write docs/commands.md from the commands' help texts, with Typer's Markdown generator."""

import re
from pathlib import Path

import typer
from typer.cli import get_docs_for_click

from fairderm.cli.app import app

PAGE_PATH = Path(__file__).with_name("commands.md")
HEADER = "<!-- Generated from the help texts by `python docs/generate_commands.py`. -->"


def render_page() -> str:
    """Return the command reference as Markdown."""
    command = typer.main.get_command(app)
    markdown = get_docs_for_click(
        obj=command, ctx=typer.Context(command), name="fairderm", title="Commands"
    )
    # Typer truncates the summaries in its lists of subcommands, and each has a section anyway.
    markdown = re.sub(r"\*\*Commands\*\*:\n\n(\* .*\n)+\n", "", markdown)
    markdown = re.sub(r"^Example: (.+)", r"Example: `\1`", markdown, flags=re.MULTILINE)
    return f"{HEADER}\n\n{markdown.strip()}\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
