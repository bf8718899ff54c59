"""Loading by hub id, through the real `huggingface_hub`, from a hub served on the loopback interface."""

import hashlib
import io
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlparse

import pytest
import torch
from huggingface_hub import ModelCard, constants, file_download, utils
from tokenizer_fixtures import assert_same_model, tiny, write_archive
from training_fixtures import SMALL, two_videos

from treadle.videotokenizer import Tokenizer, cli
from treadle.videotokenizer.losses.perceptual import load_perceptual

GATED = "nvidia/Cosmos-Tokenize1-CI8x8-360p"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlparse(self.path).path
        self.server.asked.append(path)
        owner, name, *rest = path.removeprefix("/api/models").strip("/").split("/")
        files = self.server.repos.get(f"{owner}/{name}")
        if files is None:
            self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif rest[0] == "tree":
            listing = [{"type": "file", "path": file, "size": len(data), "oid": "0"} for file, data in files.items()]
            self.answer(200, json.dumps(listing).encode(), {})
        elif f"{owner}/{name}" == GATED:
            self.answer(403, b"{}", {"X-Error-Code": "GatedRepo"})
        elif rest[-1] not in files:
            self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": "a" * 40})
        else:
            data = files[rest[-1]]
            self.answer(200, data, {"ETag": hashlib.sha256(data).hexdigest(), "X-Repo-Commit": "a" * 40})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *unused):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    tiny("tiny-CI").save_pretrained(tmp_path / "model")
    files = {file.name: file.read_bytes() for file in (tmp_path / "model").iterdir()}
    server.repos = {"lab/tiny": files | {"model.pt": b"large"}, "lab/text": {"README.md": b""}, GATED: files}
    server.asked = []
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
        monkeypatch.setattr(file_download, name, value, raising=False)  # Older releases keep copies there.
    monkeypatch.setenv("no_proxy", "*")
    resolve = socket.getaddrinfo

    def only_this_server(host, port, *args, **kwargs):
        assert (host, port) == server.server_address
        return resolve(host, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_this_server)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    forget_sessions = getattr(utils, "reset_sessions", lambda: None)  # In older releases they remember being offline.
    forget_sessions()
    yield server
    forget_sessions()
    server.shutdown()
    server.server_close()


def test_only_the_needed_files_are_fetched_and_only_once(hub):
    assert_same_model(Tokenizer.from_pretrained("lab/tiny"), tiny("tiny-CI"))
    assert {path.rpartition("/")[2] for path in hub.asked if "resolve" in path} == {"config.json", "model.safetensors"}
    hub.asked.clear()
    assert_same_model(Tokenizer.from_pretrained("lab/tiny"), tiny("tiny-CI"))
    assert not hub.asked


def test_cached_archives_do_not_stand_in_for_raw_weights(hub, tmp_path):
    raw, average = tiny("tiny-CI"), tiny("tiny-CI", "average")
    write_archive(tmp_path / "autoencoder.jit", average.state_dict(), groups=2, nested=False)
    torch.save({"model": {f"network.{key}": value for key, value in raw.state_dict().items()}}, tmp_path / "model.pt")
    hub.repos["lab/both"] = {name: (tmp_path / name).read_bytes() for name in ("autoencoder.jit", "model.pt")}
    assert torch.equal(
        Tokenizer.from_pretrained("lab/both").quant_conv.bias.cpu(), average.quant_conv.bias.bfloat16().float()
    )
    assert_same_model(Tokenizer.from_pretrained("lab/both", ema=False), raw)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("CI8x8", f"{GATED} is gated. Accept its licence .* `hf auth login`"),
        ("lab/typo", "neither a path here nor a hub repo"),
        ("lab/text", "holds no tokenizer. It needs"),
    ],
)
def test_a_refusal_says_what_to_do(hub, source, message):
    with pytest.raises(OSError, match=message):
        Tokenizer.from_pretrained(source)


@pytest.mark.parametrize(
    ("source", "message"), [("lab/typo", "neither a path here nor a hub repo"), ("lab/text", "config.json")]
)
def test_a_backbone_that_the_hub_lacks_is_no_connection_problem(hub, source, message):
    with pytest.raises((OSError, ValueError), match=message) as refusal:
        load_perceptual(source)
    assert "connection" not in str(refusal.value)


def test_offline_says_what_to_do(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match=r"not in the cache.*hf download lab/tiny"):
        Tokenizer.from_pretrained("lab/tiny")


@pytest.mark.parametrize(
    ("repo", "licence"), [("nvidia/Cosmos-Tokenize1-CI16x16-360p", "nvidia-open-model-license"), ("lab/other", None)]
)
def test_a_fine_tuned_model_s_card_has_its_base_licence_data_and_scores(hub, tmp_path, repo, licence):
    hub.repos[repo] = {"model.pt": saved_bytes(tiny("tiny-CI").state_dict())}
    settings = [each for each in SMALL if not each.startswith("model.")]
    command = ["train", *settings, f"init_from={repo}", f"data={two_videos(tmp_path)}", f"run_dir={tmp_path / 'run'}"]
    assert cli.main([*command, "steps=1"]) == cli.main([*command, "steps=2"]) == 0
    export = ["export", "--model", str(tmp_path / "run"), "-o", str(tmp_path / "out"), "--formats", "folder"]
    assert cli.main(export) == cli.main(export) == 0
    (tmp_path / "run/card.json").unlink()  # As in a run of release 0.1.0.
    assert cli.main([*command, "steps=2"]) == 0
    psnr = json.loads((tmp_path / "run/summary.json").read_text())["after"]["psnr"]
    for folder in ("run/model", "out"):
        card = ModelCard.load(tmp_path / folder / "README.md")
        assert (card.data.base_model, card.data.license_name) == (repo, licence)
        assert card.text.count("frames of 2 files") == 1 and f"| psnr | {psnr:.4g} |" in card.text


def saved_bytes(state):
    torch.save(state, file := io.BytesIO())
    return file.getvalue()
