"""`fairderm stage`: the entry point of every stage in `dvc.yaml`."""

import importlib
import importlib.util
import keyword
from typing import Annotated

import typer

from fairderm.errors import InputError
lazy from fairderm.pipeline.fingerprints import write_input_fingerprint
lazy from fairderm.study.study import Study


def run_named_stage(
    name: Annotated[str, typer.Argument(description="A stage name in dvc.yaml.")],
    # For `stage scan SECTION KEY`: the input in params.yaml to fingerprint.
    scan_arguments: Annotated[list[str] | None, typer.Argument(hidden=True)] = None,
) -> None:
    """Run one stage of the current study, even if up to date.

    Example: fairderm stage train
    """
    study = Study.find_current()
    study.check_upgraded()
    if name == "scan" and scan_arguments and len(scan_arguments) == 2:
        write_input_fingerprint(study, *scan_arguments)
        return
    suffix = "_" if keyword.iskeyword(name) else ""
    module_name = f"fairderm.pipeline.stages.{name.replace('-', '_')}{suffix}"
    if not name.replace("-", "").isalpha() or not importlib.util.find_spec(module_name):
        raise InputError(f"There is no stage named {name}. `dvc stage list` lists the stages.")
    if scan_arguments:
        raise InputError(f"Unexpected argument {scan_arguments[0]!r}. Run one stage at a time.")
    with study.acquire_lock():
        importlib.import_module(module_name).run_stage(study)
