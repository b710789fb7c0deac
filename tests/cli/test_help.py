"""The help texts, the reference page generated from them, and the cost of starting the CLI."""

import runpy
import sys
from pathlib import Path

import pytest
import typer

from fairderm.cli.app import app

GENERATOR_PATH = Path(__file__).parents[2] / "docs" / "generate_commands.py"


def iterate_command_names(group, prefix=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from iterate_command_names(command, (*prefix, name))
        else:
            yield " ".join((*prefix, name))


@pytest.mark.parametrize("command", list(iterate_command_names(typer.main.get_command(app))))
def test_help_includes_example(command, fairderm_cli):
    output = fairderm_cli(*command.split(), "--help")
    assert f"fairderm {command}" in " ".join(output.out.split()).partition("Example")[2]
    assert output.err == ""


def test_command_reference_is_up_to_date():
    generator = runpy.run_path(str(GENERATOR_PATH))
    assert generator["PAGE_PATH"].read_text(encoding="utf-8") == generator["render_page"](), (
        "docs/commands.md is out of date. Run `python docs/generate_commands.py`."
    )


@pytest.mark.slow
def test_help_imports_no_slow_library(run_command):
    script = "from fairderm.cli.app import main; main()"
    result = run_command(sys.executable, "-X", "importtime", "-c", script, "--help")
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in modules
    assert modules.isdisjoint({"mlflow", "numpy", "pandas", "pydantic", "torch"})


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "--help",
        "init study",
        "data check phantoms.yaml --json",
        "split table.csv --out split.csv --bias 0 --attributes ruler --json",
    ],
)
def test_process_exits_without_output_on_stderr(command, run_command):
    Path("phantoms.yaml").write_text("count: 8\nsize: 32\n")
    rows = [f"{index},{index % 2},{index % 7}" for index in range(60)]
    Path("table.csv").write_text("\n".join(["lesion,label,ruler", *rows]))
    result = run_command("fairderm", *command.split())
    assert result.stdout
    assert result.stderr == ""
