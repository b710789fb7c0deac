"""A stage computes only missing outputs, after a change, an interruption or a move."""

import shutil
import signal
import subprocess
import sys

import pytest

from fairderm import versions
from fairderm.api.models import open_model
from fairderm.methods import list_method_names
from fairderm.study.study import Study
from fairderm.training.spec import get_method_version

CACHED_STAGES = "search train evaluate fair_train prune fair_evaluate"

# Runs stages, and kills itself just before the last stage renames its second run directory.
SELF_KILLING_SCRIPT = """
import importlib, itertools, os, pathlib, signal, sys
from fairderm.study.study import Study

def replace_or_kill(source, target, rename_counter=itertools.count(1)):
    if source.is_dir() and next(rename_counter) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    os.replace(source, target)

for name in sys.argv[1:]:
    if name == sys.argv[-1]:
        pathlib.Path.replace = replace_or_kill
    importlib.import_module(f"fairderm.pipeline.stages.{name}").run_stage(Study.find_current())
"""


def snapshot_outputs(study):
    """Return the content of each index, and the modification time of every other output file."""
    return {
        path: path.read_bytes() if path.name == "index.json" else path.stat().st_mtime_ns
        for path in study.outputs.rglob("*")
        if path.is_file()
    }


@pytest.mark.slow
def test_new_scoring_version_rescores_without_training(
    tiny_study, copy_study, run_stages, trained_epochs, monkeypatch
):
    root = copy_study()
    monkeypatch.setattr(versions, "SCORING", "next")
    study = run_stages(root, CACHED_STAGES)
    for stage in ("evaluate", "fair-evaluate"):
        for old, new in zip(tiny_study.read_records(stage), study.read_records(stage), strict=True):
            assert old.folder == new.folder and old.evaluation != new.evaluation

    before = snapshot_outputs(study)
    run_stages(root, CACHED_STAGES)
    assert snapshot_outputs(study) == before and not trained_epochs


def test_new_method_version_affects_only_that_method(monkeypatch):
    before = {name: get_method_version(name) for name in list_method_names()}
    monkeypatch.setitem(versions.METHODS, "rsc", "next")
    assert [name for name in before if get_method_version(name) != before[name]] == ["rsc"]


@pytest.mark.slow
def test_only_added_bias_level_trains_and_removed_level_is_unlisted(
    copy_study, run_stages, update_settings, trained_epochs
):
    root = copy_study(trap={"biases": [0, 0.5, 1], "methods": ["erm"]})
    study = run_stages(root, "split search train evaluate")
    added_keys = {record.key for record in study.read_records("evaluate") if record.bias == 0.5}
    assert {spec.key for spec in trained_epochs} == added_keys != set()
    trained_epochs.clear()
    update_settings(root, trap={"biases": [0.5, 1]})
    study = run_stages(root, "split search train evaluate")
    for stage in ("search", "train", "evaluate"):
        assert {record.bias for record in study.read_records(stage)} == {0.5, 1}
    assert not trained_epochs


@pytest.mark.slow
def test_killed_stages_resume_without_losing_or_repeating_runs(
    tiny_study, copy_study, run_stages, hash_results
):
    root, modification_times = copy_study(), {}
    for stage in CACHED_STAGES.split():
        shutil.rmtree(root / "outputs" / stage.replace("_", "-"))
    shutil.rmtree(root / ".scratch")
    for stages in ("search", "search train fair_train", "fair_train prune"):
        command = [sys.executable, "-c", SELF_KILLING_SCRIPT, *stages.split()]
        assert subprocess.run(command, cwd=root).returncode == -signal.SIGKILL
        paths = [
            *root.glob("outputs/search/trials/*"),
            *root.glob("outputs/*train/runs/*/weights.*"),
        ]
        modification_times = {path: path.stat().st_mtime_ns for path in paths} | modification_times
        assert not list(root.glob("outputs/**/.draft-*"))
    with Study(root).acquire_lock():
        study = run_stages(root, CACHED_STAGES)
    assert hash_results(study) == hash_results(tiny_study)
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    assert not list(root.rglob(".draft-*"))


@pytest.mark.slow
def test_moved_study_reuses_its_runs(tiny_study, copy_study, run_stages, trained_epochs):
    study = run_stages(copy_study("étude à moi"), f"masks artifacts split {CACHED_STAGES}")
    records = study.read_records("evaluate")
    assert records == tiny_study.read_records("evaluate") and not trained_epochs
    expected = open_model(tiny_study.get_run_directory(records[0])).decision
    assert open_model(study.get_run_directory(records[0])).decision == expected
