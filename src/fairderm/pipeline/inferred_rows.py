"""Reuse of inferred masks and artifact scores.

Inference differs by rounding between machines and library versions, and its results are part of
each run's cache key. So a row is inferred once, and kept while its image and model are unchanged.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from fairderm import versions
from fairderm.data.store import Store
from fairderm.storage import compute_hash, hash_file

KEY_COLUMN = "inference:key"


def compute_row_keys(store: Store, model_directory: Path) -> pd.Series:
    """Return a key for each image of `store` under the models below `model_directory`."""
    weights = sorted(map(hash_file, model_directory.rglob("weights.safetensors")))
    model_key = compute_hash(weights, store.meta["size"], versions.DECODING)
    return (model_key + store.table["content"].astype(str)).rename(KEY_COLUMN)


def find_stored_rows(keys: pd.Series, stored_keys: pd.Series) -> np.ndarray:
    """Return the index label in `stored_keys` of each of `keys`, or -1 where it is absent."""
    unique_keys = stored_keys.drop_duplicates()
    positions = pd.Index(unique_keys).get_indexer(keys)
    return np.append(unique_keys.index, -1)[positions]


def read_stored_table(path: Path) -> pd.DataFrame | None:
    """Read a stage's previous table. Return None if it is missing or has no row keys."""
    table = pd.read_parquet(path) if path.exists() else None
    return table if table is not None and KEY_COLUMN in table else None
