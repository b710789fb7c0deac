"""Stream rows to a `.npy` file, in bounded memory."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import numpy as np


def write_rows(path: Path, rows: Iterable[np.ndarray], row_count: int) -> None:
    """Write the array whose rows are `rows`.

    Args:
        path: The `.npy` file to write.
        rows: Arrays of one shape and dtype.
        row_count: The number of `rows`, at least 1.
    """
    iterator = iter(rows)
    first_row = next(iterator)
    header = {
        "descr": np.lib.format.dtype_to_descr(first_row.dtype),
        "fortran_order": False,
        "shape": (row_count, *first_row.shape),
    }
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(row.tobytes() for row in itertools.chain([first_row], iterator))
