"""The trap sets published by Bissoto et al. (2022), and their train-test leakage."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fairderm.data.columns import get_column
from fairderm.data.ids import normalize_image_ids
from fairderm.data.tables import read_table
from fairderm.errors import InputError
from fairderm.splits.disjoint import PARTS

FILE_NAME_PATTERN = re.compile(r"(train|val|test)_bias_(\d+(?:\.\d+)?)_(\d+)\.csv")


def read_published_split(
    directory: Path | str, images: pd.Series, bias: float, run: int
) -> np.ndarray:
    """Read one published split.

    Args:
        directory: The directory of the `PART_bias_BIAS_RUN.csv` files.
        images: N image ids.
        bias: The bias factor in the file names.
        run: The run number in the file names.

    Returns:
        "train", "val" or "test" for each of the N images, or "" if no file lists it.

    Raises:
        InputError: A file is missing, or an image is listed in two parts.
    """
    paths = _find_split_files(Path(directory), bias, run)
    image_ids = normalize_image_ids(images)
    split = np.full(len(images), "", dtype="U5")
    for part, path in paths.items():
        listed_ids = normalize_image_ids(get_column(read_table(path), "image"))
        is_listed = image_ids.isin(listed_ids).to_numpy(dtype=bool)
        if (is_duplicate := is_listed & (split != "")).any():
            raise InputError(
                f"{path} lists {images[is_duplicate].iloc[0]}, which is also in the "
                f"{split[is_duplicate][0]} set. Download the published splits again."
            )
        split[is_listed] = part
    return split


def compute_lesion_overlap(split: ArrayLike, clusters: ArrayLike) -> float:
    """Return the fraction of test rows in `split` whose id in `clusters` is also in training."""
    split, clusters = np.asarray(split), np.asarray(clusters)
    return float(pd.Series(clusters[split == "test"]).isin(clusters[split == "train"]).mean())


def _find_split_files(directory: Path, bias: float, run: int) -> dict[str, Path]:
    splits: dict[tuple[float, int], dict[str, Path]] = {}
    for path in directory.glob("*.csv"):
        if match := FILE_NAME_PATTERN.fullmatch(path.name):
            splits.setdefault((float(match[2]), int(match[3])), {})[match[1]] = path
    paths = splits.get((bias, run), {})
    if missing_parts := [part for part in PARTS if part not in paths]:
        complete_splits = [key for key in splits if len(splits[key]) == len(PARTS)]
        raise InputError(
            f"{directory} has no {missing_parts[0]}_bias_{bias:g}_{run}.csv. "
            + _suggest_splits(complete_splits)
        )
    return {part: paths[part] for part in PARTS}


def _suggest_splits(available_splits: list[tuple[float, int]]) -> str:
    if not available_splits:
        return "Specify the directory that contains the published splits."
    runs_by_bias: dict[float, list[str]] = {}
    for bias, run in sorted(available_splits):
        runs_by_bias.setdefault(bias, []).append(str(run))
    choices = (f"bias {bias:g} (runs {', '.join(runs)})" for bias, runs in runs_by_bias.items())
    return f"Choose among: {'; '.join(choices)}."
