"""Parse class names from columns, and recognize the positive class by its name."""

from collections.abc import Iterable

import pandas as pd

from fairderm.data.columns import get_table_name
from fairderm.data.values import normalize_categories, normalize_labels
from fairderm.errors import InputError

BOOLEAN_CLASSES = {"true": "1", "yes": "1", "1": "1", "false": "0", "no": "0", "0": "0"}
POSITIVE_NAMES = {
    "melanoma", "mel", "malignant", "cancer", "carcinoma", "positive", "pos", "abnormal",
    "suspicious", "disease", "yes", "true",
}  # fmt: skip
NEGATIVE_NAMES = {
    "benign", "nevus", "naevus", "nv", "normal", "healthy", "negative", "neg", "control", "other",
    "none", "no", "false", "0", "-1",
}  # fmt: skip
MAX_LISTED_VALUES = 8


def parse_classes(*columns: pd.Series) -> list[pd.Series]:
    """Return each of `columns` as class names, normalized jointly across the columns.

    If every value is a boolean, the classes are "0" and "1".

    Raises:
        InputError: A value is missing.
    """
    cells = pd.concat([column.astype(object) for column in columns], ignore_index=True)
    # UNK is a class of ISIC 2019.
    classes = normalize_labels(cells, keep=["unk"])
    casefolded = classes.map(str.casefold, na_action="ignore")
    if casefolded.isin(BOOLEAN_CLASSES).all():
        classes = casefolded.map(BOOLEAN_CLASSES)
    parsed_columns, start = [], 0
    for column in columns:
        parsed = column.astype(object)
        parsed[:] = classes.iloc[start : start + len(column)].to_numpy()
        if parsed.isna().any():
            position = int(parsed.isna().argmax())
            cell = column.iloc[position]
            raise InputError(
                f"{get_table_name(column)}, row {column.index[position]}: {column.name!r} is "
                f"{'empty' if pd.isna(cell) or not cell else repr(cell)}; expected a class. Fill "
                f"in or remove such cells ({classes.isna().sum()} in total)."
            )
        parsed_columns.append(parsed)
        start += len(column)
    return parsed_columns


def match_class(name: object, classes: Iterable[str]) -> str | None:
    """Return the one of the parsed `classes` that the user's `name` denotes, or None."""
    key = str(normalize_categories(pd.Series([name])).iloc[0]).casefold()
    class_by_key = {class_name.casefold(): class_name for class_name in classes}
    return class_by_key.get(key) or class_by_key.get(BOOLEAN_CLASSES.get(key, key))


def infer_positive_class(first: str, second: str) -> str | None:
    """Return the positive one of the classes `first` and `second`, or None if it is ambiguous."""

    def rate_name(name: str, other_name: str) -> int:
        name, other_name = name.casefold(), other_name.casefold()
        is_negation = name.startswith("no") and name.endswith(other_name)
        return (name in POSITIVE_NAMES) - (name in NEGATIVE_NAMES or is_negation)

    difference = rate_name(first, second) - rate_name(second, first)
    if not difference:
        return None
    return first if difference > 0 else second


def format_values(values: pd.Series) -> str:
    """Return the most frequent of `values`, quoted and comma-separated, for a message."""
    quoted_values = [repr(value) for value in values.value_counts().index]
    suffix = ", ..." if len(quoted_values) > MAX_LISTED_VALUES else ""
    return ", ".join(quoted_values[:MAX_LISTED_VALUES]) + suffix
