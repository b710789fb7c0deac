"""The rules that keep images and tables out of a study's git repository."""

from pathlib import Path

from fairderm.data.files import IMAGE_SUFFIXES
from fairderm.data.tables import TABLE_SUFFIXES
from fairderm.snapshots.git_excludes import append_missing_lines, exclude_from_git
from fairderm.snapshots.sources import get_configured_source, get_dataset_settings
from fairderm.study.study import Study

TEMPLATE = Path(__file__).with_name("templates")
IGNORE_FILES = (".gitignore", ".dvcignore")
# Files that fairderm does not read, and that can hold images or labels.
OTHER_DATA_SUFFIXES = (
    ".avif", ".gif", ".jp2", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf",
    ".psd", ".mov", ".mp4", ".npy", ".npz", ".h5", ".hdf5", ".parquet", ".txt", ".html",
    ".zip", ".tar", ".gz", ".tgz", ".7z",
)  # fmt: skip


def write_ignore_files(directory: Path) -> None:
    """Append the rules that are missing from the `IGNORE_FILES` of the study in `directory`."""
    git_rules, dvc_rules = (
        (TEMPLATE / name.removeprefix(".")).read_text(encoding="utf-8").splitlines()
        for name in IGNORE_FILES
    )
    git_rules += [
        "# Images and tables stay out of git, wherever they are. `git add --force` overrides this.",
        *map(_build_suffix_pattern, (*IMAGE_SUFFIXES, *TABLE_SUFFIXES, *OTHER_DATA_SUFFIXES)),
        "!requirements*.txt",
    ]
    for name, rules in zip(IGNORE_FILES, (git_rules, dvc_rules), strict=True):
        append_missing_lines(directory / name, rules)


def migrate_ignore_files(study: Study) -> None:
    """Make git ignore the images and tables in `study`, and its inputs. It is safe to repeat."""
    write_ignore_files(study.root)
    if (study.root / ".git").exists():
        for name in get_dataset_settings(study.settings):
            source = get_configured_source(study, name)
            exclude_from_git(
                study.root, [source.directory, source.path, *source.annotations.values()]
            )


def _build_suffix_pattern(suffix: str) -> str:
    """Return a pattern for the file names that end in `suffix`, in any letter case."""
    return "*" + "".join(f"[{char}{char.upper()}]" if char.isalpha() else char for char in suffix)
