"""Read ISIC 2018, task 1: images and lesion masks, without diagnoses."""

from dataclasses import replace

import pandas as pd

from fairderm.data.dataset import Dataset, build_dataset
from fairderm.data.files import is_image, is_mask
from fairderm.data.source import Source

IMAGE_DIRECTORY_PREFIX = "isic2018_task1-2_"


def read_layout(source: Source) -> Dataset | None:
    """Return ISIC 2018 from `source`, or None if the layout does not match."""
    if source.path.is_file():
        return None
    root_name = source.root.resolve().name
    files = [
        file
        for file in source.files
        if IMAGE_DIRECTORY_PREFIX in f"{root_name}/{file}".lower()
        and is_image(file)
        and not is_mask(file)
    ]
    if not files:
        return None
    dataset = build_dataset(
        source, pd.DataFrame({"image": files}), image_column="image", labels=None, files=[*files]
    )
    return replace(
        dataset,
        layout="isic2018",
        name="ISIC 2018",
        licence="see LICENSE.txt in the download",
        credit="ISIC 2018 challenge, task 1 (Codella et al. 2019)",
        kind="dermoscopic",
    )
