"""Read HAM10000, which is a subset of ISIC 2019."""

from dataclasses import replace

from fairderm.data import diagnoses
from fairderm.data.dataset import Dataset, build_dataset
from fairderm.data.source import Source
from fairderm.data.values import map_codes

LABEL_BY_CODE = {
    "mel": diagnoses.MELANOMA,
    "nv": diagnoses.NEVUS,
    "bkl": diagnoses.BENIGN_KERATOSIS,
    "bcc": diagnoses.BASAL_CELL_CARCINOMA,
    "akiec": diagnoses.ACTINIC_KERATOSIS,
    "vasc": diagnoses.VASCULAR_LESION,
    "df": diagnoses.DERMATOFIBROMA,
}


def read_layout(source: Source) -> Dataset | None:
    """Return HAM10000 from `source`, or None if the layout does not match."""
    metadata = source.find_table("lesion_id", "image_id", "dx", "dx_type")
    if metadata is None:
        return None
    dataset = build_dataset(
        source,
        metadata,
        image_column="image_id",
        labels=map_codes(metadata, "dx", LABEL_BY_CODE),
        lesion="lesion_id",
        sex="sex",
        age="age",
        site="localization",
    )
    return replace(
        dataset,
        layout="ham10000",
        name="HAM10000",
        licence="CC BY-NC 4.0",
        credit="Tschandl, Rosendahl and Kittler (2018)",
        kind="dermoscopic",
    )
