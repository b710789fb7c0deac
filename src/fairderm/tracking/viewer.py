"""Serve the MLflow UI for a study's runs."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlencode

from fairderm.errors import InputError
from fairderm.tracking.entries import EXPERIMENT_BY_BRANCH
from fairderm.tracking.mirror import GRID_TAG
from fairderm.tracking.store import Tracking

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 5000
SAVED_VIEW_KEY = "fairderm"
# The parameter columns and the metric columns of each branch's runs table.
TABLE_COLUMNS = {
    "trap": (("method", "bias", "run"), ("auc_worst", "auc_test", "auc_val", "auc_weighted_val")),
    "fairness": (("task", "method", "run"), ("f1", "eopp1", "eopp1_p_value", "eodd")),
}


def get_runs_table_url(tracking: Tracking) -> str:
    """Save a view of the current grid in `tracking`, and return its server-relative URL."""
    for branch, (params, metrics) in TABLE_COLUMNS.items():
        if experiment_id := tracking.find_experiment(EXPERIMENT_BY_BRANCH[branch]):
            columns = [f"params.`{name}`" for name in params]
            columns += [f"metrics.`{name}`" for name in metrics]
            # The UI reads the column selection only from a saved view, not from the URL.
            view = {"searchFilter": f"tags.{GRID_TAG} = 'current'", "selectedColumns": columns}
            tracking.client.set_experiment_tag(
                experiment_id, f"mlflow.sharedViewState.{SAVED_VIEW_KEY}", json.dumps(view)
            )
            query = {"workflowType": "machine_learning", "viewStateShareKey": SAVED_VIEW_KEY}
            return f"/#/experiments/{experiment_id}/runs?{urlencode(query)}"
    return "/#/experiments?workflowType=machine_learning"


def find_free_port(requested_port: int | None) -> int:
    """Return `requested_port`, or if that is None, 5000 or any other free loopback port.

    Raises:
        InputError: `requested_port` cannot be bound.
    """
    for port in (requested_port,) if requested_port else (DEFAULT_PORT, 0):
        try:
            with socket.create_server((LOOPBACK, port)) as listener:
                return listener.getsockname()[1]
        except OSError:
            continue
    raise InputError(f"--port {requested_port} is not free. Pass another port, or omit --port.")


@contextmanager
def serve_ui(tracking: Tracking, port: int) -> Iterator[subprocess.Popen[bytes]]:
    """Serve the store of `tracking` on a loopback `port`, and yield the process once it is ready.

    Raises:
        InputError: The server exited during startup.
    """
    command = [sys.executable, "-m", "mlflow", "server", "--host", LOOPBACK, "--port", str(port)]
    command += ["--workers", "1", "--uvicorn-opts", "--log-level warning"]
    # The URI may contain a password, and other users can read command-line arguments.
    environment = os.environ | {
        "MLFLOW_BACKEND_STORE_URI": tracking.uri,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    server = subprocess.Popen(command, cwd=tracking.root, env=environment)
    try:
        while not _is_server_ready(port):
            if server.poll() is not None:
                raise InputError(
                    f"The MLflow server exited with code {server.returncode} during startup. "
                    "Its output is above."
                )
            time.sleep(0.2)
        yield server
    finally:
        server.terminate()
        server.wait()


def _is_server_ready(port: int) -> bool:
    try:
        with closing(HTTPConnection(LOOPBACK, port, timeout=5)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
    except OSError:
        return False
