"""The study's files determine the registry: in a new store, in a clone, and after UI changes."""

import shutil

import pytest
from mlflow import MlflowClient

from fairderm.registry.ledger import LEDGER_FILE
from fairderm.registry.registry import reconcile_registry
from fairderm.tracking.store import Tracking

pytestmark = pytest.mark.slow

MODEL_NAME = "fairderm-melanoma"


@pytest.fixture(scope="module")
def advanced_study(registered_study, clone_study, run_stages, run_cli, tmp_path_factory):
    """Champions 1 and 3, and the candidate 4, a new release model. 2 was deleted. Read-only."""
    root = tmp_path_factory.mktemp("advanced") / "study"
    study = clone_study(registered_study, root, evaluate={"sensitivity": 0.7})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        run_cli("promote")
        for record in study.read_records("evaluate"):
            if record.bias == 0 and record.method in ("adjusted", "erm"):
                run_cli("promote", record.folder, "--force")
    client = Tracking(study).client
    client.delete_model_version(MODEL_NAME, "2")
    client.set_registered_model_alias(MODEL_NAME, "staging", "1")
    return run_stages(root, "release register")


def test_deleted_store_is_rebuilt_with_numbers_models_aliases_and_history(
    advanced_study, clone_study, read_registry, run_cli, list_runs, tmp_path, monkeypatch
):
    expected = read_registry(advanced_study)
    assert list(expected[MODEL_NAME]["versions"]) == [1, 3, 4]
    assert expected[MODEL_NAME]["aliases"] == {"candidate": 4, "champion": 3, "staging": 1}
    study = clone_study(advanced_study, tmp_path / "study")
    monkeypatch.chdir(study.root)
    shutil.rmtree(study.root / "mlruns")
    # Version 3 outlives its run.
    study.write_index("train")

    assert run_cli("sync", "--json")["versions"][MODEL_NAME] == 4
    assert read_registry(study) == expected
    assert (study.root / LEDGER_FILE).read_text() == (advanced_study.root / LEDGER_FILE).read_text()
    assert all(run.inputs.dataset_inputs for run in list_runs(study))
    result = run_cli("promote", "--rollback", "--json")
    assert (result["before"]["version"], result["after"]["version"]) == (3, 1)


def test_clone_restores_registry_and_follows_later_promotions(
    advanced_study, clone_study, read_registry, run_command, run_cli, tmp_path, monkeypatch
):
    origin = clone_study(advanced_study, tmp_path / "origin")
    commit = ["git", "-c", "user.name=Ana", "-c", "user.email=ana@example.org", "commit"]
    run_command("git", "add", "registry", cwd=origin.root)
    run_command(*commit, "-m", "Promote", cwd=origin.root)
    tracked_paths = run_command("git", "ls-files", "registry", cwd=origin.root).stdout.split()
    assert {path.rpartition(".")[2] for path in tracked_paths} == {"json", "dvc", "gitignore"}

    clone = clone_study(origin, tmp_path / "clone")
    shutil.rmtree(clone.root / "mlruns")
    run_command("git", "clean", "-dfxq", "registry", cwd=clone.root)
    reconcile_registry(clone)
    assert not any(read_registry(clone)[MODEL_NAME]["versions"][1]["files"])
    run_command("dvc", "checkout", "--recursive", "registry", cwd=clone.root)
    reconcile_registry(clone)
    assert read_registry(clone) == read_registry(origin)

    monkeypatch.chdir(origin.root)
    run_cli("promote", "4", "--force")
    Tracking(origin).client.delete_model_version(MODEL_NAME, "1")
    reconcile_registry(origin)
    shutil.copyfile(origin.root / LEDGER_FILE, clone.root / LEDGER_FILE)
    reconcile_registry(clone)
    assert read_registry(clone) == read_registry(origin)
    assert read_registry(clone)[MODEL_NAME]["aliases"] == {"candidate": 4, "champion": 4}

    # An older ledger, as after `git checkout`, does not move the champion back.
    shutil.copyfile(advanced_study.root / LEDGER_FILE, clone.root / LEDGER_FILE)
    reconcile_registry(clone)
    assert read_registry(clone) == read_registry(origin)


def test_interruption_while_skipping_deleted_number_keeps_numbers(
    advanced_study, clone_study, read_registry, tmp_path, monkeypatch
):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    study = clone_study(advanced_study, tmp_path / "study")
    Tracking(study).client.delete_registered_model(MODEL_NAME)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MlflowClient, "delete_model_version", raise_interrupt)
        reconcile_registry(study)
    reconcile_registry(study)
    assert read_registry(study) == read_registry(advanced_study)


def test_deleted_candidate_returns_only_by_promotion_with_new_number(study, read_registry, run_cli):
    Tracking(study).client.delete_model_version(MODEL_NAME, "1")
    assert MODEL_NAME not in run_cli("sync", "--json")["versions"]
    assert read_registry(study)[MODEL_NAME] == {"versions": {}, "aliases": {}}
    assert run_cli("promote", "outputs/release/model", "--json")["after"]["version"] == 2
    assert run_cli("sync", "--json")["versions"][MODEL_NAME] == 2
    assert read_registry(study)[MODEL_NAME]["aliases"] == {"candidate": 2, "champion": 2}
