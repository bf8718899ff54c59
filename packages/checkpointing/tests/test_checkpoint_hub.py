"""What `fetch_from_hub` says of each answer, with the real `huggingface_hub` and a hub on the loopback interface."""

import socket
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from checkpoint_support import full_disk
from huggingface_hub import HfApi, constants, file_download, hf_hub_download, snapshot_download

from treadle.checkpointing import fetch_from_hub


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers = self.server.answer
        body = b" " * 30_000 + b"{}"
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *unused):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(file_download, name, value, raising=False)
    monkeypatch.setenv("no_proxy", "*")
    resolve = socket.getaddrinfo

    def only_this_server(host, port, *args, **kwargs):
        assert (host, port) == server.server_address
        return resolve(host, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_this_server)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def list_files(*, local_files_only):
    if local_files_only:
        raise FileNotFoundError
    return HfApi().list_repo_files("lab/model")


ONE_FILE = partial(hf_hub_download, "lab/model", "config.json")


@pytest.mark.parametrize("fetch", [ONE_FILE, partial(snapshot_download, "lab/model"), list_files])
@pytest.mark.parametrize(
    ("status", "headers", "kind", "words"),
    [
        (404, {}, FileNotFoundError, "HTTP 404"),
        (404, {"X-Error-Code": "RepoNotFound"}, FileNotFoundError, "nor a hub repo that you can see"),
        (404, {"X-Error-Code": "RevisionNotFound"}, FileNotFoundError, "no such revision"),
        (404, {"X-Error-Code": "EntryNotFound"}, FileNotFoundError, "lacks a file that is needed: http|not the file"),
        (401, {}, OSError, "hf auth login"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, PermissionError, "HTTP 401"),
        (403, {}, PermissionError, "HTTP 403"),
        (403, {"X-Error-Code": "GatedRepo"}, PermissionError, "is gated"),
        (451, {}, OSError, "HTTP 451"),
    ],
)
def test_an_answer_of_the_hub_is_no_connection_problem(hub, fetch, status, headers, kind, words):
    hub.answer = status, headers
    with pytest.raises(kind, match=words) as caught:
        fetch_from_hub("lab/model", fetch)
    message = str(caught.value)
    assert ("lab/model" in message, "connection" in message, "\n" in message) == (True, False, False)


def test_a_full_disk_is_no_connection_problem(hub):
    hub.answer = 200, {"ETag": "a" * 64, "X-Repo-Commit": "a" * 40}
    with pytest.raises(OSError, match="lab/model in the hub's cache: File too large"), full_disk():
        fetch_from_hub("lab/model", ONE_FILE)


def test_being_offline_is_one(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match="Check the connection"):
        fetch_from_hub("lab/model", ONE_FILE)


@pytest.mark.parametrize("not_cached", [OSError, AttributeError], ids=["usual", "transformers 4"])
def test_what_the_cache_lacks_is_downloaded(not_cached):
    def fetch(*, local_files_only):
        if local_files_only:
            raise not_cached
        return "downloaded"

    assert fetch_from_hub("lab/model", fetch) == "downloaded"
