"""Reading YAML with DVC's parser: YAML 1.2, in which `1e-5` is a number."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from fairderm.errors import InputError


def read_yaml(path: Path) -> Any:
    """Return the content of the YAML file at `path`, or raise `InputError` if it is invalid."""
    try:
        return YAML(typ="safe").load(path)
    except YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
