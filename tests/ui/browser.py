"""Fixtures and user actions for testing the page in headless Chromium. A test module shares one server."""

import json
import shutil
from contextlib import closing

import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from tests.ui.helpers import PATIENCE, Server, end_runs

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKS = [
    pytest.mark.browser,
    pytest.mark.skipif(not BROWSER, reason="The web page's tests need a browser: apt-get install chromium"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with closing(Server(tmp_path_factory.mktemp("server"))) as server:
        yield server


@pytest.fixture(scope="module")
def window():
    """All tests share this browser window, because its cache halves the time that the page takes to load."""
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER, args=["--disable-gpu"])
        window = browser.new_page(viewport={"width": 1280, "height": 800}, locale="en-US", reduced_motion="reduce")
        window.set_default_timeout(PATIENCE * 1000)
        yield window


@pytest.fixture
def page(server, window):
    """The open page. The test fails if it contacts another host, a request fails, or a script opens a dialog."""
    requests, faults = [], []
    listeners = {
        "request": lambda request: requests.append(request.url),
        "response": lambda response: response.status == 500 and faults.append(response.url),
        "dialog": lambda dialog: (faults.append(dialog.message), dialog.dismiss()),
    }
    for event, listener in listeners.items():
        window.on(event, listener)
    window.goto(server.address)
    expect(window.locator("#report")).to_contain_text("Name a model and data.")
    settle(window)
    yield window
    for event, listener in listeners.items():
        window.remove_listener(event, listener)
    window.context.set_offline(False)
    window.unroute_all()
    window.goto(f"{server.url}/gradio_api/app_id")  # leave the page, or its script would save the form again
    window.evaluate("localStorage.clear(), sessionStorage.clear()")
    end_runs(server.runs)
    shutil.rmtree(server.runs.folder, ignore_errors=True)
    window.request.post(f"{server.url}/gradio_api/run/new_chat", data={"data": []}, timeout=PATIENCE * 1000)
    assert not [url for url in requests if not url.startswith((server.url, "data:", "blob:"))]
    assert not faults


def settle(page):
    """Wait until the server has answered every click."""
    expect(page.locator("body.waiting")).to_have_count(0)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def click(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).click()


def in_chinese(page):
    page.get_by_text("中文").click()
    expect(page.get_by_role("tab", name="训练", exact=True)).to_be_visible()


def open_run(page, run):
    click(page, "Runs", "tab")
    page.locator(f'#runs label:has(input[value="{run.folder.name}"])').click()
    shows(page, "status", str(run.output()))


def unfold(page, *titles):
    for title in titles:
        page.locator("button.label-wrap").filter(has=page.get_by_text(title, exact=True)).click()


def field(page, name):
    return page.locator(f"#{name}").locator("input, textarea")


def fill(page, **values):
    for name, value in values.items():
        field(page, name).fill(str(value))


def upload(page, button, path):
    with page.expect_file_chooser() as chooser:
        click(page, button)
    chooser.value.set_files(path)


def load(page, options, folder):
    (folder / "given.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(options, default=str))))
    upload(page, "Load YAML", folder / "given.yaml")
    expect(page.locator("#train-message")).to_contain_text("Loaded given.yaml")


def command(page):
    return page.get_by_role("textbox", name="The same on the command line")


def shows(page, name, text):
    """Expect element `name` to show `text`. Only visible text counts, so the hidden language does not."""
    expect(page.locator(f"#{name}")).to_contain_text(text, use_inner_text=True)


def choose(page, name, option):
    field(page, name).click()
    click(page, str(option), "option")


def try_checkpoint(page, checkpoint, panel="Ask"):
    click(page, "Try", "tab")
    field(page, "checkpoint").fill(str(checkpoint))
    field(page, "checkpoint").press("Enter")
    click(page, panel, "tab")


def ask(page, question):
    fill(page, question=question)
    click(page, "Ask")
    expect(field(page, "question")).to_have_value("")
