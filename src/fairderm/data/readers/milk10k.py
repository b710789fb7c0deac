"""Read MILK10k: a clinical and a dermoscopic image of each lesion, with one-hot diagnoses."""

from dataclasses import replace

from fairderm.data import diagnoses
from fairderm.data.columns import find_column, get_table_name, select_columns
from fairderm.data.dataset import Dataset, build_dataset
from fairderm.data.joins import join_table
from fairderm.data.labels import decode_one_hot
from fairderm.data.source import Source

METADATA_COLUMNS = ("lesion_id", "isic_id", "skin_tone_class")
GROUND_TRUTH_COLUMNS = ("lesion_id", "MEL", "NV")
LABEL_BY_COLUMN = {
    "AKIEC": diagnoses.ACTINIC_KERATOSIS,
    "BCC": diagnoses.BASAL_CELL_CARCINOMA,
    "BEN_OTH": "other benign",
    "BKL": diagnoses.BENIGN_KERATOSIS,
    "DF": diagnoses.DERMATOFIBROMA,
    "INF": "inflammatory or infectious",
    "MAL_OTH": "other malignant",
    "MEL": diagnoses.MELANOMA,
    "NV": diagnoses.NEVUS,
    "SCCKA": diagnoses.SQUAMOUS_CELL_CARCINOMA,
    "VASC": diagnoses.VASCULAR_LESION,
}
# `skin_tone_class` runs from 0, very dark, to 5, very light, so it is not a Fitzpatrick type.
EXTRA_COLUMNS = ("skin_tone_class", "image_type", "image_manipulation")


def read_layout(source: Source) -> Dataset | None:
    """Return MILK10k from `source`, or None if the layout does not match.

    Raises:
        InputError: A diagnosis is not one-hot, or a lesion has two different diagnoses.
    """
    if not (source.has_table(*METADATA_COLUMNS) or source.has_table(*GROUND_TRUTH_COLUMNS)):
        return None
    metadata = source.find_related_table(*METADATA_COLUMNS, prefer="training")
    ground_truth = source.find_related_table(*GROUND_TRUTH_COLUMNS, prefer="groundtruth")
    if metadata is None or ground_truth is None:
        return None
    label_by_column = {
        name: label for name, label in LABEL_BY_COLUMN.items() if find_column(ground_truth, name)
    }
    lesion_labels = select_columns(ground_truth, "lesion_id").assign(
        decoded_label=decode_one_hot(ground_truth, label_by_column, allow_unlabelled=False)
    )
    lesion_labels.attrs["path"] = get_table_name(ground_truth)
    metadata, _ = join_table(metadata, lesion_labels, [("lesion_id", "lesion_id")])
    score_columns = [header for header in metadata if header.startswith("MONET_")]
    dataset = build_dataset(
        source,
        metadata,
        image_column="isic_id",
        labels=metadata["decoded_label"],
        extra_columns=select_columns(metadata, *EXTRA_COLUMNS, *score_columns),
        lesion="lesion_id",
        sex="sex",
        age="age_approx",
        site="site",
    )
    return replace(
        dataset, layout="milk10k", name="MILK10k", licence="CC BY-NC 4.0", credit="MILK study team"
    )
