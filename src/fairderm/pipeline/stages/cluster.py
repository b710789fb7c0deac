"""The `cluster` stage, which groups the images that must stay on one side of every split."""

import logging
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import pandas as pd

from fairderm.config.settings import MAIN
from fairderm.data.clusters import link_clusters
from fairderm.data.ledger import read_ledger, update_ledger, write_ledger
from fairderm.data.store import Store
from fairderm.errors import InputError
from fairderm.storage import compute_hash
from fairderm.study.study import Study

log = logging.getLogger(__name__)

MAX_LISTED_CONFLICTS = 20
MAX_LISTED_IMAGES = 6


def run_stage(study: Study) -> None:
    """Link ids, identical files and near-duplicates, and update each data set's cluster ledger."""
    settings, entries, notes = study.settings, {}, []
    # Not `study.load_store`, whose clusters include the links of the previous run.
    stores = {
        name: Store(study.get_store_directory(name)) for name in study.read_index("prepare")["data"]
    }
    # Comparing an external set can verify more pairs of main images, so the main set comes last.
    for name, store in sorted(stores.items(), key=lambda item: item[0] == MAIN):
        compared_stores = [store, stores[MAIN]] if name in settings.outside else [store]
        pairs, row_count = _find_pairs(study, compared_stores), len(store.table)
        is_within = pairs < row_count
        overlap_rows = pairs[is_within[:, 0] & ~is_within[:, 1], 0]
        duplicate_sets = _link_pairs(pairs[is_within.all(axis=1)], store.table["content"])
        table = store.table.assign(
            cluster=link_clusters(store.table["cluster"], duplicate_sets),
            overlap=store.table.index.isin(overlap_rows),
        )
        if table["overlap"].all():
            raise InputError(
                f"Every image of outside.{name} is a near-duplicate of a training image. "
                "Use another external test set."
            )
        path = study.get_ledger_path(name)
        ledger = update_ledger(table, read_ledger(path))
        write_ledger(path, ledger, store, study.scratch)
        entries[name] = _summarize_clusters(name, table, duplicate_sets) | {
            "digest": compute_hash(ledger[:row_count].to_csv())
        }
        notes += _list_notes(name, entries[name])
    for note in notes:
        log.warning(note)
    study.write_index("cluster", data=entries, notes=notes)


def _find_pairs(study: Study, stores: Sequence[Store]) -> np.ndarray:
    """Return the K x 2 near-duplicate pairs among the concatenated rows of `stores`."""
    settings = study.settings
    if not settings.data.near_duplicates:
        return np.empty((0, 2), np.int64)
    from fairderm.duplicates import detection  # It imports torch, which is slow.

    table = pd.concat([store.table[["aspect", "content"]] for store in stores])
    images = [image for store in stores for image in store.images]  # Views: nothing is read.
    return detection.find_duplicate_pairs(
        cast(np.ndarray, images),
        table["aspect"].to_numpy(),
        table["content"].tolist(),
        cache_directory=study.scratch / "duplicates",
        pretrained=settings.model.pretrained,
        weights=study.get_weights_path(detection.BACKBONE),
        device=settings.compute.device,
    )


def _link_pairs(pairs: np.ndarray, contents: pd.Series) -> pd.Series:
    """Label the sets of rows that are connected by `pairs` (K, 2) or by equal `contents`."""
    # Each pair adds two rows, which repeat the contents of its images and have a common id.
    rows = np.arange(len(contents))
    ids = pd.concat([contents, contents.iloc[pairs.ravel()]], ignore_index=True)
    pair_ids = pd.Series(np.concatenate([rows, len(rows) + np.arange(len(pairs)).repeat(2)]))
    return pd.Series(link_clusters(ids, pair_ids)[rows])


def _summarize_clusters(
    name: str, table: pd.DataFrame, duplicate_sets: pd.Series
) -> dict[str, Any]:
    """Return the counts of the data set `name`, and log them with its conflicting labels."""
    is_conflicting = table["label"].groupby(duplicate_sets).transform("nunique") > 1
    conflicts = [rows for _, rows in table[is_conflicting].groupby(duplicate_sets)]
    summary = {
        "clusters": table["cluster"].nunique(),
        "largest_cluster": int(table["cluster"].value_counts().max()),
        "duplicate_images": int(duplicate_sets.duplicated(keep=False).sum()),
        "conflicting_duplicates": len(conflicts),
        "overlap": int(table["overlap"].sum()),
    }
    log.info(
        "%s: %d images in %d clusters, the largest of %d. %d images have a duplicate.",
        *(name, len(table), summary["clusters"]),
        *(summary["largest_cluster"], summary["duplicate_images"]),
    )
    for rows in conflicts[:MAX_LISTED_CONFLICTS]:
        # The first image of each label comes first, so that a truncated list shows the conflict.
        listed_rows = rows.iloc[np.argsort(rows["label"].duplicated(), kind="stable")]
        images = listed_rows[["image", "label"]].fillna("unlabelled")[:MAX_LISTED_IMAGES]
        description = ", ".join(f"{image} ({label})" for image, label in images.to_numpy())
        log.warning("  Duplicates with conflicting labels: %s", description)
    return summary


def _list_notes(name: str, summary: dict[str, Any]) -> list[str]:
    notes = []
    if count := summary["conflicting_duplicates"]:
        notes.append(
            f"In {name}, {count} set(s) of duplicate images have conflicting labels. "
            "`fairderm data duplicates` lists them."
        )
    if count := summary["overlap"]:
        notes.append(f"{name} excludes {count} near-duplicate(s) of the main data set's images.")
    return notes
