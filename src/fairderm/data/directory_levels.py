"""Read classes and other attributes from the directories that contain the images."""

import logging
import re

import pandas as pd

from fairderm.data.values import normalize_categories

log = logging.getLogger(__name__)

LEVEL_PREFIX = "directory_"
# A level is a candidate for the class if at least this fraction of the images is that deep.
MIN_LEVEL_COVERAGE = 0.9

_SPLIT_PATTERN = re.compile(
    r"((data|images?|split)[ _-]?)?(train(ing)?|val(id(ation)?)?|test(ing)?|eval|dev|hold[ _-]?out)"
    r"([ _-]?((data)?set|data|images?|imgs?|split|dir))?",
    re.IGNORECASE,
)
# Words that tell melanoma/North from North/melanoma, which have the same structure.
_DIAGNOSIS_PATTERN = re.compile(
    r"melanom|na?ev(us|i)|benign|malign|cancer|carcinom|keratos|fibrom|angiom|vascular|lentig"
    r"|eczem|psoria|dermatit|rosacea|vitiligo|tinea|urticaria|lichen|herpes|scabies|impetigo"
    r"|(?<![a-z])(mel|nv|bcc|scc|bkl|ak|akiec|df|vasc|acne|moles?|warts?|healthy|(ab)?normal"
    r"|positive|negative)(?![a-z])",
    re.IGNORECASE,
)


def read_directory_levels(files: list[str]) -> pd.DataFrame:
    """Return the directory names of `files`, with a column for each depth at which they differ.

    The columns are directory_1, directory_2 and so on, from the outermost. Directories named after
    a split, such as train or test_set, are skipped.
    """
    parents = pd.DataFrame(
        [name for name in file.split("/")[:-1] if not _SPLIT_PATTERN.fullmatch(name)]
        for file in files
    )
    levels = (normalize_categories(names) for _, names in parents.items())
    varying_levels = [names for names in levels if names.nunique() > 1]
    return pd.DataFrame(
        {f"{LEVEL_PREFIX}{depth}": names for depth, names in enumerate(varying_levels, 1)},
        index=pd.RangeIndex(len(files)),
    )


def select_class_level(levels: pd.DataFrame) -> str:
    """Return the column of `levels`, from `read_directory_levels`, that holds the classes.

    It is the outermost, unless a deeper level has the names of diagnoses or repeats its names in
    several outer directories, as in North/melanoma and South/melanoma.
    """
    class_level = levels.columns[0]
    for level in levels.columns[1:]:
        if _is_better_class_level(levels[level], levels[class_level]):
            class_level = level
    if class_level != levels.columns[0]:
        log.info(
            "The classes are the directories at level %s. To use the outermost level instead, pass "
            "--label-column %s.",
            class_level.removeprefix(LEVEL_PREFIX),
            levels.columns[0],
        )
    return class_level


def _is_better_class_level(inner_names: pd.Series, outer_names: pd.Series) -> bool:
    if inner_names.notna().mean() < MIN_LEVEL_COVERAGE:
        return False
    inner_score, outer_score = map(_compute_diagnosis_fraction, (inner_names, outer_names))
    if outer_score == 0 and inner_score > 0:
        return True
    distinct_names = inner_names.dropna().unique()
    # Patients and batches, numbered within each class.
    is_numbered = len(distinct_names) > 2 and all(name[-1].isdigit() for name in distinct_names)
    is_repeated = (outer_names.groupby(inner_names).transform("nunique") > 1).mean() > 0.5
    return bool(is_repeated and not is_numbered and inner_score >= outer_score)


def _compute_diagnosis_fraction(names: pd.Series) -> float:
    distinct_names = names.dropna().unique()
    return sum(bool(_DIAGNOSIS_PATTERN.search(name)) for name in distinct_names) / len(
        distinct_names
    )
