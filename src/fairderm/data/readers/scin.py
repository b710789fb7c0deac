"""Read SCIN: up to three contributed photographs per case, with weighted diagnoses."""

import ast
from dataclasses import replace

import pandas as pd

from fairderm.data.clusters import link_clusters
from fairderm.data.columns import find_column, get_column, get_table_name, select_columns
from fairderm.data.dataset import Dataset, build_dataset
from fairderm.data.joins import join_table
from fairderm.data.source import Source
from fairderm.errors import InputError

WEIGHTS_COLUMN = "weighted_skin_condition_label"
CASE_COLUMNS = ("case_id", "image_1_path")
LABEL_COLUMNS = ("case_id", WEIGHTS_COLUMN)
IMAGES_PER_CASE = 3
EXTRA_COLUMNS = (
    "age_group",
    "shot_type",
    "dermatologist_fitzpatrick_skin_type_label_1",
    "monk_skin_tone_label_india",
    "monk_skin_tone_label_us",
)


def read_layout(source: Source) -> Dataset | None:
    """Return SCIN from `source`, or None if the layout does not match.

    The label is the condition with the highest weight, and the age is its band's lower bound.

    Raises:
        InputError: The table of labels is missing, or has an invalid cell.
    """
    if not (source.has_table(*CASE_COLUMNS) or source.has_table(*LABEL_COLUMNS)):
        return None
    cases = source.find_related_table(*CASE_COLUMNS)
    weights = source.find_related_table(*LABEL_COLUMNS)
    if cases is None or weights is None:
        raise InputError(
            f"{source.root}: SCIN needs both scin_cases.csv and scin_labels.csv. Download the "
            "missing one into the same directory."
        )
    weights = weights.assign(top_condition=_select_top_conditions(weights))
    cases, unmatched_count = join_table(cases, weights, [("case_id", "case_id")])
    if header := find_column(cases, "age_group"):
        cases[header] = cases[header].replace("AGE_UNKNOWN", "unknown")
        cases["age"] = cases[header].replace(r"^AGE_(\d+)_.*", r"\1", regex=True)
    images = _list_images(cases)
    metadata = _merge_repeated_images(images)
    dataset = build_dataset(
        source,
        metadata,
        image_column="image",
        labels=metadata["top_condition"],
        extra_columns=select_columns(metadata, *EXTRA_COLUMNS),
        patient="case_id",
        sex="sex_at_birth",
        age="age",
        skin_tone="fitzpatrick_skin_type",
    )
    dataset.problems["repeated_rows"] += len(images) - len(metadata)
    dataset.problems["rows_without_metadata"] = unmatched_count
    return replace(
        dataset,
        table=dataset.table.reset_index(drop=True),
        layout="scin",
        name="SCIN",
        licence="SCIN Data Use License",
        credit="Ward et al. (2024)",
        kind="clinical",
    )


def _select_top_conditions(table: pd.DataFrame) -> pd.Series:
    """Return each case's condition with the highest weight, or None if there is a tie or none."""
    conditions = []
    for row_number, cell in get_column(table, WEIGHTS_COLUMN).fillna("{}").items():
        try:
            weights = {
                name.lower(): float(weight) for name, weight in ast.literal_eval(cell).items()
            }
        except (AttributeError, SyntaxError, TypeError, ValueError) as error:
            raise InputError(
                f"{get_table_name(table)}, row {row_number}: {cell!r} in column "
                f"{WEIGHTS_COLUMN!r} is not of the form {{'Eczema': 0.7, 'Psoriasis': 0.3}}."
            ) from error
        top_names = [name for name, weight in weights.items() if weight == max(weights.values())]
        conditions.append(top_names[0] if len(top_names) == 1 else None)
    return pd.Series(conditions, index=table.index, dtype=object)


def _list_images(cases: pd.DataFrame) -> pd.DataFrame:
    """Return a row per image of `cases`, indexed for error messages as "ROW (image N)"."""
    parts = []
    for number in range(1, IMAGES_PER_CASE + 1):
        if path_header := find_column(cases, f"image_{number}_path"):
            part = cases.assign(
                image=cases[path_header], shot_type=cases.get(f"image_{number}_shot_type")
            )
            parts.append(part.set_axis([f"{row} (image {number})" for row in cases.index]))
    return pd.concat(parts).dropna(subset="image")


def _merge_repeated_images(images: pd.DataFrame) -> pd.DataFrame:
    """Keep one row per file. Cases that share one get one id, and it loses a disputed label."""
    case_ids = get_column(images, "case_id")
    merged_ids = case_ids.groupby(link_clusters(case_ids, images["image"])).transform("first")
    conditions = images.groupby("image")["top_condition"]
    labels = conditions.transform("first").where(conditions.transform("nunique") == 1)
    merged = images.assign(**{str(case_ids.name): merged_ids}, top_condition=labels)
    return merged.drop_duplicates("image")
