"""Resolve an MLflow URI to a directory for `Predictor`, without running the model's code."""

from pathlib import Path

from fairderm.errors import InputError
from fairderm.registry.packaging import find_predictor_directory
from fairderm.registry.versions import fetch_artifacts, fetch_model, get_run, get_version
from fairderm.study.study import Study
from fairderm.tracking.mirror import CHECKPOINT_DIRECTORY
from fairderm.tracking.store import Tracking


def resolve_model_uri(uri: str) -> Path:
    """Return the local predictor directory of `uri`, downloading it from a remote store.

    Args:
        uri: models:/NAME@ALIAS, models:/NAME/VERSION, runs:/ID or runs:/ID/PATH.

    Raises:
        InputError: `uri` does not exist, or does not contain a fairderm model.
    """
    with Tracking(Study.find_enclosing(Path.cwd())).connect() as tracking:
        if uri.startswith("runs:"):
            run_id, _, artifact_path = uri.removeprefix("runs:").strip("/").partition("/")
            root_uri = get_run(tracking, run_id).info.artifact_uri
            artifact_uri = f"{root_uri}/{artifact_path or CHECKPOINT_DIRECTORY}"
            artifact_directory = fetch_artifacts(tracking, artifact_uri)
        else:
            artifact_directory = fetch_model(tracking, get_version(tracking, uri))
    if directory := find_predictor_directory(artifact_directory):
        return directory
    raise InputError(
        f"{uri} contains no fairderm model. Pass a registered version, or runs:/ID of a run that "
        "has a checkpoint. If files are missing, run `dvc pull && fairderm sync`. If they were "
        "removed from mlruns/, delete that directory first."
    )
