"""Read Diverse Dermatology Images: biopsied lesions in three bands of skin types."""

from dataclasses import replace

from fairderm.data import diagnoses
from fairderm.data.columns import find_column, select_columns
from fairderm.data.dataset import Dataset, build_dataset
from fairderm.data.source import Source
from fairderm.data.values import map_codes

# The official loader accepts both headers.
MALIGNANCY_COLUMNS = ("malignant", "malignancy(malig=1)")


def read_layout(source: Source) -> Dataset | None:
    """Return DDI from `source`, or None if the layout does not match."""
    metadata = source.find_table("DDI_file", "skin_tone")
    if metadata is None or not (label_column := find_column(metadata, *MALIGNANCY_COLUMNS)):
        return None
    dataset = build_dataset(
        source,
        metadata,
        image_column="DDI_file",
        labels=map_codes(metadata, label_column, diagnoses.LABEL_BY_MALIGNANCY),
        extra_columns=select_columns(metadata, "disease"),
        skin_tone="skin_tone",
    )
    return replace(
        dataset,
        layout="ddi",
        name="DDI",
        licence="see the terms at Stanford AIMI",
        credit="Daneshjou et al. (2022)",
        kind="clinical",
    )
