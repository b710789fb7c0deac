"""Assignment of a data set's diagnoses to the positive and negative classes of a new study."""

import re
from collections.abc import Iterable

import pandas as pd

from fairderm.config.settings import DIAGNOSIS, TaskSettings
from fairderm.data.class_names import infer_positive_class
from fairderm.data.readers.pad_ufes import LABEL_BY_CODE
from fairderm.errors import InputError, format_suggestion
from fairderm.metrics.performance import ABSTAIN
from fairderm.study.study import slugify_text

REST_KEYWORD = "rest"
DEFAULT_TASK = TaskSettings()
MALIGNANT_LABELS = ("melanoma", "mel", "malignant", "cancer")
MAX_LISTED_CLASSES = 20
MAX_NAMED_CLASSES = 3
_CANCER_PATTERN = re.compile(
    r"(?!non|not?-|pre|benign)(\w+-)*(melanoma|carcinoma|sarcoma|lymphoma|cancer|malignan)[\w-]*"
)


def build_task(
    labels: pd.Series, positive: list[str], negative: list[str], name: str | None = None
) -> TaskSettings:
    """Return the binary task for `labels`, with defaults only where they are unambiguous.

    Args:
        labels: Each image's diagnosis.
        positive: The `--positive` classes, case-insensitive. May be empty.
        negative: The `--negative` classes, or `["rest"]` for all other classes. May be empty.
        name: The name of the positive class. By default, it is derived from `positive`.

    Raises:
        InputError: There are fewer than two classes, a named class does not occur, the two lists
            overlap or leave no negative class, a class cannot be assigned by default, or `name` is
            that of another class.
    """
    task = _assign_classes(sorted(set(map(str, labels.dropna()))), positive, negative)
    return task if name is None else _rename_task(task, name)


def _assign_classes(classes: list[str], positive: list[str], negative: list[str]) -> TaskSettings:
    if len(classes) < 2:
        raise InputError(f"The data has the classes {classes}; expected at least two classes.")
    is_rest_negative = negative == [REST_KEYWORD] and not _match_classes(classes, [REST_KEYWORD])
    negative = [] if is_rest_negative else _resolve_classes(classes, negative)
    positive = _resolve_classes(classes, positive) or _infer_positive(classes, negative)
    remaining = [name for name in classes if name not in positive]
    if not remaining:
        raise InputError(f"--positive has every class, {positive}. Leave at least one negative.")
    if overlap := sorted(set(positive) & set(negative)):
        raise InputError(f"{overlap} are in both --positive and --negative. Remove them from one.")

    is_melanoma = positive == _match_classes(classes, DEFAULT_TASK.positive)
    if not negative and not is_rest_negative:
        default_labels = DEFAULT_TASK.negative + DEFAULT_TASK.left_out if is_melanoma else []
        assigned = _match_classes(remaining, default_labels)
        if remaining == assigned and _match_classes(remaining, DEFAULT_TASK.negative):
            return _build_default_task(classes)
        if len(remaining) > 1:
            unassigned = [name for name in remaining if name not in assigned] or remaining
            raise InputError(
                f"The classes {unassigned[:MAX_LISTED_CLASSES]} have no default assignment. List "
                "classes with --positive and --negative; unlisted ones are excluded. "
                f"--negative {REST_KEYWORD} selects all that are not positive."
            )
    negative = negative or remaining
    external_negative = [
        name
        for name in DEFAULT_TASK.outside_negative
        if is_melanoma and not _match_classes(classes, [name])
    ]
    return TaskSettings(
        name=DEFAULT_TASK.name if is_melanoma else _choose_task_name(positive, classes),
        positive=positive,
        # Not "benign", because user-selected negative classes may be malignant.
        negative_name=negative[0] if len(negative) == 1 else "other",
        negative=negative,
        left_out=[name for name in remaining if name not in negative],
        outside_negative=negative + external_negative,
    )


def _match_classes(classes: list[str], names: Iterable[str]) -> list[str]:
    """Return the `classes` that equal one of `names`, ignoring case."""
    casefolded_names = {name.casefold() for name in names}
    return [name for name in classes if name.casefold() in casefolded_names]


def _resolve_classes(classes: list[str], names: list[str]) -> list[str]:
    """Like `_match_classes`, but accept codes such as BCC, and raise `InputError` for no match."""
    matches = []
    for name in names:
        standard_name = LABEL_BY_CODE.get(name.casefold(), name)
        match = _match_classes(classes, [name]) or _match_classes(classes, [standard_name])
        if not match:
            raise InputError(f"No image has the class {name!r}. {format_suggestion(name, classes)}")
        matches += match
    return _match_classes(classes, matches)


def _infer_positive(classes: list[str], negative: list[str]) -> list[str]:
    """Return the class that the names in `classes` mark as positive. Sizes never decide."""
    candidates = [name for name in classes if name not in negative]
    if len(candidates) == 1:
        return candidates
    for name in MALIGNANT_LABELS:
        if matches := _match_classes(candidates, [name]):
            return matches
    if len(classes) == 2 and (match := infer_positive_class(*classes)):
        return [match]
    raise InputError(
        f"The names {candidates[:MAX_LISTED_CLASSES]} do not say which class is positive. Set "
        "--positive to the class that the model should detect."
    )


def _is_cancer(name: str) -> bool:
    return bool(_CANCER_PATTERN.fullmatch(slugify_text(LABEL_BY_CODE.get(name.casefold(), name))))


def _choose_task_name(positive: list[str], classes: list[str]) -> str:
    """Return a name for the union of `positive` that is not one of the other `classes`."""
    if len(positive) == 1:
        return positive[0]
    other_classes = [name for name in classes if name not in positive]
    if all(map(_is_cancer, positive)) and not any(map(_is_cancer, other_classes)):
        return "cancer"
    if len(positive) > MAX_NAMED_CLASSES:
        return slugify_text(f"{positive[0]} and {len(positive) - 1} others")
    return slugify_text(" or ".join(positive))


def _rename_task(task: TaskSettings, name: str) -> TaskSettings:
    """Return `task` with the positive class `name`, the value of `--name`."""
    reserved_names = [DIAGNOSIS, ABSTAIN, task.negative_name, *task.negative, *task.left_out]
    if not name.strip() or _match_classes(reserved_names, [name.strip()]):
        raise InputError(
            f"--name is {name!r}; expected a name for the positive class that is none of "
            f"{list(dict.fromkeys(reserved_names))[:MAX_LISTED_CLASSES]}."
        )
    return task.model_copy(update={"name": name.strip()})


def _build_default_task(classes: list[str]) -> TaskSettings:
    """Return `DEFAULT_TASK` with its labels in the letter case of `classes`."""
    spellings = {name.casefold(): name for name in classes}
    return DEFAULT_TASK.model_copy(
        update={
            key: [spellings.get(name, name) for name in getattr(DEFAULT_TASK, key)]
            for key in ("positive", "negative", "left_out", "outside_negative")
        }
    )
