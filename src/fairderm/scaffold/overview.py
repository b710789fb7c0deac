"""The overview that `fairderm init` prints: the task, the supported stages, and warnings."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from fairderm.config.settings import MAIN, Settings
from fairderm.data.dataset import Dataset
from fairderm.data.files import describe_unsupported_images, find_unsupported_images, match_masks
from fairderm.data.readers.snapshot import read_snapshot_table
from fairderm.data.values import describe_missing_values
from fairderm.scaffold.estimate import format_duration_estimate
from fairderm.snapshots.source_records import get_snapshot_path
from fairderm.snapshots.tables import select_used_columns
from fairderm.snapshots.usage import describe_disk_usage
from fairderm.study.selection import get_model_name

MIN_CLASS_SIZE = 100
MAX_LISTED_CLASSES = 8
MIN_ID_LENGTH = 4


def build_overview(
    settings: Settings, dataset: Dataset, table: pd.DataFrame, input_paths: dict[str, Path]
) -> list[tuple[str, str]]:
    """Return the (title, text) rows that describe a new study.

    Args:
        settings: The study's settings.
        dataset: The main data set.
        table: `dataset.table`, joined with the artifact columns.
        input_paths: The absolute path for each key of `settings.inputs`.
    """
    task, trap, class_sizes = settings.task, settings.trap, table["label"].value_counts()
    artifact_count = int(table[settings.artifacts.names].notna().any(axis=1).sum())
    mask_count = _count_masks(table, input_paths.get("masks"))
    unused_columns = list(table.columns.drop(select_used_columns(table, settings).columns))
    excluded_classes = _format_classes(class_sizes, task.left_out)
    fairness_tasks = [f"{entry.label} by {entry.by}" for entry in settings.fairness.tasks]

    rows = {
        "Data": f"{dataset.name}, {len(table):,} images",
        "Positive": _format_classes(class_sizes, task.positive),
        "Negative": _format_classes(class_sizes, task.negative),
        "Left out": excluded_classes and f"{excluded_classes}, except from fairness tasks",
        "Artifacts": _format_coverage(artifact_count, len(table), "artifact_model" in input_paths)
        or "none. Add --artifacts or --reuse to test for them",
        "Masks": _format_coverage(mask_count, len(table), "segmenter" in input_paths)
        or "none, so no NoiseCrop. Add --masks or --reuse",
        "Trap sets": f"on {', '.join(trap.attributes)}"
        if trap.attributes
        else "none, only erm on a random split. Add --confounders or --artifacts",
        "External sets": ", ".join(settings.outside) or "none. Add --ood",
        "Fairness": ", ".join(fairness_tasks)
        or "off: sex, age and skin tone are missing, or their groups too small. Add --sensitive",
        "Not used": ", ".join(unused_columns)
        and f"{', '.join(unused_columns)}. See --confounders and --sensitive",
        "Time": format_duration_estimate(settings, len(table), mask_count),
    }
    missing_values = [
        ("Missing", describe_missing_values(header, counts))
        for header, counts in dataset.missing_values.items()
        if header not in {*unused_columns, *(dataset.headers.get(name) for name in unused_columns)}
    ]
    warnings = [("Warning", text) for text in _iterate_warnings(settings, dataset)]
    return [(title, text) for title, text in (*rows.items(), *missing_values, *warnings) if text]


def describe_outputs(settings: Settings, directory: Path) -> list[tuple[str, str]]:
    """Return (title, text) rows on the model and the uploads of the new study in `directory`."""
    rows = [("Model", f"models:/{get_model_name(settings.task.name)}@candidate, after `dvc repro`")]
    if settings.inputs["images"] == get_snapshot_path(MAIN):
        table = read_snapshot_table(directory / settings.inputs["images"])
        columns = table.dropna(axis=1, how="all").columns.drop(["path", "mask"], errors="ignore")
        rows += [
            ("Disk", f"{describe_disk_usage(directory)}. Your files are unchanged"),
            (
                "dvc push",
                "would upload that copy and the outputs: the images and masks without EXIF or "
                f"DICOM headers, and the columns {', '.join(columns)}, with pseudonyms for ids. "
                "Image names and text in the pixels are not removed",
            ),
        ]
    elif settings.data.pseudonym_key:
        rows += [
            ("Disk", "nothing is copied, so the data is not versioned. Changes to it are noticed"),
            (
                "dvc push",
                "would upload the outputs: downscaled images, their names and the used columns, "
                "with pseudonyms for ids",
            ),
        ]
    return rows


def _format_classes(class_sizes: pd.Series, class_names: list[str]) -> str:
    """Return those `class_names` that have images, with their total, or "" if none has."""
    sizes = class_sizes[class_sizes.index.isin(class_names)]
    if sizes.empty:
        return ""
    suffix = " and others" if len(sizes) > MAX_LISTED_CLASSES else ""
    return f"{', '.join(sizes.index[:MAX_LISTED_CLASSES])}{suffix} ({sizes.sum():,})"


def _count_masks(table: pd.DataFrame, mask_directory: Path | None) -> int:
    has_mask = table["mask"].notna() if "mask" in table else pd.Series(False, table.index)
    if mask_directory:
        mask_paths, _ = match_masks(mask_directory, table["image"].tolist())
        has_mask |= pd.Series(mask_paths, table.index).notna()
    return int(has_mask.sum())


def _format_coverage(annotated_count: int, image_count: int, has_reused_model: bool) -> str:
    """Return how many annotations are supplied and inferred, or "" if there can be none."""
    if annotated_count == image_count:
        return "given for every image"
    if annotated_count or has_reused_model:
        return f"{annotated_count:,} given, {image_count - annotated_count:,} to be inferred"
    return ""


def _iterate_warnings(settings: Settings, dataset: Dataset) -> Iterator[str]:
    table, task = dataset.table, settings.task
    if len(missing_images := table["image"][table["path"].isna()]):
        yield (
            f"{len(missing_images):,} listed without a file, such as {missing_images.iloc[0]}. "
            "Add the files, or set data.skip_bad_images"
        )
    if unlabelled_count := table["label"].isna().sum():
        yield f"{unlabelled_count:,} without a diagnosis, excluded from classifier training"
    if table[["lesion", "patient"]].isna().all(axis=None):
        yield "no lesion or patient ids, so one lesion can be on both sides of a split"
    minority_size = min(
        table["label"].isin(names).sum() for names in (task.positive, task.negative)
    )
    if minority_size < MIN_CLASS_SIZE:
        yield f"the smaller class has {minority_size} images, so the metrics will be noisy"
    if settings.profile == "demo":
        yield "the demo profile's small network only tests the stages. For results, use cpu or gpu"
    if unsupported_files := find_unsupported_images(dataset.root):
        yield describe_unsupported_images(unsupported_files)
    patient_rows = table.dropna(subset="patient")
    if len(patient_rows) and all(
        len(patient) >= MIN_ID_LENGTH and patient in image
        for patient, image in zip(patient_rows["patient"], patient_rows["image"], strict=True)
    ):
        yield (
            f"image names such as {patient_rows['image'].iloc[0]} contain the patient id, and "
            "`dvc push` uploads names. Rename the files if the ids are confidential"
        )
