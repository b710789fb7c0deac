"""The disk space that a study's snapshots take."""

from pathlib import Path

from tqdm import tqdm

from fairderm.data.study_layout import DATA_DVC_FILE, SNAPSHOT_DIRECTORY
from fairderm.study.dvc_files import read_tracked_outputs


def format_size(byte_count: float) -> str:
    """Format `byte_count` with three digits and a decimal unit, such as `1.25 GB`."""
    text = tqdm.format_sizeof(byte_count, "B")
    number = text.rstrip("kMGTB")
    return f"{number} {text.removeprefix(number)}"


def describe_disk_usage(study_root: Path) -> str:
    """Return a phrase with the size that `data.dvc` in `study_root` records for the snapshots."""
    output = read_tracked_outputs(study_root / DATA_DVC_FILE)[SNAPSHOT_DIRECTORY]
    return (
        f"{format_size(output['size'])} in {output['nfiles']:,} files under {SNAPSHOT_DIRECTORY}, "
        f"or {format_size(2 * output['size'])} of disk with DVC's cache"
    )
