import shutil
from urllib.parse import unquote

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed"),
]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


def open_and_validate_page(browser, directory, empty_directory):
    """Open a copy of the page in `empty_directory`, and validate its images, layout and links."""
    page_url = shutil.copy(directory / "index.html", empty_directory / "page.html").as_uri()
    page, errors, requests = browser.new_page(offline=True), [], []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(page_url)
    for summary in page.query_selector_all("details:not([open]) > summary"):
        summary.click(position={"x": 5, "y": 10})
    assert not page.query_selector("details:not([open])")

    assert errors == []
    assert [url for url in requests if not url.startswith("data:")] == [page_url]
    widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
    assert len(widths) == len(list(directory.glob("figures/*.svg"))) and min(widths) > 0
    for width in (1280, 375):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    ids = page.eval_on_selector_all("[id]", "nodes => nodes.map(node => '#' + node.id)")
    links = page.eval_on_selector_all("a", "nodes => nodes.map(node => node.getAttribute('href'))")
    assert all(link in ids or (directory / link).is_file() for link in map(unquote, links))
    return page


def test_study_report_starts_with_findings(browser, study_with_report, tmp_path):
    page = open_and_validate_page(browser, study_with_report.reports, tmp_path)
    assert page.locator(".banner").is_visible()
    questions = page.locator("main > section:first-child article h2").all_text_contents()
    assert questions == [
        "Does the registered model rely on artifacts?",
        "Can training learn the artifacts?",
        "Is plain training less accurate for one group?",
        "Which model would be deployed?",
    ]


def test_browser_renders_special_names_as_text(browser, factory, full_report, tmp_path):
    page = open_and_validate_page(browser, full_report, tmp_path)
    assert page.title().endswith("<b>x</b>")
    assert page.locator("#table-correlations th").all_inner_texts()[2:] == factory.special_names
    assert page.locator("b", has_text="x").all_inner_texts() == ["<b>x</b>"]
