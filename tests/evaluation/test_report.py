import pytest
from playwright.sync_api import sync_playwright

from tests.evaluation.scripted import evaluate_with
from tests.ui.browser import BROWSER, MARKS

pytestmark = MARKS
HOSTILE = "</div><script>document.title = 1</script><img src=x.png> {{ 7 * 7 }} &amp; 租约"


def test_the_report_in_a_browser(train, tmp_path, capsys):
    questions = [{"question": f"Fee {at}? {HOSTILE}", "answer": f"${at}00"} for at in range(1, 7)]
    rows = [{"document": "A lease.", "qas": questions[:2]}, *questions[2:]]
    tuned = ["$100", "$200", HOSTILE + "\x1b\u202e" + "w" * 300, "$400", "$1", "$600"]
    base = ["$1", "$1", "$1", "$400", "The fee is $500.", "$1"]
    found = evaluate_with(tuned + base, rows, tmp_path, adapters=train(), compare="base", tasks=["loss", "answers"])
    main = found["differences"]["answer_match"]
    assert (main["difference"], main["rows"], main["documents"]) == (pytest.approx(2 / 6), 6, 5)
    assert found["differences"]["loss"]["documents"] == 5

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER, args=["--disable-gpu"])
        page, requests = browser.new_page(offline=True, viewport={"width": 1280, "height": 900}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address := (tmp_path / "out" / "report.html").as_uri())
        headline = page.inner_text("#headline")
        assert "no more than the noise: answer match +33.3 points" in headline and "6 rows on 5 documents" in headline
        assert headline in capsys.readouterr().out
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 100)") == [True, True]
        said = page.locator(".said").all_inner_texts()
        assert said[:4] == ["$1", "The fee is $500.", HOSTILE + r"\x1b\u202e" + "w" * 300, "$1"]
        assert page.locator(".question").first.inner_text() == f"Fee 5? {HOSTILE}"
        left, right = (page.locator(".reply").nth(at).bounding_box() for at in (0, 1))
        assert left["y"] == right["y"] and left["x"] < right["x"]
        page.check("#better")
        assert page.locator("article:visible").count() == 3
        page.get_by_label("All").check()
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.locator("script").count() == 0 and requests == [address]
