"""Detect a data set's layout. To add one, write a reader and list it in `PUBLIC_READERS`."""

import logging
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType

from fairderm.data import phantoms
from fairderm.data.dataset import Dataset
from fairderm.data.readers import (
    class_directories,
    custom_table,
    ddi,
    derm7pt,
    fitzpatrick17k,
    ham10000,
    isic2018,
    isic2018_task3,
    isic2019,
    isic2020,
    isic2024,
    isic_archive,
    milk10k,
    pad_ufes,
    ph2,
    scin,
    snapshot,
)
from fairderm.data.source import Source
from fairderm.errors import InputError
from fairderm.storage import read_json

log = logging.getLogger(__name__)

# PH2 is first because `read_table` cannot parse its text table.
PUBLIC_READERS = (
    ph2, isic2018, isic2019, isic2020, isic2024, ham10000, milk10k, derm7pt, pad_ufes,
    fitzpatrick17k, ddi, scin,
)  # fmt: skip
# Tried only if none of the above matches, because their downloads include tables of these forms.
FALLBACK_READERS = (isic_archive, isic2018_task3)
PHANTOM_CONFIG_SUFFIXES = (".yaml", ".yml")


class UnknownLayoutError(InputError):
    """A directory has neither a table nor class directories."""


def read_dataset(
    path: Path | str, columns: Mapping[str, str | None] | None = None, encoding: str | None = None
) -> Dataset:
    """Detect the layout at `path` and read the data set, without decoding its images.

    Args:
        path: A data set's directory, its table, or a phantom configuration file.
        columns: The table's header for any of the roles `image`, `label`, `lesion`, `patient`,
            `sex`, `age` and `skin_tone`. An omitted role is detected, and None or "none" turns it
            off. `label` may list one-hot columns, separated by commas.
        encoding: The encoding of tables that are not UTF-8 or UTF-16.

    Raises:
        InputError: `path` does not exist, matches no layout or several, or has an invalid table.
    """
    path = Path(path).absolute()
    if (
        path.name in derm7pt.KIND_BY_COLUMN
        and not path.exists()
        and (path.parent / "meta").is_dir()
    ):
        path, columns = path.parent, {**(columns or {}), "image": path.name}
    if not path.exists():
        raise InputError(f"{path} does not exist. Specify a data set's directory or its table.")
    if dataset := snapshot.read_snapshot(path):
        return dataset
    if path.suffix.lower() in PHANTOM_CONFIG_SUFFIXES and path.is_file():
        return _generate_phantom_dataset(path)
    source = Source(path, columns, encoding)
    try:
        dataset = _read_public_layout(source) or _read_custom_layout(source)
    finally:
        # A skipped table can be the cause of an error about a missing column.
        for error in source.table_errors:
            log.warning("Skipped a table: %s", error)
    if (dataset.root / phantoms.MARKER_FILE).is_file():
        dataset.layout, dataset.phantom = "phantoms", True
        dataset.kind = read_json(dataset.root / phantoms.MARKER_FILE)["style"]
        dataset.licence, dataset.credit = "Apache-2.0", "Drawn by fairderm; no real patients"
    return dataset


def _read_public_layout(source: Source) -> Dataset | None:
    if "image" in source.disabled_roles:
        return None
    if source.column_overrides:
        # An override selects the custom table reader, unless it only selects Derm7pt's image kind.
        kind_overrides = [{"image": header} for header in derm7pt.KIND_BY_COLUMN]
        return derm7pt.read_layout(source) if source.column_overrides in kind_overrides else None
    return _apply_readers(PUBLIC_READERS, source) or _apply_readers(FALLBACK_READERS, source)


def _apply_readers(readers: Sequence[ModuleType], source: Source) -> Dataset | None:
    matches = filter(None, (reader.read_layout(source) for reader in readers))
    if source.path.is_file():
        return next(matches, None)
    datasets = list(matches)
    if len(datasets) > 1:
        raise InputError(
            f"{source.path} contains several data sets: "
            f"{', '.join(dataset.name for dataset in datasets)}. "
            "Specify the directory or the table of one."
        )
    return datasets[0] if datasets else None


def _read_custom_layout(source: Source) -> Dataset:
    if not source.tables and source.table_errors:
        raise source.table_errors.pop(0)
    dataset = custom_table.read_layout(source) or class_directories.read_layout(source)
    if dataset is None:
        raise UnknownLayoutError(
            f"{source.path} is not a data set in a supported layout. Extract any archives. For "
            "your own images, add a CSV or Excel table with the columns image and label, or use "
            "one directory per class."
        )
    return dataset


def _generate_phantom_dataset(config_path: Path) -> Dataset:
    """Render phantoms into a temporary directory, deleted when the result is garbage-collected."""
    config = phantoms.read_phantom_config(config_path)
    directory = Path(tempfile.mkdtemp(prefix="fairderm-phantoms-"))
    try:
        phantoms.draw_phantoms(config, directory)
        dataset = read_dataset(directory)
    except BaseException:
        shutil.rmtree(directory)
        raise
    weakref.finalize(dataset, shutil.rmtree, directory, ignore_errors=True)
    dataset.name = config_path.stem
    return dataset
