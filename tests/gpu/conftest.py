import socket

import pytest


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    """The hub cannot be reached, and nothing may even try."""
    tried, resolve = [], socket.getaddrinfo

    def loopback_only(host, *arguments, **named):
        if host and host != socket.gethostname() and not (host == "localhost" or host.startswith(("127.", "::1"))):
            tried.append(host)
            raise socket.gaierror(f"{host} cannot be reached")
        return resolve(host, *arguments, **named)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # for the processes that a test starts
    yield
    assert not tried


@pytest.fixture
def options(options):
    """In the dtype that the card gets by default."""
    return {name: value for name, value in options.items() if name != "torch_dtype"}
