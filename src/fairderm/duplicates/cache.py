"""An SQLite database of keypoints, embeddings and verified pairs, keyed by image content."""

import sqlite3
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fairderm.duplicates.keypoints import DESCRIPTOR_LENGTH, Keypoints
from fairderm.errors import InputError

SCHEMA = """
CREATE TABLE IF NOT EXISTS keypoints (
    key TEXT PRIMARY KEY, positions BLOB, frames BLOB, descriptors BLOB
);
CREATE TABLE IF NOT EXISTS embeddings (model TEXT, key TEXT, vector BLOB, PRIMARY KEY (model, key));
CREATE TABLE IF NOT EXISTS pairs (
    first_key TEXT, second_key TEXT, evidence INTEGER, PRIMARY KEY (first_key, second_key)
) WITHOUT ROWID;
"""


class DetectionCache:
    """The database at `path`, created if absent. Each write is one transaction.

    Raises:
        InputError: The file is not a database.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.connection = sqlite3.connect(path, timeout=60)
        try:
            self.connection.executescript(SCHEMA)
        except sqlite3.DatabaseError as error:
            self.close()
            raise InputError(f"The cache {path} cannot be opened ({error}). Delete it.") from error

    def close(self) -> None:
        """Close the connection."""
        self.connection.close()

    def list_keypoint_keys(self) -> set[str]:
        """Return the keys of the images that have stored keypoints."""
        return {key for (key,) in self.connection.execute("SELECT key FROM keypoints")}

    def read_keypoints(self, key: str) -> Keypoints:
        """Return the stored keypoints of the image `key`."""
        positions, frames, descriptors = self.connection.execute(
            "SELECT positions, frames, descriptors FROM keypoints WHERE key = ?", (key,)
        ).fetchone()
        return Keypoints(
            np.frombuffer(positions, np.complex64),
            np.frombuffer(frames, np.complex64),
            np.frombuffer(descriptors, np.uint8).reshape(-1, DESCRIPTOR_LENGTH),
        )

    def write_keypoints(self, keypoints_by_key: dict[str, Keypoints]) -> None:
        """Store `keypoints_by_key`."""
        self._insert_rows(
            "keypoints VALUES (?, ?, ?, ?)",
            (
                (key, item.positions.tobytes(), item.frames.tobytes(), item.descriptors.tobytes())
                for key, item in keypoints_by_key.items()
            ),
        )

    def read_embeddings(self, model: str) -> dict[str, np.ndarray]:
        """Return {key: embedding} for the weights identified by `model`."""
        rows = self.connection.execute(
            "SELECT key, vector FROM embeddings WHERE model = ?", (model,)
        )
        return {key: np.frombuffer(vector, np.float32) for key, vector in rows}

    def write_embeddings(self, model: str, embeddings_by_key: dict[str, np.ndarray]) -> None:
        """Store the float32 `embeddings_by_key` for the weights identified by `model`."""
        self._insert_rows(
            "embeddings VALUES (?, ?, ?)",
            ((model, key, vector.tobytes()) for key, vector in embeddings_by_key.items()),
        )

    def read_verdicts(self) -> Iterable[tuple[str, str, int]]:
        """Return (first key, second key, evidence) for each verified pair."""
        return self.connection.execute("SELECT * FROM pairs")

    def write_verdicts(self, verdicts: Iterable[tuple[str, str, int]]) -> None:
        """Store `verdicts`, in the format of `read_verdicts`."""
        self._insert_rows("pairs VALUES (?, ?, ?)", verdicts)

    def _insert_rows(self, target: str, rows: Iterable[tuple[object, ...]]) -> None:
        with self.connection:
            self.connection.executemany(f"INSERT OR REPLACE INTO {target}", rows)
