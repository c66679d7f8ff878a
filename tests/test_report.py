"""The report, in a real browser."""

import os
import shutil

import pandas as pd
import pytest
import tiny
from playwright.sync_api import sync_playwright

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
HOSTILE = [
    "</script><script>window.hacked=1</script>",
    '<img src=x onerror="window.hacked=1">',
    '<a href="https://example.org">link</a>',
    "%{x} {{7*7}} 好吃 &amp;",
]


@pytest.mark.skipif(BROWSER is None and not os.environ.get("CI"), reason="no Chromium on PATH")
def test_hostile_texts_and_labels_stay_text(train):
    texts = [f"{HOSTILE[at % 4]} {text}" for at, text in enumerate(tiny.demo().text[:100])]
    run = train(train=pd.DataFrame({"text": texts, "label": sorted(HOSTILE * 25)}), report=True)
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=BROWSER, args=quiet).new_page()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto((run.path / "report.html").resolve().as_uri())
        assert page.locator(".js-plotly-plot").count() == len(run.figures) == 5
        assert set(HOSTILE) <= set(page.locator("td").all_inner_texts())
        assert sorted(text[:29] for text in page.locator(".legendtext").all_text_contents()) == sorted(
            text[:29] for text in HOSTILE
        )
        page.locator(".scatterlayer .point").first.hover(force=True)
        shown = "".join(page.locator(".hovertext").first.text_content().split())
        assert any("".join(text.split()) in shown for text in texts)
        assert page.locator("img, a[*|href*='example.org']").count() == 0 and page.evaluate("window.hacked") is None
        assert not errors and [url for url in requests if not url.startswith(("file:", "data:"))] == []


def test_many_classes_get_top_confusions(train):
    run = train(train=tiny.demo().assign(label=[f"c{at % 40}" for at in range(320)]), validation_share=0.3, report=True)
    assert {"Top confusions (label → prediction)", "F1 by class: the 20 lowest"} < set(run.figures)
