"""Read ISIC 2019: a ground truth table of one-hot diagnoses, and a metadata table."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import pandas as pd

from fairderm.data import diagnoses
from fairderm.data.columns import find_column, get_table_name
from fairderm.data.dataset import Dataset, build_dataset
from fairderm.data.joins import join_table
from fairderm.data.labels import decode_one_hot
from fairderm.data.source import Source

log = logging.getLogger(__name__)

LABEL_BY_COLUMN = {
    "MEL": diagnoses.MELANOMA,
    "NV": diagnoses.NEVUS,
    "BCC": diagnoses.BASAL_CELL_CARCINOMA,
    "AK": diagnoses.ACTINIC_KERATOSIS,
    "BKL": diagnoses.BENIGN_KERATOSIS,
    "DF": diagnoses.DERMATOFIBROMA,
    "VASC": diagnoses.VASCULAR_LESION,
    "SCC": diagnoses.SQUAMOUS_CELL_CARCINOMA,
}
GROUND_TRUTH_COLUMNS = ("image", *LABEL_BY_COLUMN)
METADATA_COLUMNS = ("image", "age_approx", "anatom_site_general", "lesion_id")


def read_layout(source: Source) -> Dataset | None:
    """Return ISIC 2019 from `source`, or None if the layout does not match.

    Raises:
        InputError: A diagnosis is not one-hot, or the metadata has conflicting rows for an image.
    """
    ground_truth = source.find_table(*GROUND_TRUTH_COLUMNS)
    metadata = source.find_table(*METADATA_COLUMNS)
    if ground_truth is not None and metadata is None:
        # Search by file name, so that a corrupt or incomplete metadata table is not ignored.
        metadata = _find_sibling_table(
            source, Path(get_table_name(ground_truth)), "metadata", ("image",)
        )
    elif source.path.is_file() and metadata is not None and ground_truth is None:
        ground_truth = _find_sibling_table(source, source.path, "groundtruth", GROUND_TRUTH_COLUMNS)
    if ground_truth is None:
        return None
    if metadata is None:
        log.warning(
            "ISIC_2019_Training_Metadata.csv is missing from the directory of %s. Without its "
            "lesion ids, images of one lesion can be on both sides of a split.",
            get_table_name(ground_truth),
        )
        joined_table, unmatched_count = ground_truth, len(ground_truth)
    else:
        joined_table, unmatched_count = join_table(ground_truth, metadata, [("image", "image")])
    label_by_column = LABEL_BY_COLUMN | (
        {"UNK": "other"} if find_column(ground_truth, "UNK") else {}
    )
    dataset = build_dataset(
        source,
        joined_table,
        image_column="image",
        labels=decode_one_hot(ground_truth, label_by_column, allow_unlabelled=False),
        lesion="lesion_id",
        sex="sex",
        age="age_approx",
        site="anatom_site_general",
    )
    return replace(
        dataset,
        layout="isic2019",
        name="ISIC 2019",
        licence="CC BY-NC 4.0",
        credit="ViDIR Group, Medical University of Vienna (HAM10000); Hospital Clínic de "
        "Barcelona (BCN20000); the MSK data set",
        kind="dermoscopic",
        problems=dataset.problems | {"rows_without_metadata": unmatched_count},
    )


def _find_sibling_table(
    source: Source, path: Path, keyword: str, headers: tuple[str, ...]
) -> pd.DataFrame | None:
    """Return a table in the directory of `path` that has `keyword` in its name and `headers`."""
    for file in sorted(path.parent.iterdir(), reverse=True):
        if file.is_file() and re.match(f"isic.*2019.*{keyword}", file.name, re.IGNORECASE):
            table = source.open_path(file).find_table(*headers)
            if table is not None:
                return table
    return None
