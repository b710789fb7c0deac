"""The cluster ledger, which keeps each cluster's number and identity as a data set changes.

A ledger is a table with a row for each image that the data set has ever had, the current ones first
and in the store's order. Its columns are:

- `image` and `content`: the image's name and its content hash.
- `cluster`: its cluster's number.
- `origin`: the identity of its cluster when the image was added, which is an image name. It never
  changes, so a merged cluster has several. Splits hash it.
- `overlap`: whether it is in an external test set and is a near-duplicate of a main image.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from fairderm.data.store import Store
from fairderm.storage import write_atomically

STORE_DIGEST = "store_digest"


def look_up_images(table: pd.DataFrame, history: pd.DataFrame) -> pd.DataFrame:
    """Find the row of `history` for each image: by its name or, if it was renamed, its content.

    Args:
        table: N rows with the columns `image` and `content`.
        history: Rows with the same two columns, and any others. The first match is used.

    Returns:
        N rows of `history`, indexed like `table`. The row of an unknown image is null.
    """
    history = history.reset_index(drop=True)
    rows = pd.Series(np.nan, index=table.index)
    for column in ("image", "content"):
        keys = history[column].dropna().drop_duplicates()
        rows = rows.fillna(
            table[column].map(dict(zip(keys, keys.index, strict=True))).astype(float)
        )
    return history.reindex(rows.fillna(-1).astype(int)).set_axis(table.index)


def append_absent_images(table: pd.DataFrame, history: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `table`, then those of `history` whose `image` is not in `table`."""
    return pd.concat([table, history[~history["image"].isin(table["image"])]], ignore_index=True)


def start_ledger(table: pd.DataFrame) -> pd.DataFrame:
    """Return a ledger with the images and the cluster numbers of the store table `table`."""
    origins = table["image"].astype(str).groupby(table["cluster"]).transform("min")
    return table[["image", "content", "cluster"]].assign(origin=origins, overlap=False)


def update_ledger(table: pd.DataFrame, previous: pd.DataFrame | None) -> pd.DataFrame:
    """Number the clusters of a data set consistently with its previous ledger.

    A cluster keeps the number of its known images, the smallest if several clusters have merged. If
    a cluster was divided, the part with the smallest image name keeps the number. New clusters
    follow the known ones, in the order of their smallest image name.

    Args:
        table: N rows with the columns `image`, `content`, `overlap` and `cluster`, whose values
            only have to be equal within a cluster.
        previous: The previous ledger, or None.

    Returns:
        The new ledger, whose first N rows are those of `table`.
    """
    ledger = start_ledger(table).assign(overlap=table["overlap"])
    history = ledger[:0] if previous is None else previous
    known, first_names = look_up_images(ledger, history), ledger["origin"]

    number_by_first_name: dict[str, int] = {}
    used_numbers: set[int] = set()
    claims = pd.DataFrame({"first_name": first_names, "number": known["cluster"]}).dropna()
    for first_name, number in sorted(set(claims.itertuples(index=False, name=None))):
        if first_name not in number_by_first_name and number not in used_numbers:
            number_by_first_name[first_name] = int(number)
            used_numbers.add(number)
    new_names = sorted(set(first_names) - number_by_first_name.keys())
    next_number = int(history["cluster"].to_numpy().max(initial=-1)) + 1
    number_by_first_name |= {name: number for number, name in enumerate(new_names, next_number)}

    # A new image inherits an origin from the known images of its cluster.
    inherited_origins = known["origin"].groupby(first_names).transform("first")
    ledger = ledger.assign(
        cluster=first_names.map(number_by_first_name).astype(np.int64),
        origin=known["origin"].fillna(inherited_origins).fillna(first_names),
    )
    return append_absent_images(ledger, history)


def write_ledger(path: Path, ledger: pd.DataFrame, store: Store, scratch_directory: Path) -> None:
    """Write `ledger`, which describes `store`, to `path` through `scratch_directory`."""
    ledger = ledger.astype(dict.fromkeys(("image", "content", "origin"), str))
    ledger.attrs = {STORE_DIGEST: store.meta["digest"]}
    with write_atomically(path, scratch_directory) as temporary_path:
        ledger.to_parquet(temporary_path, index=False)


def read_ledger(path: Path) -> pd.DataFrame | None:
    """Read the ledger at `path`. Return None if there is none."""
    return pd.read_parquet(path) if path.exists() else None


def read_store_clusters(path: Path, store: Store) -> pd.DataFrame:
    """Return the rows of the ledger at `path` that describe `store`, indexed by store row.

    If the ledger is missing or was written for other data, they hold the store's own clusters.
    """
    ledger = read_ledger(path)
    if ledger is None or ledger.attrs.get(STORE_DIGEST) != store.meta["digest"]:
        return start_ledger(store.table)
    ledger.attrs = {}
    return ledger[: len(store.table)]
