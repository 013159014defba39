"""Local mocks of the Hugging Face hub and ModelScope. They serve the real clients' downloads and uploads."""

import base64
import hashlib
import json
import re
import socket
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import constants

_FILE = re.compile(r"/(?:datasets/)?(\w+/\w+)/resolve/([^/]+)/(.+)")
_ABOUT = re.compile(r"/api/(?:datasets|models)/(\w+/\w+)(?:/(revision|tree)/([^/]+)(/.*)?)?")
_MODELSCOPE = re.compile(r"/api/v1/(?:datasets|models)/(\w+/\w+)(.*)")
_PUSH = re.compile(r"/api/(repos/create|validate-yaml)|/api/models/(\w+/\w+)/(preupload|commit)/main")
_LFS = re.compile(r"/\w+/\w+\.git/info/lfs/objects/batch|/lfs/(\w+)")


class Hubs:
    def __init__(self, patch):
        self._patch = patch
        self.commits = {}  # by name: the files of each commit and branch
        self.modelscope = {}  # by name: the files
        self.errors = {}  # by name: the status and the code that the Hugging Face hub answers with
        self.asked = []
        self.most_siblings = 1000  # the most files that a repository's summary lists
        self.token = "hf_onlyForTheMockHub"  # the token of the user `me`, who may write
        self.private = set()
        self.messages = []  # the messages of the commits that were pushed
        self.failing = None  # a request whose path contains this text gets a 400 error that quotes the token
        self._large = {}  # by hash

    def push(self, name, files, branch="main"):
        """Returns the commit."""
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits.setdefault(name, {}).update(dict.fromkeys((commit, branch), (commit, files)))
        return commit

    def go_offline(self):
        self._patch.setattr(constants, "HF_HUB_OFFLINE", True)
        self.asked.clear()

    def move_hugging_face(self, address):
        self._patch.setattr(constants, "ENDPOINT", address)
        self._patch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        self._patch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # it caches the first address
        self._patch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )

    @property
    def asked_modelscope(self):
        return any(path.startswith("/api/v1/") for path in self.asked)

    def answer(self, url):
        """Return the status, the headers and the body of the response to a request."""
        self.asked.append(path := unquote(url.path))
        if found := _MODELSCOPE.fullmatch(path):
            return self._from_modelscope(*found.groups(), parse_qs(url.query))
        if found := _ABOUT.fullmatch(path):
            return self._from_hugging_face(found[1], found[3] or "main", None, is_tree=found[2] == "tree")
        found = _FILE.fullmatch(path)
        return self._from_hugging_face(*found.groups()) if found else (404, {}, b"")

    def take(self, url, headers, body):
        """Like `answer`, for a request that uploads. Weights arrive through LFS, as they do without Xet."""
        self.asked.append(path := unquote(url.path))
        if self.failing and self.failing in path:
            return 400, {"X-Error-Message": f"No room for {self.token}"}, b"{}"
        if (large := _LFS.fullmatch(path)) and large[1]:
            self._large[hashlib.sha256(body).hexdigest()] = body
            return 200, {}, b""
        if headers.get("Authorization") != f"Bearer {self.token}":
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b"{}"
        if large:
            objects = json.loads(body)["objects"]
            places = [x | {"actions": {"upload": {"href": f"{constants.ENDPOINT}/lfs/{x['oid']}"}}} for x in objects]
            return 200, {}, json.dumps({"objects": places}).encode()
        general, name, step = _PUSH.fullmatch(path).groups()
        status, said = 200, {}
        if general == "repos/create":
            status, said = self._create(json.loads(body))
        elif step == "preupload":
            modes = {
                x["path"]: "lfs" if x["path"].endswith("tensors") else "regular" for x in json.loads(body)["files"]
            }
            said = {"files": [{"path": x, "uploadMode": mode, "shouldIgnore": False} for x, mode in modes.items()]}
        elif step == "commit":
            said = self._commit(name, map(json.loads, body.splitlines()))
        return status, {}, json.dumps(said).encode()

    def files(self, name):
        return self.commits[name]["main"][1]

    def _create(self, asked):
        name = f"{asked['organization'] or 'me'}/{asked['name']}"
        if is_new := name not in self.commits:
            self.push(name, {})
            self.private |= {name} if asked.get("private") or asked.get("visibility") == "private" else set()
        return 200 if is_new else 409, {"url": f"{constants.ENDPOINT}/{name}"}

    def _commit(self, name, lines):
        files = dict(self.files(name))
        for key, value in ((line["key"], line["value"]) for line in lines):
            if key == "header":
                self.messages.append(value["summary"])
            elif key == "deletedFile":
                del files[value["path"]]
            else:
                files[value["path"]] = (
                    self._large[value["oid"]] if "oid" in value else base64.b64decode(value["content"])
                )
        commit = self.push(name, files)
        return {"commitOid": commit, "commitUrl": f"{constants.ENDPOINT}/{name}/commit/{commit}"}

    def _from_hugging_face(self, name, revision, file, is_tree=False):
        if name in self.errors or name not in self.commits:
            status, code = self.errors.get(name, (404, "RepoNotFound"))
            return status, {"X-Error-Code": code}, b""
        if revision not in self.commits[name]:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = self.commits[name][revision]
        if file is None:
            about = {"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
            del about["siblings"][self.most_siblings :]
            tree = [{"type": "file", "path": path, "size": len(x), "oid": "0"} for path, x in files.items()]
            about["private"] = name in self.private
            return 200, {}, json.dumps(tree if is_tree else about).encode()
        if file not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()}, files[file]

    def _from_modelscope(self, name, rest, query):
        if name not in self.modelscope:
            return 404, {}, json.dumps({"Code": 404, "Message": "not found"}).encode()
        files = self.modelscope[name]
        if rest == "/repo":
            return 200, {}, files[query["FilePath"][0]]
        listed = [
            {"Path": path, "Type": "blob", "Size": len(content), "Sha256": hashlib.sha256(content).hexdigest()}
            for path, content in files.items()
        ]
        about = {"Files": listed, "RevisionMap": {"Branches": [{"Revision": "master"}], "Tags": []}}
        return 200, {}, json.dumps({"Code": 200, "Data": about}).encode()


@contextmanager
def mock_hubs(cache):
    """Point both hub clients at the mock, with their caches in `cache`.

    A request to any other address fails the test.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url, sent = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            is_push = _PUSH.fullmatch(url.path) or _LFS.fullmatch(url.path)
            status, headers, body = hubs.take(url, self.headers, sent) if is_push else hubs.answer(url)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" or is_push else b"")

        do_HEAD = do_POST = do_PUT = do_GET

        def log_message(self, *_):
            pass

    def loopback_only(host, *arguments, look_up=socket.getaddrinfo, **keywords):
        if host != "127.0.0.1":
            pytest.fail(f"A client looked for {host}.")
        return look_up(host, *arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hubs, address = Hubs(patch), f"http://127.0.0.1:{server.server_port}"
        patch.setattr(socket, "getaddrinfo", loopback_only)
        patch.setattr("huggingface_hub.utils._http.time", mock.Mock(wraps=time, sleep=lambda _: None))  # no backoff
        patch.setattr(constants, "HF_HUB_CACHE", str(cache / "hub"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        patch.setattr(constants, "HF_TOKEN_PATH", str(cache / "token"))  # never the developer's own
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            patch.delenv(name, raising=False)
        patch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(cache / "assets"))
        hubs.move_hugging_face(address)
        for name, value in {"ENDPOINT": address, "CACHE": cache / "modelscope", "HOME": cache / "settings"}.items():
            patch.setenv(f"MODELSCOPE_{name}", str(value))
        patch.setattr("modelscope_hub.config._default_config", None)  # so that the settings are read again
        patch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hubs
        finally:
            server.shutdown()
