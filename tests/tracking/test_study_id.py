from fairderm.study.study import Study
from fairderm.study.study_id import STUDY_ID_FILE, store_study_id
from fairderm.tracking.store import Tracking


def test_shallow_clone_keeps_experiment_names_of_format_1_study(run_command, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/team.db")
    origin, clone = tmp_path / "origin", tmp_path / "clone"
    git = ["git", "-C", origin, "-c", "user.name=Ana", "-c", "user.email=ana@example.org"]
    run_command("git", "init", origin)
    run_command(*git, "commit", "--allow-empty", "-m", "Create the study")
    expected = f" (study {run_command(*git, 'rev-parse', 'HEAD').stdout[:7]})"
    assert Tracking(Study(origin))._experiment_suffix == expected

    store_study_id(origin)
    run_command(*git, "add", STUDY_ID_FILE)
    run_command(*git, "commit", "-m", "Upgrade")
    run_command("git", "clone", "--depth", "1", origin.as_uri(), clone)
    assert Tracking(Study(clone))._experiment_suffix == expected
