"""Read ISIC 2018 task 3: HAM10000's images, with one-hot diagnoses and a table of lesion ids."""

import logging
from dataclasses import replace

from fairderm.data.columns import get_table_name
from fairderm.data.dataset import Dataset, build_dataset
from fairderm.data.joins import join_table
from fairderm.data.labels import decode_one_hot
from fairderm.data.readers.ham10000 import LABEL_BY_CODE
from fairderm.data.roles import find_role_column
from fairderm.data.source import Source

log = logging.getLogger(__name__)

LABEL_BY_COLUMN = {code.upper(): label for code, label in LABEL_BY_CODE.items()}


def read_layout(source: Source) -> Dataset | None:
    """Return ISIC 2018 task 3 from `source`, or None if the layout does not match.

    Raises:
        InputError: A diagnosis is not one-hot.
    """
    ground_truth = source.find_table("image", *LABEL_BY_COLUMN, prefer="training")
    if ground_truth is None or find_role_column(ground_truth, "label"):
        return None
    if source.root.name.lower().endswith("_groundtruth"):
        # The table and the images are unpacked into sibling directories.
        source = source.open_path(source.path, root=source.root.parent)
    labels = decode_one_hot(ground_truth, LABEL_BY_COLUMN, allow_unlabelled=False)
    groupings = source.find_related_table("image", "lesion_id", prefer="grouping")
    metadata, unmatched_count = ground_truth, len(ground_truth)
    if groupings is None:
        log.warning(
            "ISIC2018_Task3_Training_LesionGroupings.csv is not beside %s. Without its lesion ids, "
            "images of one lesion can be on both sides of a split.",
            get_table_name(ground_truth),
        )
    else:
        metadata, unmatched_count = join_table(ground_truth, groupings, [("image", "image")])
    dataset = build_dataset(
        source, metadata, image_column="image", labels=labels, lesion="lesion_id"
    )
    dataset.problems["rows_without_metadata"] = unmatched_count
    return replace(
        dataset,
        layout="isic2018-task3",
        name="ISIC 2018 task 3",
        licence="CC BY-NC 4.0",
        credit="Tschandl, Rosendahl and Kittler (2018); Codella et al. (2019)",
        kind="dermoscopic",
    )
