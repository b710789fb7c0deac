"""Look up model versions and runs in the MLflow store, and fetch their artifacts."""

import atexit
import re
import shutil
from pathlib import Path
from tempfile import mkdtemp

from mlflow.artifacts import download_artifacts
from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException
from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.uri import is_local_uri

from fairderm.errors import InputError
from fairderm.registry.tags import CONTENT_TAG
from fairderm.storage import read_json
from fairderm.study.records import Record
from fairderm.tracking.mirror import RECORD_FILE
from fairderm.tracking.store import Tracking

MODEL_URI = re.compile(r"models:/(?P<name>[^/@]+)(@(?P<alias>[\w-]+)|/(?P<number>\d+|latest))/?")


def find_model(tracking: Tracking, name: str) -> RegisteredModel | None:
    """Return the registered model `name` in `tracking`, or None if it does not exist."""
    try:
        return tracking.client.get_registered_model(name)
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise


def list_versions(tracking: Tracking, name: str) -> dict[str, ModelVersion]:
    """Return the versions of the model `name` in `tracking` by number, oldest first."""
    model_versions = tracking.client.search_model_versions(f"name = {name!r}")
    return {
        str(version.version): version
        for version in sorted(model_versions, key=lambda version: int(version.version))
    }


def list_versions_by_content(tracking: Tracking, name: str) -> dict[str, ModelVersion]:
    """Return the oldest version of the model `name` in `tracking` for each content hash."""
    versions = reversed(list_versions(tracking, name).values())
    return {version.tags.get(CONTENT_TAG, ""): version for version in versions}


def get_version(tracking: Tracking, uri: str) -> ModelVersion:
    """Return the model version at `uri` in `tracking`.

    Raises:
        InputError: `uri` is malformed, or its model, alias or version does not exist.
    """
    if not (match := MODEL_URI.fullmatch(uri)):
        raise InputError(
            f"{uri} is not a model version URI. Expected models:/NAME@ALIAS or models:/NAME/3."
        )
    name, alias, number = match.group("name", "alias", "number")
    if not (model := find_model(tracking, name)):
        names = ", ".join(model.name for model in tracking.client.search_registered_models())
        hint = (
            f"It has: {names}." if names else "Run `dvc repro` or `fairderm sync` to register it."
        )
        raise InputError(f"The registry at {tracking.shown} has no model named {name}. {hint}")
    if alias and alias not in model.aliases:
        raise InputError(
            f"{name} has no alias {alias}. It has: {', '.join(model.aliases) or 'none'}. "
            f"Set it with `fairderm promote --model {name} --alias {alias}`."
        )
    versions_by_number = list_versions(tracking, name)
    if alias:
        number = str(model.aliases[alias])
    elif number == "latest":
        number = max(versions_by_number, key=int, default="")
    if number not in versions_by_number:
        raise InputError(
            f"{name} has no version {number}. It has: {', '.join(versions_by_number)}."
        )
    return versions_by_number[number]


def find_run(tracking: Tracking, run_id: str) -> Run | None:
    """Return the run `run_id` in `tracking`, or None if it does not exist."""
    try:
        return tracking.client.get_run(run_id)
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise


def get_run(tracking: Tracking, run_id: str) -> Run:
    """Return the run `run_id` in `tracking`, or raise `InputError` if it does not exist."""
    if not (run := find_run(tracking, run_id)):
        raise InputError(
            f"MLflow at {tracking.shown} has no run {run_id}. Find run ids with `fairderm ui`."
        )
    return run


def read_run_record(tracking: Tracking, run: Run) -> Record | None:
    """Return the record in the artifacts of `run`. Only an evaluated classifier's run has one."""
    if RECORD_FILE not in tracking.list_artifacts(run):
        return None
    return Record(**read_json(fetch_artifacts(tracking, f"{run.info.artifact_uri}/{RECORD_FILE}")))


def fetch_artifacts(tracking: Tracking, artifact_uri: str) -> Path:
    """Return a local path for `artifact_uri`. A download from `tracking` is deleted at exit."""
    if is_local_uri(artifact_uri, is_tracking_or_registry_uri=False):
        return Path(local_file_uri_to_path(artifact_uri))
    directory = mkdtemp(prefix="fairderm-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(download_artifacts(artifact_uri, dst_path=directory, tracking_uri=tracking.uri))


def fetch_model(tracking: Tracking, version: ModelVersion) -> Path:
    """Return a local directory with the artifacts of `version`, as `fetch_artifacts` does."""
    artifact_uri = tracking.client.get_model_version_download_uri(version.name, version.version)
    return fetch_artifacts(tracking, artifact_uri)
