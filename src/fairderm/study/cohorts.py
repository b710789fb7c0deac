"""The images that a task uses, with their labels, confounders and sensitive attributes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fairderm.config.params import PARAMS
from fairderm.config.settings import DIAGNOSIS, MAIN, FairnessTask, SensitiveAttribute, TaskSettings
from fairderm.data.groups import assign_groups
from fairderm.errors import InputError, format_suggestion
from fairderm.study.study import Study, slugify_text


@dataclass(frozen=True)
class Cohort:
    """A task's images. Each frame is indexed by row in the data set's store."""

    data_name: str
    classes: tuple[str, ...]
    table: pd.DataFrame
    """The columns `image`, `cluster`, `row`, and `label` as a class index."""
    confounders: pd.DataFrame
    groups: pd.DataFrame
    """One column per sensitive attribute."""
    extra_confounders: pd.DataFrame
    """The `also_adjust_for` columns, which only the method `adjusted` uses."""
    diagnoses: dict[str, str]
    """The class name of each diagnosis."""


def load_data_table(study: Study, data_name: str) -> pd.DataFrame:
    """Return the table of the data set `data_name`, including its inferred artifact scores."""
    table = study.load_store(data_name).table.copy()
    scores = pd.read_parquet(study.outputs / "artifacts" / f"{data_name}.parquet")
    return table.assign(**{name: scores[name] for name in study.read_index("artifacts")["names"]})


def _find_column(table: pd.DataFrame, name: str) -> pd.Series | None:
    headers = {str(header).casefold(): header for header in table}
    return table[headers[name.casefold()]] if name.casefold() in headers else None


def select_columns(table: pd.DataFrame, names: list[str], setting_key: str) -> pd.DataFrame:
    """Select columns by case-insensitive name, omitting those whose values are all missing.

    Args:
        table: A data set's table.
        names: The columns to select.
        setting_key: The `params.yaml` key that lists `names`, for the error message.

    Raises:
        InputError: A name is not a column of `table`.
    """
    columns = {}
    for name in names:
        values = _find_column(table, name)
        if values is None:
            hint = format_suggestion(name, map(str, table))
            raise InputError(
                f"{PARAMS}: {setting_key} contains {name!r}, which is not a column of the data "
                f"set. {hint}"
            )
        if values.notna().any():
            columns[name] = values
    return pd.DataFrame(columns, index=table.index)


def build_group_table(
    table: pd.DataFrame, sensitive_attributes: dict[str, SensitiveAttribute]
) -> pd.DataFrame:
    """Return each row's group, for the `sensitive_attributes` with 2 or more groups in `table`."""
    columns = {}
    for name, attribute in sensitive_attributes.items():
        values = _find_column(table, attribute.column)
        if values is not None:
            groups = assign_groups(values, attribute.cut)
            if groups.nunique() > 1:
                columns[name] = groups
    return pd.DataFrame(columns, index=table.index)


def build_label_table(table: pd.DataFrame, labels: np.ndarray) -> pd.DataFrame:
    """Return a `Cohort.table` for the N rows of `table` and their class indices `labels` (N,)."""
    return table[["image", "cluster"]].assign(row=table.index, label=labels.astype(np.int64))


def check_diagnoses(study: Study) -> None:
    """Check the `task` settings of `study` against the labels of its main data set.

    Raises:
        InputError: A label is in no list of `task`, or one of the two classes has no image.
    """
    task, labels = study.settings.task, set(study.load_store(MAIN).table["label"].dropna())
    if unknown_labels := sorted(labels - {*task.positive, *task.negative, *task.left_out}):
        raise InputError(
            f"{PARAMS}: labels {unknown_labels} are missing from task.positive, task.negative and "
            "task.left_out. Add each to one of these lists."
        )
    for key, class_labels in (("positive", task.positive), ("negative", task.negative)):
        if not labels & set(class_labels):
            raise InputError(
                f"{PARAMS}: no image has a label in task.{key} ({class_labels}). "
                f"Choose from the data set's labels: {sorted(labels)}."
            )


def build_trap_cohort(study: Study, data_name: str = MAIN) -> Cohort:
    """Select the images of the study's binary task that have all their artifact scores.

    Args:
        study: A study whose `artifacts` stage has run.
        data_name: The main data set, or an external test set, which has no confounders and
            excludes near-duplicates of main images.

    Raises:
        InputError: `trap.attributes` contains an unknown column.
    """
    settings, table = study.settings, load_data_table(study, data_name)
    task, trap = settings.task, settings.trap
    negative_labels = task.negative if data_name == MAIN else task.outside_negative
    is_overlap = study.load_clusters(data_name)["overlap"]
    table = table[table["label"].isin(task.positive + negative_labels) & ~is_overlap]
    confounder_names = trap.attributes if data_name == MAIN else []
    confounders = select_columns(table, confounder_names, "trap.attributes")
    artifact_scores = confounders[confounders.columns.intersection(settings.artifacts.names)]
    table = table[artifact_scores.notna().all(axis=1)]
    groups = build_group_table(table, settings.sensitive)
    return Cohort(
        data_name=data_name,
        classes=(task.negative_name, task.name),
        table=build_label_table(table, table["label"].isin(task.positive).to_numpy()),
        confounders=confounders.loc[table.index],
        groups=groups,
        extra_confounders=groups[groups.columns.intersection(trap.also_adjust_for)],
        diagnoses=dict.fromkeys(task.positive, task.name)
        | dict.fromkeys(negative_labels, task.negative_name),
    )


def get_task_name(task: FairnessTask) -> str:
    """Return the name of `task` in records and file names, such as `melanoma-by-age`."""
    return slugify_text(f"{'' if task.data == MAIN else task.data} {task.label} by {task.by}")


def build_fairness_cohort(study: Study, task: FairnessTask) -> Cohort | None:
    """Select the images that have a label and a group for a fairness task.

    Args:
        study: A study whose `artifacts` stage has run.
        task: An entry of `fairness.tasks`.

    Returns:
        The cohort, or None if the data set has fewer than 2 groups by `task.by`.

    Raises:
        InputError: No image has `task.label`, or `fairness.also_adjust_for` contains an unknown
            column.
    """
    settings, table = study.settings, load_data_table(study, task.data)
    table = table[table["label"].notna()]
    groups = build_group_table(table, {task.by: settings.sensitive[task.by]}).dropna()
    if groups.empty:
        return None
    table = table.loc[groups.index]
    labels, classes = _encode_labels(table["label"], task.label, settings.task)
    return Cohort(
        data_name=task.data,
        classes=classes,
        table=build_label_table(table, labels),
        confounders=groups,
        groups=groups,
        extra_confounders=select_columns(
            table, settings.fairness.also_adjust_for, "fairness.also_adjust_for"
        ),
        diagnoses=dict(zip(table["label"], np.array(classes)[labels].tolist(), strict=True)),
    )


def _encode_labels(
    diagnoses: pd.Series, task_label: str, main_task: TaskSettings
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return the class indices and class names of a fairness task with the label `task_label`."""
    if task_label == DIAGNOSIS:
        labels, classes = pd.factorize(diagnoses, sort=True)
        return labels, tuple(classes)
    positive_labels, negative_name = [task_label], "rest" if task_label == "other" else "other"
    if task_label == main_task.name:
        positive_labels = main_task.positive
        if diagnoses.isin(positive_labels + main_task.negative).all():
            negative_name = main_task.negative_name
    is_positive = diagnoses.isin(positive_labels)
    if not is_positive.any():
        hint = format_suggestion(task_label, [DIAGNOSIS, *diagnoses.unique()])
        raise InputError(
            f"{PARAMS}: fairness.tasks contains label {task_label!r}, which no image has. {hint}"
        )
    return is_positive.to_numpy(np.int64), (negative_name, task_label)


def join_groups(table: pd.DataFrame, groups: pd.DataFrame) -> pd.DataFrame:
    """Append `groups` to `table`. An attribute named like a column gets the suffix `_group`."""
    return table.join(
        groups.rename(columns=lambda name: f"{name}_group" if name in table else name)
    )
