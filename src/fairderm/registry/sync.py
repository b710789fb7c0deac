"""Synchronize the MLflow runs and the model registry with a study's files."""

import logging
from typing import Any

from fairderm.registry.registry import Registry, open_registry
from fairderm.registry.sources import ModelSource, list_selected_sources
from fairderm.study.study import Study
from fairderm.tracking.entries import EXPERIMENT_BY_BRANCH
from fairderm.tracking.mirror import Mirror, list_current_records
from fairderm.tracking.store import Tracking

log = logging.getLogger(__name__)


def sync_study(study: Study) -> dict[str, Any]:
    """Log the runs and the report of `study`, and register its selected models. Idempotent.

    Returns:
        `store` (its location), `runs` (the record count) and `versions` (numbers by model name).

    Raises:
        InputError: The MLflow store failed.
    """
    records, version_numbers = list_current_records(study), {}
    with Tracking(study).connect() as tracking:
        mirror = Mirror(tracking, study)
        # A partial checkout must not mark the runs that it has not pulled as obsolete.
        is_complete = study.has_run("register")
        mirror.log_records(records, EXPERIMENT_BY_BRANCH.values() if is_complete else ())
        mirror.log_report()
        # A DVC experiment does not modify the registry until `dvc exp apply`.
        if not tracking.is_temporary:
            with open_registry(mirror) as registry:
                version_numbers = _register_sources(registry, list_selected_sources(study, records))
    return {"store": tracking.shown, "runs": len(records), "versions": version_numbers}


def _register_sources(registry: Registry, sources: list[ModelSource]) -> dict[str, int]:
    """Register `sources`, and return the number of each model's candidate."""
    candidates, version_numbers = {source.name: source for source in sources}, {}
    for source in sources:
        version = registry.register_source(source)
        if version is None:
            log.warning(
                "The selected version of %s was deleted. To register it again, run "
                "`fairderm promote %s --alias candidate`.",
                source.name,
                source.record.folder,
            )
        elif source is candidates[source.name]:
            registry.select_candidate(source)
            version_numbers[source.name] = int(version.version)
    return version_numbers
