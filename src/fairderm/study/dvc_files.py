"""The `.dvc` files of a study, which version the directories that no stage outputs."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from fairderm.errors import InputError
from fairderm.storage import write_atomically
from fairderm.yaml_files import read_yaml


def read_tracked_outputs(dvc_path: Path) -> dict[str, dict[str, Any]]:
    """Return the entries of the `.dvc` file at `dvc_path` by path, or {} if it does not exist."""
    entries = read_yaml(dvc_path)["outs"] if dvc_path.exists() else []
    return {entry["path"]: entry for entry in entries}


def write_tracked_outputs(dvc_path: Path, entries: list[dict[str, Any]]) -> None:
    """Write the `.dvc` file at `dvc_path`, with `entries` as its outputs."""
    with write_atomically(dvc_path) as temporary_path:
        YAML().dump({"outs": entries}, temporary_path)


def track_directory(dvc_path: Path, relative_path: str) -> None:
    """Copy a directory into DVC's cache, and record its hash.

    Args:
        dvc_path: The `.dvc` file in the study's root. Its other outputs are kept.
        relative_path: The directory, relative to the study's root.

    Raises:
        InputError: DVC fails.
    """
    outputs = read_tracked_outputs(dvc_path)
    if relative_path not in outputs:
        write_tracked_outputs(dvc_path, [*outputs.values(), {"hash": "md5", "path": relative_path}])
    command = ["dvc", "commit", "--force", "--no-relink", dvc_path.name]
    process = subprocess.run(
        [sys.executable, "-P", "-m", *command], cwd=dvc_path.parent, capture_output=True, text=True
    )
    if process.returncode:
        raise InputError(
            f"`{' '.join(command)}` failed in {dvc_path.parent}: {process.stderr.strip()}"
        )
