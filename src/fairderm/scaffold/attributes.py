"""Selection of a new study's artifacts, confounders and sensitive attributes."""

from collections.abc import Mapping

import pandas as pd

from fairderm.config.settings import ARTIFACTS, SENSITIVE, SensitiveAttribute
from fairderm.data.attributes import find_attribute, get_image_ids
from fairderm.data.columns import find_column
from fairderm.data.dataset import RESERVED
from fairderm.data.groups import assign_groups
from fairderm.data.roles import find_id_columns
from fairderm.data.tables import read_table
from fairderm.data.values import parse_column
from fairderm.errors import InputError, format_suggestion
from fairderm.snapshots.sources import DataSource

MIN_GROUP_SIZE = 20
MAX_CATEGORY_COUNT = 10
# Columns of an artifact table to ignore. The published table has a diagnosis column `vasc`.
NON_ARTIFACT_COLUMNS = ("label", "label_string", "diagnosis", "split", "vasc")


def list_artifact_names(source: DataSource, requested_names: list[str]) -> list[str]:
    """Return the value of `artifacts.names`: the columns to join from the artifact table.

    Args:
        source: The main data set.
        requested_names: The values of `--confounders` and `--sensitive`.

    Returns:
        `ARTIFACTS`, or the scores and categories of an artifact table that has none of them,
        followed by any other of its columns in `requested_names`.
    """
    if "artifacts" not in source.annotations:
        return ARTIFACTS
    options = source.reader_options
    table = read_table(source.annotations["artifacts"], options["encoding"])
    table = table.drop(columns=get_image_ids(table, options["columns"].get("image")).name)
    names = ARTIFACTS
    if not any(find_column(table, name) for name in ARTIFACTS):
        ignored_columns = {
            *NON_ARTIFACT_COLUMNS,
            *RESERVED,
            *map(str.lower, find_id_columns(table)),
        }
        names = [
            header
            for header in table
            if header.lower() not in ignored_columns and _can_be_artifact(table, header)
        ]
    listed_table = pd.DataFrame(columns=names)
    return names + [
        name
        for name in dict.fromkeys(requested_names)
        if find_column(table, name) and not find_column(listed_table, name)
    ]


def _is_score(values: pd.Series) -> bool:
    """Return whether the parsed `values` are numbers from 0 to 1."""
    return values.dtype == float and bool(values.dropna().between(0, 1).all())


def select_confounders(
    table: pd.DataFrame, artifact_names: list[str], requested_names: list[str]
) -> list[str]:
    """Return the value of `trap.attributes`.

    Args:
        table: The data set's table, with parsed artifact columns.
        artifact_names: The artifacts that have or will have values.
        requested_names: The resolved `--confounders`. They are added to `artifact_names`, unless
            they include an artifact's score, and so select among them.
    """
    if any(name in artifact_names and _is_score(table[name]) for name in requested_names):
        return requested_names
    return list(dict.fromkeys(artifact_names + requested_names))


def resolve_attributes(
    attributes: pd.DataFrame, names: list[str], flag: str, headers: Mapping[str, str]
) -> list[str]:
    """Return the distinct columns of `attributes` that match `names`, the values of `flag`.

    A name may be the original header of a column, which `headers` gives for each role.

    Raises:
        InputError: A name matches no column.
    """
    roles = {header.casefold(): role for role, header in headers.items()}
    matches = []
    for name in names:
        # A reader prefixes a column that is turned off, if its header is reserved.
        match = find_attribute(attributes, roles.get(name.casefold(), name)) or find_column(
            attributes, f"own {name}"
        )
        if match is None:
            hint = (
                format_suggestion(name, attributes.columns)
                if len(attributes.columns)
                else "Add it to your table."
            )
            raise InputError(f"{flag}: the data has no column {name!r} to use. {hint}")
        matches.append(match)
    return list(dict.fromkeys(matches))


def select_sensitive_attributes(
    table: pd.DataFrame, requested_names: list[str], columns: Mapping[str, str | None]
) -> tuple[dict[str, SensitiveAttribute], list[str]]:
    """Return the value of `sensitive`, and those of its keys that have groups to compare.

    Args:
        table: The data set's table.
        requested_names: The resolved `--sensitive` columns.
        columns: The setting `data.columns`. A role that is None there is left out.

    Raises:
        InputError: One of `requested_names` does not have two groups of `MIN_GROUP_SIZE` images.
    """
    sensitive = {name: value for name, value in SENSITIVE.items() if columns.get(name, name)}
    sensitive |= {
        name: SensitiveAttribute(column=name) for name in requested_names if name not in sensitive
    }
    auditable_names = [name for name in sensitive if _has_two_groups(table, sensitive[name])]
    for name in requested_names:
        if name not in auditable_names:
            raise InputError(
                f"--sensitive: {name!r} does not have two groups of at least {MIN_GROUP_SIZE} "
                "images. Merge small groups, or choose another column."
            )
    return sensitive, auditable_names


def _can_be_artifact(table: pd.DataFrame, header: str) -> bool:
    """Return whether column `header` has scores or a few repeated categories, unlike a name."""
    values = parse_column(table, header)
    return _is_score(values) or values.nunique() <= min(MAX_CATEGORY_COUNT, values.count() / 2)


def _has_two_groups(table: pd.DataFrame, attribute: SensitiveAttribute) -> bool:
    if attribute.column not in table:
        return False
    group_sizes = assign_groups(table[attribute.column], attribute.cut).value_counts()
    return (group_sizes >= MIN_GROUP_SIZE).sum() > 1
