"""`registry/models`: the packaged model of every version, each under its own `.dvc` file.

No stage outputs these directories, so neither `dvc repro` nor a later model replaces one.
"""

import filecmp
import logging
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fairderm.registry.ledger import REGISTRY_DIRECTORY
from fairderm.storage import write_atomically, write_text
from fairderm.study.study import Study

log = logging.getLogger(__name__)
MODELS_DIRECTORY = f"{REGISTRY_DIRECTORY}/models"
ENCODER_PATTERN = "[!.]*/artifacts/predictor/encoder.safetensors"


def get_model_directory(study: Study, content: str) -> Path:
    """Return the directory of the packaged model whose content hash is `content`."""
    return study.root / MODELS_DIRECTORY / content


@contextmanager
def write_model_directory(study: Study, content: str) -> Iterator[Path]:
    """Yield a path at which to create the packaged model `content`, and store it on success."""
    directory = get_model_directory(study, content)
    write_text(directory.with_name(".gitignore"), "/*/\n")
    with write_atomically(directory) as temporary_directory:
        yield temporary_directory
        directory.with_suffix(".dvc").unlink(missing_ok=True)
    link_identical_encoders(study)


def link_identical_encoders(study: Study) -> None:
    """Hard-link the copies of each frozen backbone, so that its versions store it once."""
    models_directory = study.root / MODELS_DIRECTORY
    distinct_paths: list[Path] = []
    # The most linked copy is kept, because the MLflow store shares it.
    paths = sorted(models_directory.glob(ENCODER_PATTERN), key=lambda path: -path.stat().st_nlink)
    for path in paths:
        if any(map(path.samefile, distinct_paths)):
            continue
        copies = (other for other in distinct_paths if filecmp.cmp(path, other, shallow=False))
        if original := next(copies, None):
            with suppress(OSError), write_atomically(path) as temporary_path:
                temporary_path.hardlink_to(original.resolve())
        else:
            distinct_paths.append(path)


def track_model_directories(study: Study) -> None:
    """Add the packaged models of `study` that have no `.dvc` file to DVC.

    A failure is a warning: the models are stored, and the next call tries again.
    """
    paths = [
        study.get_relative_path(directory)
        for directory in sorted((study.root / MODELS_DIRECTORY).glob("[!.]*/"))
        if not directory.with_suffix(".dvc").exists()
    ]
    if not paths:
        return
    command = [sys.executable, "-P", "-m", "dvc", "add", "--no-relink", *paths]
    process = subprocess.run(command, cwd=study.root, capture_output=True, text=True)
    if process.returncode:
        log.warning(
            "`dvc add` failed, so `dvc push` will not upload %s. Run `fairderm sync` after "
            "fixing this: %s",
            MODELS_DIRECTORY,
            process.stderr.strip(),
        )
