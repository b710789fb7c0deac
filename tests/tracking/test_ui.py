import re
import shutil
import socket
import subprocess
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from fairderm.errors import InputError

pytestmark = pytest.mark.slow

CHROMIUM = shutil.which("chromium")


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_ui_filters_and_compares_runs(study, start_server, tmp_path):
    external_urls = []

    def abort_request(route):
        external_urls.append(route.request.url)
        route.abort()

    with (
        start_server("fairderm", "ui", "--no-browser", stdout=subprocess.PIPE, text=True) as (
            port,
            process,
        ),
        sync_playwright() as playwright,
    ):
        table_url = next(line for line in process.stdout if "/#/" in line).strip()
        assert table_url.startswith(f"http://127.0.0.1:{port}/#/")
        offline_flag = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[offline_flag])
        page = browser.new_page(viewport={"width": 1800, "height": 900})
        page.route(lambda url: urlsplit(url).hostname != "127.0.0.1", abort_request)
        expect.set_options(timeout=30_000)
        page.goto(table_url)

        run_links = page.get_by_role("link", name=re.compile(r"bias \d, run 1 \(phantoms\)"))
        expect(run_links).to_have_count(8)
        page.screenshot(path=tmp_path / "table.png")
        for column in ("method", "bias", "auc_test"):
            expect(page.get_by_role("columnheader", name=column).first).to_be_visible()

        search_box = page.get_by_placeholder(re.compile("metrics.rmse"))
        search_box.fill("params.method = 'erm'")
        search_box.press("Enter")
        expect(run_links).to_have_count(2)
        search_box.fill("params.bias = '1' and tags.oracle = 'false'")
        search_box.press("Enter")
        expect(run_links).to_have_count(3)

        page.get_by_role("checkbox", name="Select all runs").check()
        page.get_by_role("button", name="Compare").click()
        expect(page.get_by_text("Comparing 3 Runs").first).to_be_visible()
        expect(page.get_by_role("row", name=re.compile("^method .*groupdro"))).to_be_visible()
        page.screenshot(path=tmp_path / "compare.png")
        browser.close()

        process.terminate()
        assert process.wait(60) == 0
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
    assert external_urls == []


def test_ui_rejects_port_in_use(study, run_cli):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(InputError, match="free"),
    ):
        run_cli("ui", "--port", listener.getsockname()[1])
