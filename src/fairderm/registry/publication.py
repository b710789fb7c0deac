"""Write the ledger's versions and aliases to the MLflow store. Each step can be interrupted."""

import json
import logging
from dataclasses import asdict

from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion

from fairderm.registry import tags
from fairderm.registry.ledger import ModelEntry, VersionEntry
from fairderm.registry.model_files import get_model_directory
from fairderm.registry.versions import find_model, get_run, list_versions_by_content
from fairderm.tracking.mirror import Mirror

log = logging.getLogger(__name__)


def publish_model(mirror: Mirror, name: str, entry: ModelEntry) -> None:
    """Make the model `name` in the store of `mirror` match its ledger `entry`."""
    client = mirror.tracking.client
    model = find_model(mirror.tracking, name) or client.create_registered_model(
        name, description="For research only."
    )

    def set_model_tag(key: str, value: str) -> None:
        if model.tags.get(key) != value:
            client.set_registered_model_tag(name, key, value)

    versions = list_versions_by_content(mirror.tracking, name)
    for content, version_entry in sorted(entry.versions.items(), key=lambda item: item[1].number):
        if version_entry.deleted:
            if content in versions:
                client.delete_model_version(name, versions.pop(content).version)
            continue
        if content in versions:
            _complete_artifacts(mirror, versions[content], version_entry)
        elif version_entry.record:
            versions[content] = publish_version(mirror, name, content, version_entry)
        else:
            continue
        set_model_tag(tags.PUBLISHED_TAG_PREFIX + content, str(version_entry.number))

    for alias, state in entry.aliases.items():
        if state.content is None:
            if alias in model.aliases:
                client.delete_registered_model_alias(name, alias)
        elif state.content not in versions:
            continue
        elif str(model.aliases.get(alias)) != str(versions[state.content].version):
            client.set_registered_model_alias(name, alias, versions[state.content].version)
        set_model_tag(tags.ALIAS_TAG_PREFIX + alias, json.dumps(asdict(state)))
    if entry.selected:
        set_model_tag(tags.CONTENT_TAG, entry.selected)


def publish_version(mirror: Mirror, name: str, content: str, entry: VersionEntry) -> ModelVersion:
    """Create a version of the existing model `name`.

    Args:
        mirror: The store and the study.
        name: The registered model.
        content: The version's content hash.
        entry: Its ledger entry, which must have a record.

    Returns:
        The version. Its number is `entry.number`, or higher if the store has used that one.
    """
    assert entry.record
    client, run = mirror.tracking.client, mirror.ensure_run(entry.record, entry.data_version)
    version_tags = entry.tags | {
        tags.CONTENT_TAG: content,
        tags.NUMBER_TAG: f"{name}/{entry.number}",
    }
    if _upload_artifacts(mirror, run, content):
        version_tags[tags.UPLOADED_TAG] = "true"
    # MLflow assigns numbers consecutively, so a gap is made by creating and deleting a version.
    while True:
        version = client.create_model_version(
            name,
            _get_source(run, content),
            run.info.run_id,
            version_tags,
            description=entry.description,
        )
        if int(version.version) >= entry.number:
            return version
        client.delete_model_version(name, version.version)


def _get_source(run: Run, content: str) -> str:
    return f"{run.info.artifact_uri}/models/{content}"


def _upload_artifacts(mirror: Mirror, run: Run, content: str) -> bool:
    """Copy the study's packaged model `content` into `run`. Return False if it is not pulled."""
    directory, artifact_path = get_model_directory(mirror.study, content), f"models/{content}"
    if not directory.exists():
        log.warning(
            "%s is missing, so its model version has no files. Run `dvc pull && fairderm sync`.",
            mirror.study.get_relative_path(directory),
        )
        return False
    if not mirror.tracking.link_directory(run, directory, artifact_path):
        mirror.tracking.upload_directory(run, directory, artifact_path)
    return True


def _complete_artifacts(mirror: Mirror, version: ModelVersion, entry: VersionEntry) -> None:
    """Upload the files of a version that was published before `dvc pull`, or by release 0.1."""
    if tags.UPLOADED_TAG in version.tags or not (entry.record and version.run_id):
        return
    run, content = get_run(mirror.tracking, version.run_id), version.tags[tags.CONTENT_TAG]
    if version.source == _get_source(run, content) and _upload_artifacts(mirror, run, content):
        mirror.tracking.client.set_model_version_tag(
            version.name, version.version, tags.UPLOADED_TAG, "true"
        )
