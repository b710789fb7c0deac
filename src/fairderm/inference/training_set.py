"""Keyed hashes of the images and patients that a model was fitted on."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from fairderm.data.store import Store
from fairderm.storage import write_atomically

TRAINING_SET_FILE = "training-set.safetensors"
MISSING = 0


def hash_rows(store: Store, key: str) -> np.ndarray:
    """Return N x 3 uint64 hashes for the rows of `store`: file, pixels, and patient or lesion.

    The pixels identify an image whose metadata was edited. A row without an id has `MISSING`.
    """
    table, salt = store.table, hashlib.sha256(key.encode())

    def hash_value(value: bytes | memoryview) -> int:
        state = salt.copy()
        state.update(value)
        return int.from_bytes(state.digest()[:8])

    subjects = table["patient"].where(table["patient"].notna(), table["lesion"])
    columns = [
        [hash_value(content.encode()) for content in table["content"]],
        [hash_value(store.images[row].data) for row in table.index],
        [hash_value(name.encode()) if isinstance(name, str) else MISSING for name in subjects],
    ]
    return np.array(columns, np.uint64).T


@dataclass(frozen=True)
class TrainingSet:
    """The images that a model was trained or calibrated on, and their patients."""

    key: str
    """The study's `data.pseudonym_key`."""
    hashes: np.ndarray

    @classmethod
    def from_row_hashes(cls, row_hashes: np.ndarray, key: str) -> Self:
        """Build the set from rows of `hash_rows(store, key)`."""
        return cls(key, np.unique(row_hashes[row_hashes != MISSING]))

    @classmethod
    def load_from(cls, directory: Path) -> Self | None:
        """Read the set of the model in `directory`. A model of release 0.1 has none."""
        if not (directory / TRAINING_SET_FILE).exists():
            return None
        with safe_open(directory / TRAINING_SET_FILE, "numpy") as file:
            return cls(file.metadata()["key"], file.get_tensor("hashes"))

    def save_to(self, directory: Path) -> None:
        """Write the set into the model directory `directory`."""
        with write_atomically(directory / TRAINING_SET_FILE) as temporary_path:
            temporary_path.write_bytes(save({"hashes": self.hashes}, {"key": self.key}))

    def contains(self, store: Store) -> np.ndarray:
        """Mark the rows of `store` whose image or patient is in the set.

        The ids in `store` must be pseudonyms under `key`.
        """
        return np.isin(hash_rows(store, self.key), self.hashes).any(axis=1)
