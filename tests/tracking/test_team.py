import pytest

from fairderm.api.models import open_model


@pytest.mark.slow
def test_clones_share_remote_store_without_storing_password(
    registered_study,
    clone_study,
    run_stages,
    list_runs,
    start_server,
    run_cli,
    tmp_path,
    monkeypatch,
):
    expected_names = sorted(run.info.run_name for run in list_runs(registered_study))
    command = "mlflow server --host 127.0.0.1 --workers 1 --backend-store-uri sqlite:///team.db"
    environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with start_server(*command.split(), cwd=tmp_path, env=environment) as (port, _):
        for name in ("ana", "ben"):
            study = clone_study(registered_study, tmp_path / name)
            monkeypatch.chdir(study.root)
            monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://{name}:hunter2@127.0.0.1:{port}")
            run_stages(study.root, "train report register")
            result = run_cli("sync", "--json")
            assert result["store"] == f"http://127.0.0.1:{port}"
            assert set(result["versions"].values()) == {1}
            assert sorted(run.info.run_name for run in list_runs(study)) == expected_names
        assert run_cli("promote", "--json")["moved"]
        assert open_model("models:/fairderm-melanoma@champion").classes == ["benign", "melanoma"]
    paths = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in paths if b"hunter2" in path.read_bytes()]
