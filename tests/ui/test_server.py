"""Who may use the server, and what it hands out."""

import socket
from contextlib import closing

import httpx
import psutil
import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from longspan.commands.cli import main
from longspan.ui.guard import Guard
from tests.ui.helpers import PATIENCE, Server, until

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with closing(Server(tmp_path_factory.mktemp("server"), "--login", "ann:sé:cret")) as server:
        yield server


@pytest.fixture
def client(server):
    with httpx.Client(base_url=server.url, auth=("ann", "sé:cret"), timeout=PATIENCE, trust_env=False) as client:
        yield client


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--server_name", "0.0.0.0"], "Add --login USER:PASSWORD"),
        (["--login", "ann"], "needs a user and a password"),
        (["--login", "ann:"], "needs a user and a password"),
        (["--server_port", "70000"], "--server_port cannot be '70000'"),
        (["--model", "m"], "web-ui does not take --model"),
    ],
)
def test_bad_flags_are_refused_before_listening(flags, words, capsys, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("It listens."))
    assert main(["web-ui", *flags]) == 2
    assert words in capsys.readouterr().err


def test_a_port_in_use_is_refused(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["web-ui", "--server_port", str(taken.getsockname()[1])]) == 2
    assert "Give another --server_port" in capsys.readouterr().err


def test_it_listens_on_loopback_alone(server, client):
    assert client.get("/config").json()["analytics_enabled"] is False
    connections = psutil.Process(server.process.pid).net_connections()
    assert [x.laddr for x in connections if x.status == psutil.CONN_LISTEN] == [("127.0.0.1", int(server.port))]


@pytest.mark.parametrize("path", ["/", "/config", "/gradio_api/info"])
def test_a_login_guards_every_route(client, path):
    assert client.get(path).status_code == 200
    assert client.get(path, auth=None).status_code == 401
    assert client.get(path, auth=("ann", "guess")).status_code == 401


@pytest.mark.parametrize(("host", "status"), [("localhost:9000", 200), ("[::1]:7860", 200), ("rebound.test", 403)])
def test_without_a_login_only_loopback_names_are_served(host, status):
    client = TestClient(Guard(PlainTextResponse("the page"), None, "secret"), cookies={"longspan": "secret"})
    assert client.get("/", headers={"Host": host}).status_code == status


def test_by_default_only_the_printed_address_opens_the_page(tmp_path):
    with closing(Server(tmp_path)) as server, httpx.Client(base_url=server.url, trust_env=False) as client:
        for path in ("/", "/config", "/gradio_api/info", "/?token=", "/?token=é", f"/?token={'0' * 48}"):
            assert client.get(path).status_code == 403
        assert client.post("/gradio_api/run/server", json={"data": [""]}).status_code == 403
        page = client.get(server.address, follow_redirects=True, timeout=PATIENCE)
        assert (page.status_code, "token" in str(page.url)) == (200, False)
        assert client.post("/gradio_api/run/server", json={"data": [""]}, timeout=PATIENCE).status_code == 200
    assert (tmp_path / "ui/token").stat().st_mode & 0o777 == 0o600


def test_another_origin_cannot_start_a_run(server, client):
    config = client.get("/config").json()
    start = next(each for each in config["dependencies"] if each["api_name"] == "start")
    props = {each["id"]: each["props"] for each in config["components"]}
    typed = {"model": str(server.folder / "no-model"), "dataset": str(server.folder / "no-data")}
    data = [typed.get(props[each].get("elem_id"), props[each].get("value")) for each in start["inputs"]]

    def press_start(origin, route="run/start"):
        body = {"fn_index": start["id"], "data": data, "session_hash": "a"}
        return client.post(f"/gradio_api/{route}", json=body, headers={"Origin": origin}).status_code

    for origin in ("https://other.test", "null", "http://127.0.0.1:1", f"{server.url}.other.test"):
        assert press_start(origin) == press_start(origin, "queue/join") == 403
    assert not server.runs.all()
    assert press_start(server.url) == 200
    assert until(server.runs.all)[0].options["model"] == typed["model"]


def test_no_file_is_handed_out(server, client):
    (uploaded,) = client.post("/gradio_api/upload", files={"files": ("mine.txt", b"private")}).json()
    (server.folder / "beside.txt").write_text("private")
    for path in (uploaded, server.folder / "beside.txt"):
        for route in ("/gradio_api/file=", "/gradio_api/file/", "/static/" + "..%2F" * 12, "/assets/" + "..%2F" * 12):
            response = client.get(f"{route}{path}")
            assert response.status_code in (403, 404)
            assert "private" not in response.text


def test_the_server_has_not_loaded_torch(server, client):
    assert client.post("/gradio_api/run/server", json={"data": [""]}).status_code == 200
    libraries = [each.path for each in psutil.Process(server.process.pid).memory_maps()]
    assert any("pydantic_core" in path for path in libraries)
    assert not any("libtorch" in path for path in libraries)
