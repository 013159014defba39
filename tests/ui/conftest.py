import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.ui.helpers import PATIENCE, Server, end_runs

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path)
    yield server
    server.end()
    end_runs(server.runs)


@pytest.fixture
def page():
    """A tab in headless Chromium. It must load nothing from another host, and meet no dialog."""
    if not BROWSER:
        pytest.skip("The web page's browser tests need chromium on PATH: apt-get install chromium")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER, args=["--disable-gpu", "--disable-quic"])
        page = browser.new_page(viewport={"width": 1280, "height": 1000}, locale="en-US")
        page.set_default_timeout(PATIENCE * 1000)
        requests, dialogs = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
        yield page
        browser.close()
    assert not [url for url in requests if not url.startswith(("http://127.0.0.1:", "data:", "blob:"))]
    assert not dialogs
