"""Read a custom data set that has one directory per class."""

from dataclasses import replace

import pandas as pd

from fairderm.data.dataset import Dataset, build_dataset
from fairderm.data.directory_levels import read_directory_levels, select_class_level
from fairderm.data.files import is_image, is_mask
from fairderm.data.source import Source
from fairderm.errors import InputError

# The value of --label-column that takes labels from directory names, even if there is a table.
DIRECTORY_LABEL_COLUMN = "folder"


def read_layout(source: Source) -> Dataset | None:
    """Return the data set in `source`, or None if it has fewer than two class directories.

    Each directory level outside the classes becomes a column. A column option can name a level.

    Raises:
        InputError: `source.column_overrides` names another column, which requires a table.
    """
    files = [file for file in source.files if is_image(file) and not is_mask(file)]
    levels = read_directory_levels(files)
    if levels.empty:
        return None
    headers = dict(source.column_overrides)
    if unknown_headers := sorted({*headers.values()} - {DIRECTORY_LABEL_COLUMN, *levels}):
        raise InputError(
            f"{source.path} has no CSV or Excel table to hold the column {unknown_headers[0]!r}. "
            "Add a table, or omit the column option."
        )
    labels, outer_levels = split_levels(levels, headers.pop("label", DIRECTORY_LABEL_COLUMN))
    dataset = build_dataset(
        source,
        levels.assign(image=files),
        image_column="image",
        labels=labels,
        files=[*files],
        extra_columns=outer_levels.drop(columns=list(headers.values()), errors="ignore"),
        **headers,
    )
    return replace(dataset, layout="folders")


def split_levels(levels: pd.DataFrame, label_column: str) -> tuple[pd.Series, pd.DataFrame]:
    """Return the class level of `levels`, and the levels outside it.

    Args:
        levels: The result of `read_directory_levels`.
        label_column: A column of `levels`, or any other name to detect the class level.
    """
    class_level = label_column if label_column in levels else select_class_level(levels)
    return levels[class_level], levels.loc[:, :class_level].iloc[:, :-1]
