"""Keep exactly one MLflow run per record. Every operation is idempotent and can be interrupted.

A run is looked up by identity tags that are set at its creation. Its completion tags are written
last, so a run that lacks one is logged again. Tag names and values are stored formats: a change
would duplicate the runs of existing stores.
"""

import getpass
import json
import math
import os
import shutil
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mlflow.entities import Dataset, DatasetInput, Metric, Param, Run, RunTag
from tqdm import tqdm

from fairderm.config.settings import MAIN
from fairderm.data.study_layout import DATA_DVC_FILE
from fairderm.storage import compute_hash, hash_file, read_json, write_json
from fairderm.study import release_files
from fairderm.study.data_version import get_data_version
from fairderm.study.records import Record
from fairderm.study.study import Study
from fairderm.tracking import entries
from fairderm.tracking.entries import EXPERIMENT_BY_BRANCH, REPORT_EXPERIMENT, MetricValues
from fairderm.tracking.store import Tracking
lazy from fairderm.inference.settings import SETTINGS_FILE
lazy from fairderm.inference.training_set import TRAINING_SET_FILE

RECORD_TAG = "fairderm.record"
VARIANT_TAG = "fairderm.variant"
TRAINED_TAG = "fairderm.trained"
EVALUATED_TAG = "fairderm.evaluated"
WRITER_TAG = "fairderm.writer"
GRID_TAG = "grid"
CHECKPOINT_DIRECTORY = "checkpoint"
RECORD_FILE = "record.json"
STATUS_BY_STATE = {"finished": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}
# Each stage that lists runs, and the stage that evaluates them.
EVALUATION_STAGES = {
    "release": None,
    "masks": None,
    "artifacts": None,
    "search": None,
    "train": "evaluate",
    "fair-train": "fair-evaluate",
    "prune": "fair-evaluate",
    "extra": None,
}


def list_current_records(study: Study) -> list[Record]:
    """Return the records in the current grid of `study`, parents first."""

    @cache
    def read_stage_records(stage: str | None) -> list[Record]:
        return study.read_records(stage) if stage and study.has_run(stage) else []

    records: dict[str, Record] = {}
    for stage, evaluation_stage in EVALUATION_STAGES.items():
        # The evaluation index may be stale, so the training index decides which records exist.
        evaluated = {record.id: record for record in read_stage_records(evaluation_stage)}
        for record in read_stage_records(stage):
            records[record.id] = evaluated.get(record.id, record)
    return list(records.values())


def read_history(directory: Path) -> list[dict[str, float]]:
    """Return the metrics of each epoch from a run or checkpoint `directory`."""
    return read_json(directory / "history.json")["epochs"]


class Mirror:
    """Writes the records of `study` to the store of `tracking`, which must be connected."""

    def __init__(self, tracking: Tracking, study: Study) -> None:
        self.tracking, self.study = tracking, study
        self.run_ids: dict[str, str] = {}
        """MLflow run ids by record id."""
        self._ensure_experiment = cache(tracking.ensure_experiment)
        self._writer_id = compute_hash(socket.gethostname(), tracking.root)

    def log_records(self, records: Sequence[Record], experiment_names: Iterable[str] = ()) -> None:
        """Create or update the run of each record, and mark obsolete runs in its experiment.

        Args:
            records: Finished records.
            experiment_names: Additional experiments in which to mark obsolete runs.
        """
        current_keys = set(map(_get_run_key, (*list_current_records(self.study), *records)))
        records_by_experiment: dict[str, list[Record]] = {name: [] for name in experiment_names}
        for record in records:
            records_by_experiment.setdefault(EXPERIMENT_BY_BRANCH[record.branch], []).append(record)
        for name, batch in records_by_experiment.items():
            experiment_id = (
                self._ensure_experiment(name) if batch else self.tracking.find_experiment(name)
            )
            runs_by_key: dict[tuple[str, str], Run] = {}
            for run in self.tracking.list_runs(experiment_id) if experiment_id else ():
                key = (run.data.tags.get(RECORD_TAG, ""), run.data.tags.get(VARIANT_TAG, ""))
                if runs_by_key.setdefault(key, run) is not run or key not in current_keys:
                    self._mark_obsolete(run)
            batch.sort(key=lambda record: record.parent is not None)
            for record in tqdm(batch, "MLflow", unit="run", leave=False, delay=3, mininterval=2):
                self.log_record(record, runs_by_key.get(_get_run_key(record)))

    def find_run(self, record: Record, variant: str | None = None) -> Run | None:
        """Return the oldest run of `record`, or None. `variant` overrides its variant tag."""
        record_id, default_variant = _get_run_key(record)
        runs = self.tracking.list_runs(
            self._ensure_experiment(EXPERIMENT_BY_BRANCH[record.branch]),
            f"tags.`{RECORD_TAG}` = '{record_id}'"
            f" and tags.`{VARIANT_TAG}` = '{variant or default_variant}'",
        )
        return runs[0] if runs else None

    def log_record(self, record: Record, run: Run | None) -> Run:
        """Log a finished `record` to `run`, or to a new run if that is None.

        Returns:
            The run, with the tags and metrics that it had before this call.
        """
        evaluation, variant = self._get_evaluation_key(record), None
        logged_evaluation = run.data.tags.get(EVALUATED_TAG) if run else None
        if (
            self.tracking.is_temporary
            and evaluation
            and logged_evaluation not in (None, evaluation)
        ):
            # A DVC experiment's evaluation must not overwrite the metrics of the study's run.
            variant = compute_hash(evaluation)
            run = self.find_run(record, variant)
        run = self._restore_run(run) if run else self._create_record_run(record, variant)
        self.run_ids[record.id] = run.info.run_id

        tags = {TRAINED_TAG: compute_hash(asdict(replace(record, evaluation=None, history=[])))}
        if evaluation:
            tags[EVALUATED_TAG] = evaluation
        stale_tags = {
            name: value for name, value in tags.items() if run.data.tags.get(name) != value
        }
        is_linked = False
        if record.folder and (stale_tags or not self.tracking.is_temporary):
            is_release = record.branch == "release"
            directory = self._get_checkpoint_source(record)
            is_linked = self.tracking.link_directory(run, directory, CHECKPOINT_DIRECTORY)
            if not is_linked and (TRAINED_TAG in stale_tags or (is_release and stale_tags)):
                self.tracking.upload_directory(run, directory, CHECKPOINT_DIRECTORY)
        if TRAINED_TAG in stale_tags:
            self._log_training(run, record)
        if EVALUATED_TAG in stale_tags and record.branch == "release":
            self._log_release_documents(run, record)
        elif EVALUATED_TAG in stale_tags:
            self._log_evaluation(run, record, is_linked=is_linked)
        self._log_data_version(run, self._data_version)
        self._finish_run(run, STATUS_BY_STATE[record.state], stale_tags)
        return run

    def ensure_run(self, record: Record, data_version: str | None) -> Run:
        """Return the run of the registered `record`, and create it if the store has none.

        A record that has left the grid may have no files, so its new run has only its identity,
        its own metrics, and `data_version`.
        """
        run = self.find_run(record)
        if record in list_current_records(self.study):
            return self.log_record(record, run)
        if run and run.info.status == "FINISHED":
            return run
        run = run or self._create_record_run(record)
        tags = entries.build_run_tags(record, {}, self._default_notes | {"commit": None})
        self._log_batch(run, record.metrics, params=entries.build_run_params(record, {}), tags=tags)
        with self._upload_files(run) as directory:
            write_json(directory / RECORD_FILE, asdict(record))
        if data_version:
            self._log_data_version(run, data_version)
        self._set_grid_tag(run, "earlier")
        self._finish_run(run, "FINISHED", {})
        return run

    def log_progress(self, record: Record, history: list[dict[str, float]]) -> Run:
        """Log the epochs in `history` for a `record` that is in training, and return its run."""
        run = self.find_run(record)
        run = self._restore_run(run) if run else self._create_record_run(record)
        if run.info.status != "RUNNING":
            self.tracking.client.update_run(run.info.run_id, "RUNNING")
        self._log_batch(run, history=history, params=entries.build_run_params(record, {}))
        self._log_data_version(run, self._data_version)
        return run

    def log_report(self) -> None:
        """Upload the `reports` directory, to one run per state of the grid."""
        paths = sorted(path for path in self.study.reports.rglob("*") if path.is_file())
        if not paths:
            return
        grid_hash = compute_hash(
            [(record.id, record.evaluation) for record in list_current_records(self.study)]
        )
        run = None
        for existing_run in self.tracking.list_runs(self._ensure_experiment(REPORT_EXPERIMENT)):
            if existing_run.data.tags.get(RECORD_TAG) == grid_hash and not run:
                run = self._restore_run(existing_run)
            else:
                self._mark_obsolete(existing_run)
        run_name = "report (phantoms)" if self._default_notes["phantom"] else "report"
        run = run or self._create_run(REPORT_EXPERIMENT, run_name, {RECORD_TAG: grid_hash})
        content_hash = compute_hash([hash_file(path) for path in paths])
        is_stale = run.data.tags.get(TRAINED_TAG) != content_hash
        if is_stale:
            self.tracking.upload_directory(run, self.study.reports)
        self._log_data_version(run, self._data_version)
        self._finish_run(run, "FINISHED", {TRAINED_TAG: content_hash} if is_stale else {})

    @cached_property
    def _default_notes(self) -> dict[str, Any]:
        """The data set name, phantom flag and commit of a run that has no `run.json`."""
        metadata = self.study.load_store(MAIN).meta
        return {
            "name": metadata["name"],
            "phantom": metadata["phantom"],
            "commit": self.study.commit,
        }

    @cached_property
    def _data_version(self) -> str:
        return get_data_version(self.study)

    def _log_data_version(self, run: Run, data_version: str) -> None:
        """Name `data_version` as the dataset input of `run`, unless it has one."""
        if not (run.inputs and run.inputs.dataset_inputs):
            source = json.dumps({"uri": DATA_DVC_FILE})
            dataset = Dataset(self._default_notes["name"], data_version, "local", source)
            self.tracking.client.log_inputs(run.info.run_id, [DatasetInput(dataset)])

    def _get_evaluation_key(self, record: Record) -> str | None:
        """Return the text that changes whenever `record` is scored differently."""
        if record.branch == "release":
            return self.study.read_index(release_files.RELEASE_STAGE)["key"]
        return record.evaluation

    def _get_checkpoint_source(self, record: Record) -> Path:
        """Return the directory that runs:/ID opens. A release run's own lacks its threshold."""
        if record.branch == "release":
            return self.study.outputs / release_files.RELEASE_STAGE / release_files.MODEL_DIRECTORY
        return self.study.get_run_directory(record)

    def _read_description(self, record: Record) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the `run.json` of `record`, empty if there is none, and its notes."""
        path = self.study.root / str(record.folder) / "run.json"
        description = read_json(path) if record.folder and path.exists() else {}
        return description, self._default_notes | description.get("notes", {})

    def _create_record_run(self, record: Record, variant: str | None = None) -> Run:
        record_id, default_variant = _get_run_key(record)
        _, notes = self._read_description(record)
        return self._create_run(
            EXPERIMENT_BY_BRANCH[record.branch],
            entries.format_run_name(record, notes["phantom"]),
            {RECORD_TAG: record_id, VARIANT_TAG: variant or default_variant},
        )

    def _create_run(self, experiment_name: str, run_name: str, tags: dict[str, str]) -> Run:
        grid = "experiment" if self.tracking.is_temporary else "current"
        tags = tags | {GRID_TAG: grid, WRITER_TAG: self._writer_id, "mlflow.user": _get_user_name()}
        if dvc_experiment := os.environ.get("DVC_EXP_NAME"):
            tags["dvc experiment"] = dvc_experiment
        return self.tracking.client.create_run(
            self._ensure_experiment(experiment_name),
            tags=tags,
            run_name=_get_name_prefix(grid) + run_name,
        )

    def _restore_run(self, run: Run) -> Run:
        """Undelete `run`, and return it to the current grid."""
        if run.info.lifecycle_stage == "deleted":
            self.tracking.client.restore_run(run.info.run_id)
        if not self.tracking.is_temporary:
            self._set_grid_tag(run, "current")
        return run

    def _mark_obsolete(self, run: Run) -> None:
        """Tag `run` as `earlier`. It is kept, since a model version may refer to it."""
        tags, is_deleted = run.data.tags, run.info.lifecycle_stage == "deleted"
        if self.tracking.is_temporary or RECORD_TAG not in tags or is_deleted:
            return
        if run.info.status == "RUNNING":
            if not self.tracking.is_study_store and tags[WRITER_TAG] != self._writer_id:
                return
            self.tracking.client.set_terminated(run.info.run_id, "KILLED")
        if tags.get(GRID_TAG) == "current":
            self._set_grid_tag(run, "earlier")

    def _set_grid_tag(self, run: Run, grid: str) -> None:
        if (previous_grid := run.data.tags.get(GRID_TAG, "current")) != grid:
            base_name = run.info.run_name.removeprefix(_get_name_prefix(previous_grid))
            run_name = _get_name_prefix(grid) + base_name
            self._log_batch(run, tags={GRID_TAG: grid, "mlflow.runName": run_name})

    def _finish_run(self, run: Run, status: str, completion_tags: dict[str, str]) -> None:
        if run.info.status != status:
            self.tracking.client.set_terminated(run.info.run_id, status)
        if completion_tags:
            self._log_batch(run, tags=completion_tags)

    def _log_training(self, run: Run, record: Record) -> None:
        description, notes = self._read_description(record)
        tags = entries.build_run_tags(record, description, notes)
        parent_id = self._find_parent_run_id(record)
        if parent_id and record.branch == "search":
            tags["mlflow.parentRunId"] = parent_id
        elif parent_id:
            # The UI collapses nested runs, so a pruned run links to its parent instead.
            url = f"#/experiments/{run.info.experiment_id}/runs/{parent_id}"
            note = f"Pruned from [this run]({url}). {tags.get('mlflow.note.content', '')}"
            tags |= {"pruned from": parent_id, "mlflow.note.content": note.strip()}
        history = read_history(self.study.root / record.folder) if record.folder else record.history
        metrics = {
            entries.escape_metric_name(name): value for name, value in record.metrics.items()
        }
        # MLflow parameters are strings. As a metric, the bias can be plotted and filtered by range.
        metrics["bias"] = record.bias
        self._log_batch(run, metrics, history, entries.build_run_params(record, description), tags)

    def _find_parent_run_id(self, record: Record) -> str | None:
        if record.parent and record.parent not in self.run_ids:
            experiment_id = self._ensure_experiment(EXPERIMENT_BY_BRANCH[record.branch])
            filter_string = f"tags.`{RECORD_TAG}` = '{record.parent}'"
            for run in self.tracking.list_runs(experiment_id, filter_string):
                self.run_ids[record.parent] = run.info.run_id
        return self.run_ids.get(record.parent or "")

    @contextmanager
    def _upload_files(self, run: Run) -> Iterator[Path]:
        """Yield an empty directory, and upload its content to the artifacts of `run`."""
        with TemporaryDirectory() as temporary_directory:
            yield Path(temporary_directory)
            self.tracking.upload_directory(run, Path(temporary_directory))

    def _log_release_documents(self, run: Run, record: Record) -> None:
        with self._upload_files(run) as directory:
            write_json(directory / RECORD_FILE, asdict(record))
            for name in (
                release_files.PAGE_FILE,
                release_files.CARD_FILE,
                release_files.ACCOUNT_FILE,
            ):
                shutil.copyfile(
                    self.study.outputs / release_files.RELEASE_STAGE / name, directory / name
                )

    def _log_evaluation(self, run: Run, record: Record, *, is_linked: bool) -> None:
        """Log the evaluation of `record`. `is_linked` means that its checkpoint is up to date."""
        evaluation = self.study.load_evaluation(record)
        run_directory = self.study.get_run_directory(record)
        with self._upload_files(run) as directory:
            evaluation.save(directory)
            write_json(directory / RECORD_FILE, asdict(record))
            checkpoint_directory = directory / CHECKPOINT_DIRECTORY
            if not (run_directory / SETTINGS_FILE).exists():
                # A run of release 0.1 has its views and decision rule only in its evaluation.
                write_json(checkpoint_directory / SETTINGS_FILE, evaluation.views["plain"])
            elif not is_linked:
                # These are written after training, when the weights may be uploaded already.
                checkpoint_directory.mkdir()
                for name in (SETTINGS_FILE, TRAINING_SET_FILE):
                    if (run_directory / name).exists():
                        shutil.copyfile(run_directory / name, checkpoint_directory / name)
        # MLflow cannot delete a metric, so one that the new evaluation lacks is set to NaN.
        previous_metrics = run.data.metrics if EVALUATED_TAG in run.data.tags else {}
        optional_prefixes = ("outside/", "noisecrop/", "by ")
        metrics: MetricValues = {
            name: None for name in previous_metrics if name.startswith(optional_prefixes)
        }
        self._log_batch(run, metrics | entries.get_evaluation_metrics(record, evaluation))

    def _log_batch(
        self,
        run: Run,
        metrics: MetricValues | None = None,
        history: Sequence[dict[str, float]] = (),
        params: dict[str, str] | None = None,
        tags: dict[str, str] | None = None,
    ) -> None:
        """Log `tags`, and the `metrics`, epochs of `history` and `params` that `run` lacks."""
        timestamp, logged_metrics = int(time.time() * 1000), run.data.metrics
        new_metrics = [
            Metric(name, math.nan if value is None else value, timestamp, 0)
            for name, value in (metrics or {}).items()
            if logged_metrics.get(name) != value
        ]
        for epoch in history[int(logged_metrics.get("epoch", 0)) :]:
            step = int(epoch["epoch"])
            new_metrics += [
                Metric(f"curve/{name}", value, timestamp, step)
                for name, value in epoch.items()
                if name != "epoch" and value is not None
            ]
            new_metrics.append(Metric("epoch", step, timestamp, step))
        new_params = [
            Param(name, value)
            for name, value in (params or {}).items()
            if name not in run.data.params
        ]
        new_tags = [RunTag(name, value) for name, value in (tags or {}).items()]
        self.tracking.client.log_batch(run.info.run_id, new_metrics, new_params, new_tags)


def _get_run_key(record: Record) -> tuple[str, str]:
    """Return the record and variant tags. MLflow parameters are immutable, so they are hashed."""
    return record.id, compute_hash(record.params)


def _get_name_prefix(grid: str) -> str:
    return "" if grid == "current" else f"[{grid}] "


def _get_user_name() -> str:
    try:
        return getpass.getuser()
    except KeyError, OSError:  # A container's user id may have no passwd entry.
        return "unknown"
