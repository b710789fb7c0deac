"""The id that a study's clones share. It names their experiments on a shared MLflow server."""

import secrets
import subprocess
from pathlib import Path

from fairderm.storage import compute_hash, write_text

STUDY_ID_FILE = ".study-id"
STUDY_ID_LENGTH = 7


def create_study_id(root: Path) -> None:
    """Write a random id into the new study in `root`."""
    write_text(root / STUDY_ID_FILE, secrets.token_hex()[:STUDY_ID_LENGTH] + "\n")


def read_study_id(root: Path) -> str:
    """Return the id of the study in `root`.

    A study of release 0.1 stores none. Its id is its root commit, which a shallow clone lacks.
    """
    if (root / STUDY_ID_FILE).exists():
        return (root / STUDY_ID_FILE).read_text(encoding="utf-8").strip()
    command = ["git", "rev-list", "--max-parents=0", "HEAD"]
    root_commit = subprocess.run(command, cwd=root, capture_output=True, text=True).stdout
    return (root_commit or compute_hash(root))[:STUDY_ID_LENGTH]


def store_study_id(root: Path) -> None:
    """Write the id that the study in `root` already has, so that shallow clones get it."""
    write_text(root / STUDY_ID_FILE, read_study_id(root) + "\n")
