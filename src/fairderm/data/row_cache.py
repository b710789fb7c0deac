"""A cache of array rows by key, which reads existing arrays and keeps no second copy of them."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from fairderm.storage import HASH_LENGTH, write_atomically


class RowCache:
    """Rows of one shape and dtype, each identified by a hash.

    Existing rows stay in their arrays. New rows are appended to a checkpoint file, so that an
    interrupted process loses none. The file is an empty `.npy` array, whose structured dtype
    describes the records that follow it.

    Args:
        checkpoint_path: The checkpoint file. If it exists, its complete records are in the cache.
    """

    def __init__(self, checkpoint_path: Path) -> None:
        self.checkpoint_path = checkpoint_path
        # An array of None stands for the checkpoint, which is mapped again after it has grown.
        self._locations: dict[str, tuple[np.ndarray | None, int]] = {}
        self._records: np.ndarray | None = None
        self._record_count = 0
        if checkpoint_path.exists():
            self._index_records(self._map_checkpoint()["key"].astype(str).tolist())

    def __contains__(self, key: object) -> bool:
        return key in self._locations

    def __getitem__(self, key: str) -> np.ndarray:
        array, row = self._locations[key]
        return self._map_checkpoint()["row"][row] if array is None else array[row]

    def add_array(self, keys: Iterable[str | None], array: np.ndarray) -> None:
        """Add the rows of `array` without copying them. Keys that are cached already are ignored.

        Args:
            keys: The key of each of the N rows, or a missing value to omit that row.
            array: N rows, usually a memory map.
        """
        for row, key in zip(range(len(array)), keys, strict=True):
            if isinstance(key, str):
                self._locations.setdefault(key, (array, row))

    def append_rows(self, keys: Sequence[str], rows: np.ndarray) -> None:
        """Add new `rows` under `keys`, which are results of `compute_hash`, and checkpoint them."""
        dtype = [("key", f"S{HASH_LENGTH}"), ("row", rows.dtype, rows.shape[1:])]
        records = np.empty(len(keys), dtype)
        records["key"], records["row"] = keys, rows
        if not self.checkpoint_path.exists():
            with write_atomically(self.checkpoint_path) as path, path.open("wb") as file:
                np.save(file, records[:0])
        with self.checkpoint_path.open("ab") as file:
            file.write(records.tobytes())
        self._records = None
        self._index_records(keys)

    def _index_records(self, keys: Sequence[str]) -> None:
        self._locations |= {key: (None, row) for row, key in enumerate(keys, self._record_count)}
        self._record_count += len(keys)

    def _map_checkpoint(self) -> np.ndarray:
        """Memory-map the checkpoint, without the partial record that a killed process leaves."""
        if self._records is None:
            with self.checkpoint_path.open("r+b") as file:
                dtype, offset = np.load(file).dtype, file.tell()
                record_count = (self.checkpoint_path.stat().st_size - offset) // dtype.itemsize
                file.truncate(offset + record_count * dtype.itemsize)
            self._records = np.memmap(self.checkpoint_path, dtype, "r", offset, (record_count,))
        return self._records
