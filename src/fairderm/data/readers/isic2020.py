"""Read ISIC 2020, from the challenge's site or from Kaggle."""

from dataclasses import replace

from fairderm.data import diagnoses
from fairderm.data.columns import find_column, select_columns
from fairderm.data.dataset import Dataset, build_dataset
from fairderm.data.source import Source
from fairderm.data.values import map_codes

# `diagnosis` is "unknown" for most benign images, and every malignant one is a melanoma.
LABEL_BY_TARGET = {"0": diagnoses.BENIGN, "1": diagnoses.MELANOMA}


def read_layout(source: Source) -> Dataset | None:
    """Return ISIC 2020 from `source`, or None if the layout does not match."""
    # Only version 2 of the table has lesion ids.
    metadata = source.find_table(
        "image_name", "diagnosis", "benign_malignant", "target", prefer="_v2"
    )
    if metadata is None or find_column(metadata, "label"):
        return None
    dataset = build_dataset(
        source,
        metadata,
        image_column="image_name",
        labels=map_codes(metadata, "target", LABEL_BY_TARGET),
        extra_columns=select_columns(metadata, "diagnosis"),
        lesion="lesion_id",
        patient="patient_id",
        sex="sex",
        age="age_approx",
        site="anatom_site_general_challenge",
    )
    # The test images and the copies in the other format are unlisted by design.
    del dataset.problems["images_without_row"]
    return replace(
        dataset,
        layout="isic2020",
        name="ISIC 2020",
        licence="CC BY-NC 4.0",
        credit="International Skin Imaging Collaboration, SIIM-ISIC 2020 Challenge Dataset",
        kind="dermoscopic",
    )
