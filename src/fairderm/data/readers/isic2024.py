"""Read ISIC 2024 (SLICE-3D): Kaggle's single table, or the challenge's three."""

import logging
from dataclasses import replace

from fairderm.data import diagnoses
from fairderm.data.columns import find_column, get_table_name, select_columns
from fairderm.data.dataset import Dataset, build_dataset
from fairderm.data.joins import join_table
from fairderm.data.source import Source
from fairderm.data.values import map_codes

log = logging.getLogger(__name__)

# Kaggle's sample submission has `isic_id` and `target` too, and none of these.
KAGGLE_COLUMNS = ("iddx_1", "copyright_license", "tbp_tile_type")
GROUND_TRUTH_COLUMNS = ("isic_id", "malignant")


def read_layout(source: Source) -> Dataset | None:
    """Return ISIC 2024 from `source`, or None if the layout does not match."""
    kaggle_tables = (source.find_table("isic_id", "target", name) for name in KAGGLE_COLUMNS)
    metadata = next((table for table in kaggle_tables if table is not None), None)
    label_column, unmatched_counts = "target", [0]
    if metadata is None:
        if not (source.has_table(*GROUND_TRUTH_COLUMNS) or source.has_table("isic_id", "iddx_1")):
            return None
        metadata, label_column = source.find_related_table(*GROUND_TRUTH_COLUMNS), "malignant"
        if metadata is None or metadata.shape[1] > len(GROUND_TRUTH_COLUMNS):
            return None
        for header in ("patient_id", "iddx_1"):
            table = source.find_related_table("isic_id", header)
            if table is not None and not find_column(metadata, header):
                metadata, unmatched_count = join_table(metadata, table, [("isic_id", "isic_id")])
                unmatched_counts.append(unmatched_count)
    if not find_column(metadata, "patient_id"):
        log.warning(
            "%s has no patient ids, so images of one patient can be on both sides of a split. "
            "They are in metadata.csv, in ISIC_2024_Training_Input.zip.",
            get_table_name(metadata),
        )
    dataset = build_dataset(
        source,
        metadata,
        image_column="isic_id",
        labels=map_codes(metadata, label_column, diagnoses.LABEL_BY_MALIGNANCY),
        extra_columns=select_columns(metadata, "attribution", "tbp_tile_type"),
        lesion="lesion_id",
        patient="patient_id",
        sex="sex",
        age="age_approx",
        site="anatom_site_general",
    )
    dataset.problems["rows_without_metadata"] = max(unmatched_counts)
    return replace(
        dataset,
        layout="isic2024",
        name="ISIC 2024",
        licence="CC BY-NC 4.0",
        credit="International Skin Imaging Collaboration, SLICE-3D (Kurtansky et al. 2024)",
        kind="clinical",
    )
