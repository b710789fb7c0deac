import base64
import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from fairderm.errors import InputError
from fairderm.study.study import Study
from fairderm.tracking.store import Tracking


@pytest.fixture
def unauthorized_server():
    """The host of a server that responds 401 to every request, and the headers it received."""
    authorization_headers = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            authorization_headers.append(self.headers.get("Authorization"))
            self.send_error(401)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield f"127.0.0.1:{server.server_port}", authorization_headers
        server.shutdown()


@pytest.mark.slow
def test_password_is_sent_to_server_and_redacted_from_output(
    study, unauthorized_server, run_cli, monkeypatch, caplog, capfd
):
    host, authorization_headers = unauthorized_server
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ana:hunter%2F2@{host}")
    with pytest.raises(InputError, match=f"MLflow at http://{host} failed") as error:
        run_cli("sync")
    assert set(authorization_headers) == {"Basic " + base64.b64encode(b"ana:hunter/2").decode()}
    assert "hunter" not in "".join([str(error.value), caplog.text, *capfd.readouterr()])
    assert error.value.__suppress_context__


@pytest.mark.parametrize(
    "uri",
    [
        "http://ana:hunter/2@{}",
        "http://ana:hunter#2@{}",
        "http://ana:hunter?2@{}",
        "http://ana:[hunter]@{}",
        "ana:hunter@{}",
        "htp://ana:hunter@{}",
        "http://{}?token=hunter",
    ],
)
def test_malformed_uri_error_redacts_password(
    tmp_path, unauthorized_server, uri, monkeypatch, capfd
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.format(unauthorized_server[0]))
    with (
        pytest.raises(InputError, match="MLFLOW_TRACKING_URI") as error,
        Tracking(Study(tmp_path)).connect() as tracking,
    ):
        tracking.find_experiment("fairness")
    assert "hunter" not in "".join([str(error.value), *capfd.readouterr()])
