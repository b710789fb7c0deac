"""Recognize the tables that fairderm's commands write, by their header."""

import csv
import re
from pathlib import Path

_MAX_HEADER_LENGTH = 2**16
_PREDICTIONS = r"prediction(\|status)?(\|p_[^|]*){2,}(\|status)?"
# A table with any other column, such as labels that a user added to predictions, is the user's.
_HEADER_PATTERN = re.compile(
    rf"image\|{_PREDICTIONS}"  # predict
    rf"|image\|label\|{_PREDICTIONS}\|lesion(\|.*)?"  # evaluate, which appends the groups
    r"|image\|cluster"  # data duplicates
)


def is_result_table(path: Path) -> bool:
    """Return whether `path` is the CSV of `predict`, `evaluate` or `data duplicates`."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        header = next(csv.reader([file.readline(_MAX_HEADER_LENGTH)]), [])
    return bool(_HEADER_PATTERN.fullmatch("|".join(header)))
