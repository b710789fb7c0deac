"""Fixtures for the tests of `fairderm.tracking` and `fairderm.registry`."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from signal import SIGKILL

import pytest
from typer.testing import CliRunner

from fairderm.cli.app import app
from fairderm.config.params import render_params
from fairderm.config.settings import Settings, merge_dicts
from fairderm.registry.versions import fetch_model, list_versions
from fairderm.storage import hash_file
from fairderm.study.study import Study
from fairderm.tracking.store import Tracking

STARTUP_TIMEOUT_SECONDS = 180


def unset_tracking_variables(patch):
    for suffix in ("URI", "USERNAME", "PASSWORD"):
        # monkeypatch restores only the variables that it has changed.
        patch.setenv(f"MLFLOW_TRACKING_{suffix}", "")
        patch.delenv(f"MLFLOW_TRACKING_{suffix}")


@pytest.fixture(scope="session", autouse=True)
def isolate_session():
    """Keep session and module fixtures away from a developer's MLflow server."""
    with pytest.MonkeyPatch.context() as patch:
        unset_tracking_variables(patch)
        # A pooled connection would outlive a database that a test deletes.
        patch.setenv("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", "NullPool")
        yield


@pytest.fixture(autouse=True)
def isolate_test(monkeypatch):
    """Remove the credentials that `Tracking` writes to the environment during a test."""
    unset_tracking_variables(monkeypatch)


@pytest.fixture(scope="session")
def clone_study():
    """Copy `study` to `root`, with `overrides` merged into its settings."""

    def copy_with_overrides(study, root, **overrides):
        shutil.copytree(study.root, root, symlinks=True)
        settings = Settings(**merge_dicts(study.settings.model_dump(), overrides))
        (root / "params.yaml").write_text(render_params(settings), encoding="utf-8")
        return Study(root)

    return copy_with_overrides


@pytest.fixture(scope="session")
def registered_study(tiny_study, tmp_path_factory, run_stages, clone_study):
    """The tiny study with an MLflow store and registered models. Read-only."""
    root = tmp_path_factory.mktemp("registered") / "study"
    clone_study(tiny_study, root, compute={"tracking": True})
    (root / "reports").mkdir(exist_ok=True)
    (root / "reports" / "index.html").write_text("<p>A report</p>")
    return run_stages(root, "register" if tiny_study.has_run("release") else "release register")


@pytest.fixture
def study(registered_study, clone_study, tmp_path, monkeypatch):
    """A copy of `registered_study`, as the working directory."""
    study = clone_study(registered_study, tmp_path / "study")
    monkeypatch.chdir(study.root)
    return study


@pytest.fixture(scope="session")
def list_runs():
    """List the MLflow runs of `study`, in the experiments whose name starts with `prefix`."""

    def search_runs(study, prefix=""):
        with Tracking(study).connect() as tracking:
            experiment_ids = [
                experiment.experiment_id
                for experiment in tracking.client.search_experiments()
                if experiment.name.startswith(prefix)
            ]
            return list(tracking.client.search_runs(experiment_ids))

    return search_runs


@pytest.fixture(scope="session")
def read_registry():
    """Return each model's aliases in `study`, and each version's description, tags and files."""

    def read_version(tracking, version):
        directory = fetch_model(tracking, version)
        paths = [path for path in directory.rglob("*") if path.is_file() and path.suffix != ".pyc"]
        return {
            "description": version.description,
            "tags": {key: value for key, value in version.tags.items() if "." not in key},
            "files": {str(path.relative_to(directory)): hash_file(path) for path in paths},
        }

    def read_models(study):
        with Tracking(study).connect() as tracking:
            return {
                model.name: {
                    "aliases": {alias: int(number) for alias, number in model.aliases.items()},
                    "versions": {
                        int(number): read_version(tracking, version)
                        for number, version in list_versions(tracking, model.name).items()
                    },
                }
                for model in tracking.client.search_registered_models()
            }

    return read_models


@pytest.fixture(scope="session")
def run_cli():
    """Run a command in this process, and return its stdout, parsed if `--json` is passed."""

    def invoke_command(*arguments, exit_code=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return invoke_command


def wait_until_healthy(process, port):
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        assert process.poll() is None, f"The server exited with code {process.returncode}."
        with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return
        time.sleep(0.2)
    pytest.fail(f"The server on port {port} did not start in {STARTUP_TIMEOUT_SECONDS} s.")


@pytest.fixture(scope="session")
def start_server():
    """Run `command` with a free `--port`, and yield the port and the process."""

    @contextmanager
    def run_server(*command, **options):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        process = subprocess.Popen(
            [*map(str, command), "--port", str(port)],
            env=os.environ | {"PATH": path} | options.pop("env", {}),
            start_new_session=True,
            **options,
        )
        try:
            wait_until_healthy(process, port)
            yield port, process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, SIGKILL)
            process.wait()

    return run_server
