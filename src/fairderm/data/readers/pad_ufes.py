"""Read PAD-UFES-20: clinical images from smartphones."""

from dataclasses import replace

from fairderm.data import diagnoses
from fairderm.data.columns import get_column
from fairderm.data.dataset import Dataset, build_dataset
from fairderm.data.source import Source
from fairderm.data.values import map_codes, normalize_codes

LABEL_BY_CODE = {
    "mel": diagnoses.MELANOMA,
    "nev": diagnoses.NEVUS,
    "sek": diagnoses.BENIGN_KERATOSIS,
    "ack": diagnoses.ACTINIC_KERATOSIS,
    "bcc": diagnoses.BASAL_CELL_CARCINOMA,
    "scc": diagnoses.SQUAMOUS_CELL_CARCINOMA,
}


def read_layout(source: Source) -> Dataset | None:
    """Return PAD-UFES-20 from `source`, or None if the layout does not match."""
    metadata = source.find_table("patient_id", "lesion_id", "img_id", "diagnostic")
    if metadata is None:
        return None
    # Lesion ids are unique only within a patient.
    patients, lesions = (
        normalize_codes(get_column(metadata, name)) for name in ("patient_id", "lesion_id")
    )
    qualified_ids = patients.map(str) + "_" + lesions.map(str)
    metadata = metadata.assign(
        **{str(lesions.name): qualified_ids.where(patients.notna() & lesions.notna())}
    )
    dataset = build_dataset(
        source,
        metadata,
        image_column="img_id",
        labels=map_codes(metadata, "diagnostic", LABEL_BY_CODE),
        lesion="lesion_id",
        patient="patient_id",
        sex="gender",
        age="age",
        skin_tone="fitspatrick",
        site="region",
    )
    return replace(
        dataset,
        layout="pad-ufes-20",
        name="PAD-UFES-20",
        licence="CC BY 4.0",
        credit="Pacheco et al. (2020)",
        kind="clinical",
    )
