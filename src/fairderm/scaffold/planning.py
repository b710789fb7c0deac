"""Derivation of a new study's settings from a profile and the user's data."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from fairderm.config.profiles import load_profile
from fairderm.config.settings import DIAGNOSIS, MAIN, Settings, TaskSettings
from fairderm.data.attributes import PATIENT_DETAILS, add_attributes
from fairderm.data.dataset import RESERVED, Dataset
from fairderm.data.roles import normalize_column_overrides
from fairderm.data.selection import filter_labels
from fairderm.data.values import parse_column
from fairderm.errors import InputError
from fairderm.scaffold.attributes import (
    list_artifact_names,
    resolve_attributes,
    select_confounders,
    select_sensitive_attributes,
)
from fairderm.scaffold.overview import build_overview
from fairderm.scaffold.placement import COPIED_INPUTS, InputPlacement, plan_placement
from fairderm.scaffold.task import DEFAULT_TASK, build_task
from fairderm.snapshots.sources import ANNOTATION_KEYS, DataSource
from fairderm.snapshots.updating import create_pseudonym_key
from fairderm.splits.attributes import encode_attributes
from fairderm.study.study import slugify_text

NO_TRAP_SETTINGS = {"attributes": [], "biases": [0], "methods": ["erm"]}
REUSABLE_MODELS = {"segmenter": "outputs/masks/model", "artifact_model": "outputs/artifacts/model"}
REUSABLE_CACHES = ("outputs/prepare", "outputs/features")


@dataclass(frozen=True)
class StudyRequest:
    """The options of `fairderm init`. All paths are absolute.

    Attributes:
        profile: The name of the profile to start from.
        input_paths: Paths under the keys `images`, `masks`, `artifacts` and `splits`, if supplied.
        external_paths: The external test sets.
        reused_study: A study whose models, decoded images and features are reused.
        positive: The positive classes.
        negative: The negative classes.
        task_name: The name of the positive class, and of the registered model.
        confounders: The confounder columns.
        sensitive: The columns of additional sensitive attributes.
        columns: The table's header for each role, such as `label`, or `none` to turn it off.
        encoding: The encoding of the tables.
        copy: Whether to copy the data under `data.dvc`.
    """

    profile: str
    input_paths: dict[str, Path] = field(default_factory=dict)
    external_paths: list[Path] = field(default_factory=list)
    reused_study: Path | None = None
    positive: list[str] = field(default_factory=list)
    negative: list[str] = field(default_factory=list)
    task_name: str | None = None
    confounders: list[str] = field(default_factory=list)
    sensitive: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)
    encoding: str | None = None
    copy: bool = True


@dataclass(frozen=True)
class StudyPlan:
    """A new study's settings, the placement of its inputs, and (title, text) rows to print."""

    settings: Settings
    placement: InputPlacement
    overview: list[tuple[str, str]]


def plan_study(request: StudyRequest, directory: Path) -> StudyPlan:
    """Validate `request` against its data, and plan the study at the absolute path `directory`.

    Nothing is written.

    Raises:
        InputError: An option or an input is invalid, or `directory` is inside an input.
    """
    base_settings = load_profile(request.profile, {"inputs": {}})
    if "images" not in request.input_paths:
        if request != StudyRequest("demo", copy=request.copy):
            raise InputError(
                "--data is required, except for the demo profile with no other option."
            )
        overview = [("Data", "synthetic phantoms, as a demo: a few minutes on two cores")]
        return StudyPlan(load_profile("demo"), InputPlacement(), overview)

    _check_study_outside_inputs(request, directory)
    input_paths = request.input_paths | _find_reusable_outputs(request.reused_study)
    columns = normalize_column_overrides(request.columns)
    source = DataSource(
        input_paths["images"],
        {"columns": columns, "encoding": request.encoding},
        {key: path for key, path in input_paths.items() if key in ANNOTATION_KEYS},
    )
    dataset = _read_image_dataset(source)
    artifact_names = list_artifact_names(source, request.confounders + request.sensitive)
    table, _ = add_attributes(
        dataset.table,
        artifact_names,
        input_paths.get("artifacts"),
        columns.get("image"),
        request.encoding,
    )
    available_artifacts = [
        name
        for name in artifact_names
        if table[name].notna().any() or "artifact_model" in input_paths
    ]
    excluded_columns = {*RESERVED, *artifact_names} - {*PATIENT_DETAILS, *available_artifacts}
    attributes = table[[name for name in table if name not in excluded_columns]]
    confounders = resolve_attributes(
        attributes, request.confounders, "--confounders", dataset.headers
    )
    sensitive_names = resolve_attributes(
        attributes, request.sensitive, "--sensitive", dataset.headers
    )
    # A column that is joined from the artifact table only for --sensitive is no confounder.
    trap_artifacts = [name for name in available_artifacts if name not in sensitive_names]
    confounders = select_confounders(table, trap_artifacts, confounders)
    for name in dataset.table.columns.intersection(confounders):
        # Raises InputError for an invalid cell, which is tolerated in an unused column.
        encode_attributes(parse_column(dataset.table, name).to_frame())
    sensitive, auditable_names = select_sensitive_attributes(table, sensitive_names, columns)
    task = build_task(table["label"], request.positive, request.negative, request.task_name)
    fairness_tasks = [
        fairness_task
        for fairness_task in _build_fairness_tasks(table, task, base_settings, auditable_names)
        if fairness_task["by"] in sensitive
    ]
    sources = {MAIN: source} | _name_external_sets(request, task)
    placement = plan_placement(sources, input_paths, directory, copy=request.copy)

    overrides = {
        "inputs": placement.inputs,
        "outside": {},
        "data": {**source.reader_options, "pseudonym_key": create_pseudonym_key()},
        "task": task.model_dump(),
        "sensitive": {name: attribute.model_dump() for name, attribute in sensitive.items()},
        "artifacts": {"names": artifact_names},
        "trap": {"attributes": confounders} if confounders else NO_TRAP_SETTINGS,
        "fairness": {"enabled": bool(fairness_tasks), "tasks": fairness_tasks},
    }
    settings = load_profile(request.profile, overrides).model_copy(
        update={"outside": placement.outside}
    )
    return StudyPlan(settings, placement, build_overview(settings, dataset, table, input_paths))


def _check_study_outside_inputs(request: StudyRequest, directory: Path) -> None:
    # Readers skip a study's own files if it is the data set's directory, and DVC does not.
    allowed_path = directory if request.copy else None
    for key, path in (*request.input_paths.items(), *enumerate(request.external_paths)):
        if directory.is_relative_to(path) and (key, path) != ("images", allowed_path):
            raise InputError(
                f"The study {directory} would be inside its input {path}. Choose another directory."
            )


def _read_image_dataset(source: DataSource) -> Dataset:
    """Read `source`, and raise `InputError` if none of its image files exists."""
    dataset = source.dataset
    if dataset.table["path"].isna().all():
        raise InputError(
            f"{dataset.root} contains none of the listed images, such as "
            f"{dataset.table['image'].iloc[0]!r}. Move the table to the directory of the images, "
            "or set --image-column to its column of file names."
        )
    return dataset


def _find_reusable_outputs(study_directory: Path | None) -> dict[str, Path]:
    """Return the paths for the keys of `inputs` that the study in `study_directory` can supply."""
    if study_directory is None:
        return {}
    paths = {
        name: study_directory / relative_path
        for name, relative_path in REUSABLE_MODELS.items()
        if any((study_directory / relative_path).glob("*"))
    }
    if any(any((study_directory / path).glob("*")) for path in REUSABLE_CACHES):
        paths["cache"] = study_directory
    if not paths:
        raise InputError(
            f"--reuse: {study_directory} has no segmenter or artifact model, and no decoded images "
            "or features. Run `dvc repro` in it first."
        )
    return paths


def _build_fairness_tasks(
    table: pd.DataFrame, task: TaskSettings, base_settings: Settings, attribute_names: list[str]
) -> list[dict[str, Any]]:
    """Return the value of `fairness.tasks` for the sensitive attributes in `attribute_names`."""
    tasks = [{"label": task.name, "by": name} for name in attribute_names]
    is_default_task = task.name == DEFAULT_TASK.name
    if base_settings.profile == "paper":
        published_tasks = [
            fairness_task.model_dump()
            for fairness_task in base_settings.fairness.tasks
            if fairness_task.data != MAIN or fairness_task.by in attribute_names
        ]
        return published_tasks if is_default_task else tasks + published_tasks
    if is_default_task and table["label"].nunique() > 2:
        # The tasks of the FairPrune paper: every diagnosis, by sex and by skin tone.
        tasks += [
            {"label": DIAGNOSIS, "by": name}
            for name in ("sex", "skin_tone")
            if name in attribute_names
        ]
    return tasks


def _name_external_sets(request: StudyRequest, task: TaskSettings) -> dict[str, DataSource]:
    """Validate each external test set of `request`, and return them under unique names."""
    sources: dict[str, DataSource] = {}
    for path in request.external_paths:
        source = DataSource(path, {"columns": {}, "encoding": request.encoding})
        try:
            dataset = _read_image_dataset(source)
        except InputError as error:
            raise InputError(
                f"--ood: {error}\nThe column flags apply only to --data. The table of an external "
                "test set needs standard headers, such as image and label."
            ) from error
        filter_labels(dataset.table, task.positive + task.outside_negative, path)
        name = slugify_text(dataset.name)
        while name in (*sources, *COPIED_INPUTS, MAIN, "val", "test"):
            name += "-2"
        sources[name] = source
    return sources
