"""Read an ISIC Archive export, with one `diagnosis` column or the newer diagnosis hierarchy."""

from dataclasses import replace

import pandas as pd

from fairderm.data import diagnoses
from fairderm.data.columns import find_column, get_column
from fairderm.data.dataset import Dataset, build_dataset
from fairderm.data.source import Source
from fairderm.data.values import normalize_codes

# The archive's vocabulary is open, so a diagnosis that is not listed here is kept unchanged.
LABEL_BY_DIAGNOSIS = {
    "melanoma invasive": diagnoses.MELANOMA,
    "melanoma in situ": diagnoses.MELANOMA,
    "melanoma metastasis": diagnoses.MELANOMA,
    "melanoma, nos": diagnoses.MELANOMA,
    "seborrheic keratosis": diagnoses.BENIGN_KERATOSIS,
    "pigmented benign keratosis": diagnoses.BENIGN_KERATOSIS,
    "solar lentigo": diagnoses.BENIGN_KERATOSIS,
    "lichenoid keratosis": diagnoses.BENIGN_KERATOSIS,
    "lichen planus like keratosis": diagnoses.BENIGN_KERATOSIS,
    "solar or actinic keratosis": diagnoses.ACTINIC_KERATOSIS,
    "squamous cell carcinoma, nos": diagnoses.SQUAMOUS_CELL_CARCINOMA,
    "squamous cell carcinoma, invasive": diagnoses.SQUAMOUS_CELL_CARCINOMA,
    "squamous cell carcinoma in situ": diagnoses.SQUAMOUS_CELL_CARCINOMA,
}
# Values of `diagnosis_2` that take precedence over the more specific levels.
LABEL_BY_CATEGORY = {
    "malignant melanocytic proliferations (melanoma)": diagnoses.MELANOMA,
    "benign soft tissue proliferations - vascular": diagnoses.VASCULAR_LESION,
}


def read_layout(source: Source) -> Dataset | None:
    """Return the ISIC Archive export in `source`, or None if the layout does not match."""
    metadata = source.find_table("isic_id", "copyright_license")
    if metadata is None:
        return None
    labels = _get_lowercase_column(metadata, "diagnosis_2").map(LABEL_BY_CATEGORY).astype(object)
    for header in ("diagnosis_3", "diagnosis", "diagnosis_2", "diagnosis_1", "benign_malignant"):
        fallback_labels = _get_lowercase_column(metadata, header).map(
            lambda diagnosis: LABEL_BY_DIAGNOSIS.get(diagnosis, diagnosis)
        )
        labels = labels.where(labels.notna(), fallback_labels)
    dataset = build_dataset(
        source,
        metadata,
        image_column="isic_id",
        labels=labels,
        lesion="lesion_id",
        patient="patient_id",
        sex="sex",
        age="age_approx",
        skin_tone="fitzpatrick_skin_type",
        site=find_column(metadata, "anatom_site_general", "anatom_site_1"),
    )
    image_types = _get_lowercase_column(metadata, "image_type").dropna()
    kinds = {image_type.partition(":")[0] for image_type in image_types}
    return replace(
        dataset,
        layout="isic-archive",
        name="ISIC Archive",
        licence=_join_unique_values(metadata, "copyright_license"),
        credit=_join_unique_values(metadata, "attribution"),
        kind=kinds.pop() if kinds in ({"dermoscopic"}, {"clinical"}) else "unknown",
    )


def _get_optional_column(table: pd.DataFrame, name: str) -> pd.Series:
    """Return column `name` as normalized categories, or as nulls if `table` lacks it."""
    if find_column(table, name):
        return normalize_codes(get_column(table, name))
    return pd.Series(None, index=table.index, dtype=object)


def _get_lowercase_column(table: pd.DataFrame, name: str) -> pd.Series:
    return _get_optional_column(table, name).map(str.lower, na_action="ignore")


def _join_unique_values(table: pd.DataFrame, name: str) -> str:
    return "; ".join(sorted(_get_optional_column(table, name).dropna().unique()))
