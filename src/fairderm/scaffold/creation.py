"""Writing the files of a new study directory."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fairderm.config.params import PARAMS, render_params
from fairderm.config.settings import Settings
from fairderm.data.study_layout import DATA_DVC_FILE, OWNED_PATHS
from fairderm.errors import InputError
from fairderm.scaffold.ignore_files import (
    IGNORE_FILES,
    TEMPLATE,
    migrate_ignore_files,
    write_ignore_files,
)
from fairderm.scaffold.placement import InputPlacement, place_inputs
from fairderm.snapshots.git_excludes import run_git
from fairderm.storage import write_text
from fairderm.study.dvc_files import write_tracked_outputs
from fairderm.study.study import Study
from fairderm.study.study_id import STUDY_ID_FILE, create_study_id

PHANTOM_CONFIGS = ("data/phantoms.yaml", "data/phantoms-outside.yaml")


def check_directory_available(directory: Path, other_paths: tuple[str, ...] = ()) -> None:
    """Check that a study in `directory` would neither overwrite nor delete anything.

    Args:
        directory: The new study's directory, which may exist.
        other_paths: Relative paths that this study would write, besides `OWNED_PATHS`.

    Raises:
        InputError: One of those paths exists, and is not an empty directory. It names each.
    """
    conflicts = [name for name in (*OWNED_PATHS, *other_paths) if _is_occupied(directory / name)]
    conflicts += [name for name in IGNORE_FILES if (directory / name).is_dir()]
    for path in (directory, directory / "data"):
        if path.exists(follow_symlinks=False) and not path.is_dir():
            conflicts.append(f"the file {path.name}")
    if conflicts:
        raise InputError(
            f"{directory} already has {', '.join(conflicts)}, which a study would overwrite or "
            "delete. Move them, or choose another directory for the study. Nothing was written."
        )


def write_study(
    directory: Path, settings: Settings, placement: InputPlacement | None = None
) -> None:
    """Write a study, and commit it if `directory` is not a git repository yet.

    If this fails, `directory` is restored to its previous state.

    Args:
        directory: The study's directory.
        settings: The content of `params.yaml`.
        placement: The data to copy or link into the study.

    Raises:
        InputError: `check_directory_available` refuses `directory`, or the data cannot be copied.
    """
    directory, placement = directory.resolve(), placement or InputPlacement()
    is_demo = settings.inputs.get("images") in PHANTOM_CONFIGS and not placement.has_user_data
    other_paths = (*(PHANTOM_CONFIGS if is_demo else ()), *placement.links)
    check_directory_available(directory, other_paths)
    has_repository = (directory / ".git").exists()
    with _roll_back_on_error(directory, (*OWNED_PATHS, *other_paths)):
        file_contents = {
            PARAMS: render_params(settings),
            "dvc.yaml": (TEMPLATE / "pipeline.yaml").read_text(encoding="utf-8"),
            ".dvc/config": (TEMPLATE / "dvc-config").read_text(encoding="utf-8"),
            ".dvc/.gitignore": "/config.local\n/tmp\n/cache\n",
            "mlruns/.gitkeep": "",
        }
        for name, text in file_contents.items():
            write_text(directory / name, text)
        create_study_id(directory)
        write_ignore_files(directory)
        if not has_repository:
            run_git(directory, "init")
        if is_demo:
            _write_phantom_configs(directory)
        place_inputs(Study(directory), placement)
        if placement.has_user_data and not placement.sources:
            migrate_ignore_files(Study(directory))
        if not has_repository:
            names = [*file_contents, *IGNORE_FILES, DATA_DVC_FILE, STUDY_ID_FILE]
            _commit_files(directory, [*names, *(PHANTOM_CONFIGS if is_demo else ())])


def _is_occupied(path: Path) -> bool:
    if path.is_dir() and not path.is_symlink():
        return any(path.iterdir())
    return path.exists(follow_symlinks=False)


@contextmanager
def _roll_back_on_error(directory: Path, owned_names: tuple[str, ...]) -> Iterator[None]:
    """If the block raises, delete `owned_names` and what else it created for `directory`."""
    names = (*owned_names, *IGNORE_FILES, ".git", "data")
    paths = [*(directory / name for name in names), directory, *directory.parents]
    new_paths = [path for path in paths if not path.exists(follow_symlinks=False)]
    empty_directories = [directory / name for name in owned_names if (directory / name).is_dir()]
    edited_paths = [directory / name for name in (*IGNORE_FILES, ".git/info/exclude")]
    contents = {path: path.read_bytes() for path in edited_paths if path.is_file()}
    try:
        yield
    except BaseException:
        for path in (*new_paths, *empty_directories):
            if path.is_symlink() or path.is_file():
                path.unlink()
            elif path.is_dir() and (path.is_relative_to(directory) or not any(path.iterdir())):
                shutil.rmtree(path)
        for path in empty_directories:
            path.mkdir()
        for path, content in contents.items():
            path.write_bytes(content)
        raise


def _write_phantom_configs(directory: Path) -> None:
    """Write the demo's data. It is in git and not in DVC's cache, so a clone needs no remote."""
    entries = []
    for name in PHANTOM_CONFIGS:
        content = (TEMPLATE / Path(name).name).read_bytes()
        (directory / "data").mkdir(exist_ok=True)
        (directory / name).write_bytes(content)
        md5 = hashlib.md5(content, usedforsecurity=False).hexdigest()
        entries.append(
            {"md5": md5, "size": len(content), "hash": "md5", "path": name, "cache": False}
        )
    write_tracked_outputs(directory / DATA_DVC_FILE, entries)


def _commit_files(directory: Path, names: list[str]) -> None:
    """Commit those of `names` that exist in `directory`, because `dvc exp` requires a commit."""
    run_git(directory, "add", "--force", *(name for name in names if (directory / name).exists()))
    options = ["user.name=fairderm", "user.email=fairderm@localhost", "commit.gpgsign=false"]
    flags = [argument for option in options for argument in ("-c", option)]
    run_git(directory, *flags, "commit", "--message", "Start a fairderm study")
