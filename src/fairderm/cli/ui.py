"""`fairderm ui`: the MLflow UI of a study."""

import sys
from typing import Annotated
lazy import signal
lazy import webbrowser

import typer
lazy from filelock import Timeout

from fairderm.cli.printing import print_message
lazy from fairderm.registry.registry import reconcile_registry
lazy from fairderm.registry.sync import sync_study
lazy from fairderm.study.study import Study
lazy from fairderm.tracking.store import Tracking
lazy from fairderm.tracking.viewer import LOOPBACK, find_free_port, get_runs_table_url, serve_ui


def open_ui(
    port: Annotated[
        int | None,
        typer.Option(
            ge=1, le=65535, description="The server's port. Default: 5000, or else any free port."
        ),
    ] = None,
    browser: Annotated[bool, typer.Option(description="Open the URL in a browser.")] = True,
) -> None:
    """Open the study's runs in the MLflow UI.

    It syncs MLflow, and serves a local store on the loopback interface.

    Example: fairderm ui --port 5001
    """

    def show_url(url: str) -> None:
        typer.echo(url)
        if browser:
            webbrowser.open(url)

    study, port = Study.find_current(), find_free_port(port)
    try:
        with study.acquire_lock(wait=False):
            sync_study(study)
    except Timeout:
        print_message("A stage is running. Its runs appear as they are logged.")
    with Tracking(study).connect() as tracking:
        relative_url = get_runs_table_url(tracking)
    if tracking.uri.startswith(("http:", "https:")):
        show_url(tracking.shown.rstrip("/") + relative_url)
        return
    # SystemExit unwinds `serve_ui`, which terminates the server.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        with serve_ui(tracking, port) as server:
            print_message("Press Ctrl-C to stop.")
            show_url(f"http://{LOOPBACK}:{port}{relative_url}")
            server.wait()
    finally:
        # Aliases that were set and versions that were deleted in the UI go into the ledger.
        reconcile_registry(study)
