"""Normalize image ids, which tables list with or without a file suffix."""

import pandas as pd

from fairderm.data.files import IMAGE_SUFFIX_PATTERN


def normalize_image_ids(ids: pd.Series) -> pd.Series:
    """Return `ids` as join keys, without file suffix or `_downsampled`. Nulls stay null."""
    return ids.astype(object).map(
        lambda image_id: IMAGE_SUFFIX_PATTERN.sub("", str(image_id)), na_action="ignore"
    )
