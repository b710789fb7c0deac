import re
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

from fairderm.report.model.account import ModelDescription, build_account
from fairderm.report.model.card import render_model_card
from fairderm.report.model.page import render_model_page

CHROMIUM = shutil.which("chromium")
MARKUP = "<img src=x onerror=alert(1)> | *a* [b](c) {{ 7 * 7 }} $x$\n# d"
RENDERERS = pytest.mark.parametrize("render", [render_model_page, render_model_card])


@RENDERERS
def test_document_shows_the_figures_and_verdicts_of_the_account(render, account):
    text, overall = render(account), account["overall"]
    rates = [overall[name]["value"] for name in ("sensitivity", "specificity", "ppv", "npv")]
    rates += [point["specificity"]["value"] for point in account["operating_points"]]
    rates += [group["sensitivity"] for group in account["audits"]["age"]["by_group"].values()]
    expected_texts = [f"{rate:.1%}" for rate in rates] + [
        f"{overall['auc']['value']:.3f}",
        f"{overall['brier_score']['value']:.3f}",
        f"{account['excluded']['predicted_negative']['value']:.1%} are predicted negative",
        "benign, which covers nevus and keratosis",
        "Yes, by age",
        "Specificity is lower in “55 and over”",
        "Yes, on ruler",
        "0.876",
    ]
    assert [expected for expected in expected_texts if expected not in text] == []
    assert "phantom" not in text


@RENDERERS
def test_document_omits_parts_without_data(render, inputs):
    table = inputs["predictions"][["label", "prediction"]].dropna()
    description = ModelDescription("model", ("benign", "melanoma"), data={"phantom": True})
    text = render(build_account(description, table, table[[]], table[[]]))
    assert all(part in text for part in ("Confusion matrix", "Not measured", "phantoms"))
    assert not re.search(r"AUC|Operating points|By group|By diagnosis|None\b", text)


@pytest.mark.parametrize("query", ["label == 'benign'", "index < 6", "prediction == 'abstain'"])
def test_page_renders_degenerate_test_set(inputs, query):
    rows = inputs["predictions"].query(query).index
    frames = {name: inputs[name].loc[rows] for name in ("predictions", "groups", "confounders")}
    text = render_model_page(build_account(inputs["description"], **frames))
    assert "Confusion matrix" in text
    assert not re.search(r"\b(nan|None)\b", re.sub(r'src="[^"]*"', "", text))


def test_confounder_that_equals_label_cannot_be_judged(inputs):
    confounders = inputs["predictions"][["label"]].rename(columns={"label": "clinic"})
    account = build_account(**inputs | {"confounders": confounders, "groups": confounders[[]]})
    text = render_model_card(account)
    assert "confounders? Cannot tell" in text
    assert "alone, they give an AUC of 1.000" in text


def test_group_without_positives_is_named(inputs):
    is_dark = inputs["predictions"].eval("label == 'benign' and index < 10")
    groups = is_dark.map({True: "dark", False: "light"}).to_frame("skin_tone")
    text = render_model_card(build_account(**inputs | {"groups": groups}))
    assert "Sensitivity is unknown in “dark”" in text


@pytest.fixture
def markup_account(inputs):
    return build_account(
        replace(inputs["description"], name=MARKUP, reason=MARKUP, notes=[MARKUP]),
        inputs["predictions"].replace({"diagnosis": {"bcc": MARKUP}}),
        inputs["groups"][["age"]].replace({"under 55": MARKUP}),
        inputs["confounders"].rename(columns={"ruler": MARKUP}),
    )


def test_card_escapes_user_text(markup_account):
    text = render_model_card(markup_account)
    assert (
        r"| &lt;img src=x onerror=alert(1)&gt; \| \*a\* \[b\](c) {{ 7 \* 7 }} \$x\$ \# d |" in text
    )
    assert not re.search(r"<img|\[b\]|\n# d", text)


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")
def test_page_is_self_contained_and_printable_in_browser(account, markup_account, tmp_path):
    path = tmp_path / "model.html"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(offline=True, viewport={"width": 1280, "height": 1000})
        errors, requests = [], []
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        path.write_text(render_model_page(account), encoding="utf-8")
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollHeight") <= 2000
        assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True, True]
        assert page.locator(".forest:visible").count() == 8
        assert len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 2
        page.emulate_media(media="print")
        assert "AUC, conflicting" in page.inner_text("body")

        page.emulate_media(media="screen")
        page.set_viewport_size({"width": 375, "height": 800})
        path.write_text(render_model_page(markup_account), encoding="utf-8")
        page.goto(path.as_uri())
        assert page.text_content("h1") == MARKUP
        assert page.locator("img").count() == 2
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert errors == []
    assert {url for url in requests if not url.startswith("data:")} == {path.as_uri()}
