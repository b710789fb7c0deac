import hashlib
import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from typer.testing import CliRunner

from fairderm.cli.data import app
from fairderm.data.download import read_catalogue
from fairderm.errors import InputError

CONTENT = np.random.default_rng(0).bytes(300_000)


class FileRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        range_header = self.headers.get("Range")
        server.requests.append((self.path, range_header))
        if self.path not in server.files:
            self.send_error(404)
            return
        start = int(range_header[6:-1]) if range_header and server.supports_ranges else 0
        body = server.files[self.path][start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: server.byte_limit])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), FileRequestHandler) as server:
        server.files, server.requests = {}, []
        server.byte_limit, server.supports_ranges = None, True
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def download_files(server, tmp_path):
    def run_get_command(*file_specs):
        address = f"http://127.0.0.1:{server.server_port}"
        entry = {"title": "T", "licence": "CC0", "credit": "C", "address": address}
        catalogue_path = tmp_path / "catalogue.yaml"
        sources = {"mock": entry | {"files": list(file_specs)}}
        # JSON is a subset of YAML 1.2.
        catalogue_path.write_text(json.dumps({"format": 1, "sources": sources}))
        arguments = ["get", "mock", str(tmp_path / "out"), "--catalogue", str(catalogue_path)]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    return run_get_command


def build_file_spec(name, content):
    return {"path": name, "checksum": f"md5:{hashlib.md5(content).hexdigest()}"}


def build_zip_archive(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def test_download_extracts_archives_and_skips_existing_files(server, download_files, tmp_path):
    archive = build_zip_archive({"Input/": "", "Input/a.jpg": "A"})
    server.files = {"/Input.zip": archive, "/sets/0.5.csv": b"half", "/sets/1.csv": b"one"}
    file_specs = [
        build_file_spec("Input.zip", archive),
        {"path": "sets/{f}.csv", "each": {"f": [0.5, 1]}},
    ]
    assert "Licence: CC0" in download_files(*file_specs)
    assert (tmp_path / "out/Input/a.jpg").read_text() == "A"
    assert (tmp_path / "out/sets/0.5.csv").read_text() == "half"
    download_files(*file_specs)
    assert len(server.requests) == 3


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_download_resumes_after_interrupted_connection(
    server, download_files, tmp_path, supports_ranges
):
    server.files = {"/a.csv": CONTENT}
    server.byte_limit, server.supports_ranges = 200_000, supports_ranges
    with pytest.raises(InputError, match="again to resume"):
        download_files(build_file_spec("a.csv", CONTENT))
    assert not (tmp_path / "out/a.csv").exists()
    server.byte_limit = None
    download_files(build_file_spec("a.csv", CONTENT))
    assert (tmp_path / "out/a.csv").read_bytes() == CONTENT
    assert 100_000 < int(server.requests[1][1][6:-1]) <= 200_000


@pytest.mark.parametrize(
    ("file_spec", "message"),
    [
        (build_file_spec("a.zip", b"other"), "checksum"),
        ({"path": "a.zip", "bytes": 5}, "expected 5"),
        ({"path": "a.zip"}, "corrupt"),
        ({"path": "absent.csv"}, "404"),
        ({"path": "../a.zip"}, "resolves outside"),
    ],
)
def test_download_rejects_and_deletes_invalid_file(
    server, download_files, tmp_path, file_spec, message
):
    server.files = {"/a.zip": CONTENT}
    with pytest.raises(InputError, match=message):
        download_files(file_spec)
    assert {path.name for path in (tmp_path / "out").iterdir()} <= {".download.lock"}


def test_extraction_stays_inside_output_directory(server, download_files, tmp_path):
    server.files = {
        "/a.zip": build_zip_archive({"../../parent.txt": "x", f"{tmp_path}/absolute.txt": "x"})
    }
    download_files({"path": "a.zip"})
    extracted_paths = list(tmp_path.rglob("*.txt"))
    assert len(extracted_paths) == 2
    assert all(path.is_relative_to(tmp_path / "out/a") for path in extracted_paths)


@pytest.mark.parametrize(("name", "message"), [("PH2", "Register"), ("isic", "from: isic2019")])
def test_get_explains_manual_and_unknown_sources(name, message):
    with pytest.raises(InputError, match=message):
        CliRunner().invoke(app, ["get", name], catch_exceptions=False)


def test_get_help_lists_every_catalogue_source():
    help_text = "".join(CliRunner().invoke(app, ["get", "--help"]).stdout.split())
    assert [name for name in read_catalogue() if name not in help_text] == []
