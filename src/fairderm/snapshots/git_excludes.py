"""Exclusion of original data that lies inside a study from its git repository."""

import logging
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from fairderm.data.files import is_image, list_files
from fairderm.storage import write_text

log = logging.getLogger(__name__)


def run_git(directory: Path, *arguments: str) -> str:
    """Run git with `arguments` in `directory`, and return its standard output."""
    return subprocess.run(
        ["git", *arguments], cwd=directory, check=True, capture_output=True, text=True
    ).stdout


def append_missing_lines(path: Path, lines: Iterable[str]) -> None:
    """Append those of `lines` that the ignore file at `path` lacks. Create it if necessary."""
    current_lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    if missing_lines := [line for line in lines if line not in current_lines]:
        write_text(path, "".join(f"{line}\n" for line in current_lines + missing_lines))


def exclude_from_git(study_root: Path, paths: Iterable[Path]) -> None:
    """Make git ignore those of `paths` that are inside `study_root`, and warn of tracked ones.

    The patterns go to the repository's local exclude file, because names can identify patients.
    For `study_root` itself, its images and their directories are excluded.
    """
    names = set()
    for path in paths:
        if path == study_root:
            names |= {file.split("/")[0] for file in list_files(path) if is_image(file)}
        elif path.is_relative_to(study_root) and path.suffix != ".yaml":
            names.add(path.relative_to(study_root).as_posix())
    # `data` holds files that git needs. The study's .gitignore covers the rest of it.
    names.discard("data")
    if not names:
        return
    exclude_path = (
        study_root / run_git(study_root, "rev-parse", "--git-path", "info/exclude").strip()
    )
    prefix = run_git(study_root, "rev-parse", "--show-prefix").strip()
    patterns = ["/" + re.sub(r"([\\*?\[ ])", r"\\\1", prefix + name) for name in sorted(names)]
    append_missing_lines(exclude_path, patterns)
    tracked_files = run_git(
        study_root, "ls-files", "-z", "--cached", "--ignored", "--exclude-standard"
    )
    if exposed_files := [file for file in tracked_files.split("\0") if file]:
        log.warning(
            "git already tracks %d files that it should ignore, such as %s. Remove them with "
            "`git rm --cached`, and from the history before you share the repository.",
            len(exposed_files),
            exposed_files[0],
        )
