import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.utils.file_utils import local_file_uri_to_path

from fairderm.api.models import open_model
from fairderm.registry.sync import sync_study
from fairderm.storage import read_json, write_json
from fairderm.study.data_version import get_data_version
from fairderm.study.study import Study
from fairderm.tracking import live
from fairderm.tracking.hooks import log_records, track_training
from fairderm.tracking.mirror import RECORD_TAG, list_current_records
from fairderm.tracking.store import Tracking

pytestmark = pytest.mark.slow


def summarize_runs(runs):
    """Return the name, status, parameters, metrics and artifacts of each run, without ids."""
    return sorted(
        (
            run.info.run_name,
            run.info.status,
            sorted(run.data.params.items()),
            sorted((name, repr(value)) for name, value in run.data.metrics.items()),
            sorted(
                str(path.relative_to(get_artifact_directory(run)))
                for path in get_artifact_directory(run).rglob("*.*")
            ),
        )
        for run in runs
    )


def get_artifact_directory(run):
    return Path(local_file_uri_to_path(run.info.artifact_uri))


def index_by_record_id(runs):
    return {run.data.tags[RECORD_TAG]: run for run in runs}


def read_loss_curve(study, run):
    history = Tracking(study).client.get_metric_history(run.info.run_id, "curve/loss")
    return sorted((point.step, point.value) for point in history)


def test_run_has_params_curve_metrics_and_checkpoint(registered_study, list_runs):
    runs = index_by_record_id(list_runs(registered_study, "trap"))
    assert len(runs) == len(registered_study.read_records("evaluate")) == 8
    for record in registered_study.read_records("evaluate"):
        run, directory = runs[record.id], registered_study.root / record.folder
        assert run.info.run_name == f"{record.method}, bias {record.bias:g}, run 1 (phantoms)"
        assert run.data.params["method"] == record.method
        assert float(run.data.params["bias"]) == run.data.metrics["bias"] == record.bias
        assert run.data.params["data_hash"] == read_json(directory / "run.json")["data"]
        assert run.data.tags["mlflow.source.git.commit"] == registered_study.commit
        assert run.data.tags["oracle"] == str(record.method == "groupdro-oracle").lower()
        epochs = read_json(directory / "history.json")["epochs"]
        assert read_loss_curve(registered_study, run) == [
            (epoch["epoch"], epoch["loss"]) for epoch in epochs
        ]
        scores = registered_study.load_evaluation(record).scores
        auc = {(row["set"], row["view"]): row["auc"] for row in scores}
        assert run.data.metrics["auc_test"] == auc["test", "plain"]
        assert run.data.metrics["noisecrop/auc_val"] == auc["val", "noisecrop"]
        assert run.data.metrics["outside/phone-phantoms/auc"] == auc["phone-phantoms", "plain"]
        (dataset_input,) = run.inputs.dataset_inputs
        assert dataset_input.dataset.digest == get_data_version(registered_study)
        assert (get_artifact_directory(run) / "checkpoint/predictor.json").samefile(
            directory / "predictor.json"
        )
        assert read_json(directory / "predictor.json")["quality_limits"]
        assert "by skin_tone/eopp1" in run.data.metrics
        assert (get_artifact_directory(run) / "checkpoint/weights.safetensors").samefile(
            directory / "weights.safetensors"
        )


def test_trials_and_pruned_runs_are_tagged_with_parent(registered_study, list_runs):
    runs = index_by_record_id(list_runs(registered_study))
    for stage, tag in (("search", "mlflow.parentRunId"), ("prune", "pruned from")):
        children = [record for record in registered_study.read_records(stage) if record.parent]
        assert children
        for record in children:
            assert runs[record.id].data.tags[tag] == runs[record.parent].info.run_id


def test_sync_is_idempotent_and_relinks_checkpoints(study, list_runs, run_cli):
    expected = {run.info.run_id: run.to_dictionary() for run in list_runs(study)}
    result = run_cli("sync", "--json")
    assert repr({run.info.run_id: run.to_dictionary() for run in list_runs(study)}) == repr(
        expected
    )
    assert result["runs"] == len(expected) - 1  # The report has a run but no record.
    assert set(result["versions"].values()) == {1}
    weights_paths = list(study.root.glob("mlruns/*/*/artifacts/checkpoint/weights.safetensors"))
    assert weights_paths and all(path.stat().st_nlink > 1 for path in weights_paths)


def test_interrupted_syncs_rebuild_deleted_store(registered_study, study, list_runs, monkeypatch):
    shutil.rmtree(study.root / "mlruns")
    remaining_writes = 0

    def wrap_with_interrupt(method):
        def call_method(*arguments, **options):
            nonlocal remaining_writes
            result = method(*arguments, **options)
            remaining_writes -= 1
            if remaining_writes == 0:
                raise KeyboardInterrupt
            return result

        return call_method

    write_methods = "create_experiment create_run log_batch set_terminated"
    write_methods += (
        " log_inputs create_registered_model create_model_version set_registered_model_alias"
    )
    for name in write_methods.split():
        monkeypatch.setattr(MlflowClient, name, wrap_with_interrupt(getattr(MlflowClient, name)))
    monkeypatch.setattr(
        Tracking, "upload_directory", wrap_with_interrupt(Tracking.upload_directory)
    )
    for attempt in range(200):
        remaining_writes = 1 + attempt % 11
        try:
            result = sync_study(study)
            break
        except KeyboardInterrupt:
            continue
    remaining_writes = -1

    assert attempt > 20
    assert summarize_runs(list_runs(study)) == summarize_runs(list_runs(registered_study))
    assert {run.info.status for run in list_runs(study)} == {"FINISHED"}
    assert result["versions"] == {"fairderm-melanoma": 1, "fairderm-melanoma-by-skin-tone": 1}
    for run in list_runs(study, "trap"):
        assert [step for step, _ in read_loss_curve(study, run)] == [1, 2, 3]


def test_removed_bias_level_is_marked_obsolete_until_restored(study, list_runs, run_stages):
    params_path = study.root / "params.yaml"
    original_text = params_path.read_text()
    expected = summarize_runs(list_runs(study, "trap"))
    params_path.write_text(original_text.replace("biases: [0.0, 1.0]", "biases: [0.0]"))
    run_stages(study.root, "split search train evaluate register")
    for run in list_runs(study, "trap"):
        is_removed = run.data.params["bias"] == "1"
        assert run.data.tags["grid"] == ("earlier" if is_removed else "current")
        assert run.info.run_name.startswith("[earlier]") == is_removed

    params_path.write_text(original_text)
    run_stages(study.root, "split search train evaluate register")
    assert summarize_runs(list_runs(study, "trap")) == expected


def test_upload_targets_each_copy_of_a_study(registered_study, clone_study, list_runs, tmp_path):
    """Copies have the same run ids, by which MLflow caches artifact locations."""
    for name in ("original", "copy"):
        study = clone_study(registered_study, tmp_path / name)
        (run,) = list_runs(study, "reports")
        with Tracking(study).connect() as tracking:
            tracking.upload_directory(run, study.reports, "uploaded")
        assert len(list(study.root.glob("mlruns/reports/*/artifacts/uploaded/index.html"))) == 1


def test_moved_study_resolves_artifact_uris(
    registered_study, clone_study, tmp_path, list_runs, monkeypatch
):
    root = tmp_path / "first"
    sync_study(clone_study(registered_study, root))
    for name in ("étude à 100% #1", "déplacée deux fois"):
        root = root.rename(tmp_path / name)
        monkeypatch.chdir(root)
        runs = list_runs(Study(root))
        assert summarize_runs(runs) == summarize_runs(list_runs(registered_study))
        assert all(get_artifact_directory(run).is_relative_to(root) for run in runs)
        run = list_runs(Study(root), "trap")[0]
        for uri in ("models:/fairderm-melanoma@candidate", f"runs:/{run.info.run_id}"):
            assert open_model(uri).run.folder.is_relative_to(root)


def test_monitor_logs_curves_and_orphaned_run_is_killed(study, list_runs, monkeypatch):
    trained_record = study.read_records("train")[0]
    first, second = (replace(trained_record, key=key, folder=f"outputs/{key}") for key in "ab")
    epochs = read_json(study.root / trained_record.folder / "history.json")["epochs"]
    monitor = live.TrainingMonitor(study, [first, second])

    def get_run(record):
        return index_by_record_id(list_runs(study, "trap"))[record.id]

    for epoch_count in (1, 2):
        for record in (first, second):
            write_json(
                study.get_checkpoint_directory(record.key) / "history.json",
                {"epochs": epochs[:epoch_count]},
            )
        monitor.poll_records()
        assert (get_run(first).info.status, len(read_loss_curve(study, get_run(first)))) == (
            "RUNNING",
            epoch_count,
        )
    shutil.copytree(study.root / trained_record.folder, study.root / first.folder)
    monitor.poll_records()
    assert get_run(first).info.status == "FINISHED"
    assert read_loss_curve(study, get_run(first)) == [
        (epoch["epoch"], epoch["loss"]) for epoch in epochs
    ]

    # The second run is orphaned, as after SIGKILL followed by a change of settings.
    assert get_run(second).info.status == "RUNNING"
    log_records(study, study.read_records("train"))
    assert get_run(second).info.status == "KILLED"


def test_training_error_marks_run_as_killed(study, list_runs, monkeypatch):
    record = replace(study.read_records("train")[0], key="a", folder="outputs/a")
    write_json(
        study.get_checkpoint_directory("a") / "history.json",
        {"epochs": [{"epoch": 1, "loss": 1.0}]},
    )
    polled, poll = threading.Event(), live.TrainingMonitor.poll_records
    monkeypatch.setattr(live, "POLL_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(
        live.TrainingMonitor, "poll_records", lambda self: (poll(self), polled.set())
    )
    with pytest.raises(MemoryError), track_training(study, [record]):
        assert polled.wait(60)
        raise MemoryError
    assert index_by_record_id(list_runs(study, "trap"))[record.id].info.status == "KILLED"


def test_sync_restores_deleted_run_without_duplicate(study, list_runs):
    expected = {run.info.run_id for run in list_runs(study)}
    Tracking(study).client.delete_run(list_runs(study, "trap")[0].info.run_id)
    sync_study(study)
    assert {run.info.run_id for run in list_runs(study)} == expected


def test_concurrent_writers_create_no_duplicate_runs(study, list_runs):
    records = [replace(record, run=9) for record in study.read_records("evaluate")]
    writers = [
        threading.Thread(target=log_records, args=(Study(study.root), records)) for _ in "ab"
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len(list_runs(study)) == len(list_current_records(study)) + len(records) + 1
