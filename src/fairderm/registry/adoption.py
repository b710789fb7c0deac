"""Copy into the ledger what changed in the MLflow store: in its UI, by a colleague, or by 0.1."""

import json
import logging
import shutil

from mlflow.entities.model_registry import ModelVersion, RegisteredModel

from fairderm.registry import tags
from fairderm.registry.ledger import CANDIDATE_ALIAS, AliasEntry, ModelEntry, VersionEntry
from fairderm.registry.model_files import get_model_directory, write_model_directory
from fairderm.registry.packaging import find_predictor_directory, make_portable
from fairderm.registry.versions import fetch_model, find_run, list_versions, read_run_record
from fairderm.storage import compute_hash
from fairderm.study.study import Study
from fairderm.tracking.store import Tracking

log = logging.getLogger(__name__)


def adopt_changes(
    tracking: Tracking, study: Study, model: RegisteredModel, entry: ModelEntry
) -> None:
    """Update the ledger's `entry` with the versions and aliases of the store's `model`.

    Args:
        tracking: The connected store.
        study: The study that receives the files of its unknown versions.
        model: The registered model. Its tags tell a change in the store from one in the ledger.
        entry: The same model in the ledger, which is modified.
    """
    contents: dict[str, str] = {}
    for number, version in list_versions(tracking, model.name).items():
        if int(number) < _get_ledger_number(version):
            # An interrupted `publish_version` left it while skipping a deleted version's number.
            tracking.client.delete_model_version(model.name, number)
            continue
        content = contents[number] = _ensure_content_hash(tracking, version)
        known = entry.versions.get(content)
        if known is None or (known.deleted and _get_ledger_number(version) > known.number):
            is_taken = any(other.number == int(number) for other in entry.versions.values())
            ledger_number = entry.next_number if is_taken else int(number)
            entry.versions[content] = _adopt_version(
                tracking, study, version, content, ledger_number
            )
    for content in entry.versions.keys() - contents.values():
        if model.tags.get(tags.PUBLISHED_TAG_PREFIX + content) == str(
            entry.versions[content].number
        ):
            entry.versions[content].deleted = True

    prefixes = (tags.ALIAS_TAG_PREFIX, tags.FORMAT_1_HISTORY_TAG_PREFIX)
    tagged_aliases = [key.rpartition(".")[2] for key in model.tags if key.startswith(prefixes)]
    for alias in sorted({*entry.aliases, *model.aliases, *tagged_aliases}):
        _adopt_alias(model, entry, alias, contents, store_wins_ties=not tracking.is_study_store)


def _get_ledger_number(version: ModelVersion) -> int:
    # MLflow copies the tag with a version that is promoted to another model.
    name, _, number = version.tags.get(tags.NUMBER_TAG, "").rpartition("/")
    return int(number if name == version.name else version.version)


def _ensure_content_hash(tracking: Tracking, version: ModelVersion) -> str:
    """Return the content tag of `version`, and set one if MLflow's UI registered it."""
    if tags.CONTENT_TAG in version.tags:
        return version.tags[tags.CONTENT_TAG]
    content = compute_hash(version.name, version.version, version.creation_timestamp)
    tracking.client.set_model_version_tag(version.name, version.version, tags.CONTENT_TAG, content)
    return content


def _adopt_version(
    tracking: Tracking, study: Study, version: ModelVersion, content: str, number: int
) -> VersionEntry:
    """Return the ledger entry of `version`, and store its files if it is a model of `study`."""
    run = find_run(tracking, version.run_id) if version.run_id else None
    record = read_run_record(tracking, run) if run and tracking.owns_run(run) else None
    if record and not get_model_directory(study, content).exists():
        source_directory = fetch_model(tracking, version)
        if find_predictor_directory(source_directory):
            with write_model_directory(study, content) as directory:
                shutil.copytree(source_directory, directory)
                make_portable(directory)
        else:
            log.warning(
                "Version %s of %s has no model files in MLflow, so it cannot be rebuilt.",
                version.version,
                version.name,
            )
            record = None
    public_tags = {
        key: value
        for key, value in version.tags.items()
        if not key.startswith(tags.PRIVATE_TAG_PREFIX)
    }
    datasets = run.inputs.dataset_inputs if run and run.inputs else []
    data_version = datasets[0].dataset.digest if datasets else None
    return VersionEntry(number, version.description or "", public_tags, record, data_version)


def _adopt_alias(
    model: RegisteredModel,
    entry: ModelEntry,
    alias: str,
    contents: dict[str, str],
    *,
    store_wins_ties: bool,
) -> None:
    """Merge `alias` three ways: the ledger's state, the last published one, and the store's."""
    published, state = _read_published_state(model, alias, contents), entry.aliases.get(alias)
    if (
        state is None
        or published.revision > state.revision
        or (store_wins_ties and published.revision == state.revision and published.history)
    ):
        state = published
        if alias == CANDIDATE_ALIAS:
            entry.selected = model.tags.get(tags.CONTENT_TAG)
    store_content = contents.get(str(model.aliases.get(alias)))
    # A removal in the store does not undo a move that the store has not seen yet.
    if store_content != published.content and (store_content or state.content == published.content):
        state = state.move_to(store_content)
    if state.content and (
        state.content not in entry.versions or entry.versions[state.content].deleted
    ):
        state = state.move_to(None)
    entry.aliases[alias] = state


def _read_published_state(
    model: RegisteredModel, alias: str, contents: dict[str, str]
) -> AliasEntry:
    if text := model.tags.get(tags.ALIAS_TAG_PREFIX + alias):
        return AliasEntry(**json.loads(text))
    numbers = json.loads(model.tags.get(tags.FORMAT_1_HISTORY_TAG_PREFIX + alias, "[]"))
    history = [contents[number] for number in numbers if number in contents]
    if alias == CANDIDATE_ALIAS and not history and tags.CONTENT_TAG in model.tags:
        history = [model.tags[tags.CONTENT_TAG]]
    return AliasEntry(history[-1] if history else None, history)
