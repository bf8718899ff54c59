"""Fetching through the real `huggingface_hub` from a stand-in hub on the loopback interface, then with no hub."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from flowaudio_standins import write_mmaudio_files, write_steady_video

from treadle.flowaudio import FlowAudio

COMMIT = "c0ffee" * 6 + "c0de"

# The hub's address and cache are read when it is imported, so this needs a process of its own.
CLIENT = """
import dataclasses, sys, torch
from pathlib import Path
from treadle.flowaudio import FlowAudio, model_config
from treadle.flowaudio.loading.transformers_models import load_pretrained

tiny = {"width": 32, "heads": 2, "joint_blocks": 2, "fused_blocks": 2}
model_config.PRESETS["small_16k"] = dataclasses.replace(model_config.PRESETS["small_16k"], **tiny)

def sound(source, **request):
    return FlowAudio.from_pretrained(source, device="cpu").generate(prompt="rain", duration_s=0.2, steps=1, **request)

def cached(name):
    return any(Path("cache").rglob(name))

sound("small_16k")
assert cached("best_netG.pt") and not cached("synchformer_state_dict.pth")
fetched = [sound(source, video="v.mp4") for source in ("small_16k", "someone/foley")]
assert torch.equal(fetched[0].samples, fetched[1].samples)
for source in ("someone/absent", "apple/DFN5B-CLIP-ViT-H-14-378", "someone/hollow"):
    try:
        sound(source)
    except (OSError, ValueError) as error:
        print(repr(str(error)))
for class_name, source in [("AutoConfig", "someone/hollow"), ("AutoFeatureExtractor", "apple/DFN5B-CLIP-ViT-H-14-378")]:
    try:
        load_pretrained(class_name, source)
    except FileNotFoundError as error:
        print(repr(str(error)))

FlowAudio.from_pretrained("someone/foley", revision="v2")
assert cached("refs/v2")

connections = []
sys.addaudithook(lambda event, args: event in ("socket.connect", "socket.getaddrinfo") and connections.append(args))
for source in ("small_16k", "someone/foley", "foley"):
    assert torch.equal(sound(source, video="v.mp4").samples, fetched[0].samples)
assert not connections, connections
"""


def hub_handler(repositories):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = unquote(urlsplit(self.path).path).strip("/").split("/")
            api = parts[:2] == ["api", "models"]
            parts = parts[2:] if api else parts
            root = repositories.get("/".join(parts[:2]))
            if root is None:
                return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
            files = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
            digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
            if api and parts[2:3] == ["tree"]:
                if parts[4:]:
                    return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
                tree = [
                    {"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files
                ]
                return self.reply(200, json.dumps(tree).encode())
            if api:
                info = {"id": "/".join(parts[:2]), "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
                return self.reply(200, json.dumps(info).encode())
            if (name := "/".join(parts[4:])) not in files:
                return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
            return self.reply(200, files[name], {"ETag": f'"{digests[name]}"'})

        do_HEAD = do_GET

        def reply(self, status, body, headers=None):
            self.send_response(status)
            for key, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
                self.send_header(key, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *args):
            pass

    return Handler


def test_parts_are_fetched_when_needed_and_then_load_with_no_connection(tmp_path):
    published = write_mmaudio_files(tmp_path / "published")
    FlowAudio.from_pretrained(published, device="cpu").save_pretrained(tmp_path / "foley")
    write_steady_video(tmp_path / "v.mp4", 1, lit={3})
    repositories = {
        "hkchengrex/MMAudio": published,
        "apple/DFN5B-CLIP-ViT-H-14-378": published / "ext_weights/DFN5B-CLIP-ViT-H-14-378",
        "someone/foley": tmp_path / "foley",
        "someone/hollow": published / "weights",  # transformers 5.0 would guess a config from "mpt" in "empty".
    }
    with ThreadingHTTPServer(("127.0.0.1", 0), hub_handler(repositories)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        client = subprocess.run(
            [sys.executable, "-c", CLIENT], cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )
        server.shutdown()
    assert client.returncode == 0, client.stderr
    absent, foreign, hollow, no_config, no_extractor = client.stdout.splitlines()
    assert "someone/absent is neither a path here nor a hub repo" in absent
    assert "is not a Treadle model config" in foreign
    assert "someone/hollow lacks a file" in hollow and "config.json" in hollow
    assert "lacks a file" in no_config and "config.json" in no_config
    assert "lacks a file" in no_extractor and "preprocessor_config.json" in no_extractor
