"""The input of every reader: a data set's directory, or a table in it."""

import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import pandas as pd

from fairderm.data.columns import find_column, get_table_name
from fairderm.data.files import list_files
from fairderm.data.result_tables import is_result_table
from fairderm.data.roles import normalize_column_overrides
from fairderm.data.tables import TABLE_SUFFIXES, read_table
from fairderm.errors import InputError

log = logging.getLogger(__name__)

_MAX_TABLE_DEPTH = 3


class Source:
    """The files and tables at a path, cached so that all readers reuse one scan.

    Attributes:
        path: A directory or a table file.
        root: The directory that contains the images. By default `path`, or a table's parent.
        column_overrides: The header that the user specified for each column role.
        disabled_roles: The roles that the user turned off.
        encoding: The encoding of tables that are not UTF-8 or UTF-16.
        table_errors: The errors of the unreadable tables that were skipped so far.
    """

    def __init__(
        self,
        path: Path,
        columns: Mapping[str, str | None] | None = None,
        encoding: str | None = None,
        root: Path | None = None,
    ) -> None:
        self.path = path
        self.root = root or (path if path.is_dir() else path.parent)
        self._columns = normalize_column_overrides(columns)
        self.column_overrides = {role: header for role, header in self._columns.items() if header}
        self.disabled_roles = set(self._columns) - set(self.column_overrides)
        self.encoding = encoding
        self.table_errors: list[InputError] = []

    def open_path(self, path: Path, root: Path | None = None) -> "Source":
        """Return a source for `path` and `root`, with this one's columns and encoding."""
        return Source(path, self._columns, self.encoding, root)

    @cached_property
    def files(self) -> list[str]:
        """The sorted paths of all files, relative to `root`."""
        return list_files(self.root)

    @cached_property
    def tables(self) -> list[pd.DataFrame]:
        """The table at `path`, or every readable table in the directory's top three levels."""
        return (
            [read_table(self.path, self.encoding)] if self.path.is_file() else self._read_tables()
        )

    @cached_property
    def related_tables(self) -> list[pd.DataFrame]:
        """`tables`, and if `path` is a table, the other tables below `root` as well."""
        return [*self.tables, *self._read_tables()] if self.path.is_file() else self.tables

    def _read_tables(self) -> list[pd.DataFrame]:
        """Read the tables below `root`, except the one at `path` and fairderm's own results."""
        tables = []
        for file in self.files:
            # HAM10000's table is distributed without a file suffix.
            is_table = file.lower().endswith((*TABLE_SUFFIXES, "_metadata"))
            path = self.root / file
            if not is_table or file.count("/") >= _MAX_TABLE_DEPTH or path == self.path:
                continue
            try:
                if not (path.is_file() and is_result_table(path)):
                    tables.append(read_table(path, self.encoding))
            except InputError as error:
                self.table_errors.append(error)
        return tables

    def has_table(self, *headers: str) -> bool:
        """Return whether any of `tables` has all of `headers`."""
        return bool(_filter_tables(self.tables, headers))

    def find_table(self, *headers: str, prefer: str | None = None) -> pd.DataFrame | None:
        """Return the one of `tables` that has all of `headers`, or None.

        `prefer` and the errors are those of `select_unique_table`.
        """
        return self.select_unique_table(_filter_tables(self.tables, headers), prefer)

    def find_related_table(self, *headers: str, prefer: str | None = None) -> pd.DataFrame | None:
        """Like `find_table`, but search `related_tables` if `tables` has no match."""
        candidates = _filter_tables(self.tables, headers) or _filter_tables(
            self.related_tables, headers
        )
        return self.select_unique_table(candidates, prefer)

    def select_unique_table(
        self, candidates: list[pd.DataFrame], prefer: str | None = None
    ) -> pd.DataFrame | None:
        """Return the first of `candidates`, or None if there are none.

        Args:
            candidates: Tables of this source.
            prefer: Lower-case text. If some file names contain it, the others are ignored.

        Raises:
            InputError: The remaining candidates are not all equal.
        """
        preferred = [
            table
            for table in candidates
            if prefer and prefer in Path(get_table_name(table)).name.lower()
        ]
        if preferred and len(preferred) < len(candidates):
            log.info("Of several tables, reading %s.", get_table_name(preferred[0]))
            candidates = preferred
        if any(not table.equals(candidates[0]) for table in candidates[1:]):
            raise InputError(
                f"{self.path} contains several tables that could list its images: "
                f"{', '.join(map(get_table_name, candidates))}. Specify the path of one."
            )
        return candidates[0] if candidates else None


def _filter_tables(tables: list[pd.DataFrame], headers: tuple[str, ...]) -> list[pd.DataFrame]:
    return [table for table in tables if all(find_column(table, name) for name in headers)]
