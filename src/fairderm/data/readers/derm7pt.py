"""Read Derm7pt, which has a dermoscopic and a clinical image of each case."""

from dataclasses import replace
from pathlib import Path

from fairderm.data import diagnoses
from fairderm.data.columns import get_table_name
from fairderm.data.dataset import Dataset, build_dataset
from fairderm.data.source import Source
from fairderm.data.values import map_codes

MELANOMA_DEPTHS = ("in situ", "less than 0.76 mm", "0.76 to 1.5 mm", "more than 1.5 mm")
NEVUS_TYPES = ("clark", "reed or spitz", "dermal", "blue", "congenital", "combined", "recurrent")
UNCHANGED_LABELS = (
    diagnoses.BASAL_CELL_CARCINOMA,
    diagnoses.VASCULAR_LESION,
    diagnoses.DERMATOFIBROMA,
    "lentigo",
    "melanosis",
    "miscellaneous",
)
LABEL_BY_CODE = {
    "melanoma": diagnoses.MELANOMA,
    "melanoma metastasis": diagnoses.MELANOMA,
    **{f"melanoma ({depth})": diagnoses.MELANOMA for depth in MELANOMA_DEPTHS},
    **{f"{nevus_type} nevus": diagnoses.NEVUS for nevus_type in NEVUS_TYPES},
    "seborrheic keratosis": diagnoses.BENIGN_KERATOSIS,
    **{label: label for label in UNCHANGED_LABELS},
}
KIND_BY_COLUMN = {"derm": "dermoscopic", "clinic": "clinical"}


def read_layout(source: Source) -> Dataset | None:
    """Return one image kind of Derm7pt from `source`, or None if the layout does not match."""
    metadata = source.find_table("case_num", "diagnosis", *KIND_BY_COLUMN)
    if metadata is None:
        return None
    table_directory = Path(get_table_name(metadata)).parent
    if table_directory.name == "meta" and table_directory == source.root:
        source = source.open_path(table_directory.parent)
    # A study selects the clinical images through a symbolic link that is named after their column.
    default_column = source.path.name if source.path.name in KIND_BY_COLUMN else "derm"
    image_column = source.column_overrides.get("image", default_column)
    dataset = build_dataset(
        source,
        metadata,
        image_column=image_column,
        labels=map_codes(metadata, "diagnosis", LABEL_BY_CODE),
        lesion="case_num",
        sex="sex",
        site="location",
    )
    # The images of the other kind are unlisted by design.
    del dataset.problems["images_without_row"]
    return replace(
        dataset,
        layout="derm7pt",
        name=f"Derm7pt {KIND_BY_COLUMN[image_column]}",
        licence="see the terms at derm.cs.sfu.ca",
        credit="Kawahara et al. (2019)",
        kind=KIND_BY_COLUMN[image_column],
    )
