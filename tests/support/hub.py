"""A hub on loopback that serves one model, with the real hub's routes and error codes."""

import hashlib
import json
import os
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MODEL = "acme/tiny"
COMMIT = "c0ffee" + "0" * 34


@dataclass
class Fault:
    """What the next `times` requests get whose method and path start with `request`."""

    request: str
    status: int | None  # without one, the connection is dropped
    headers: dict[str, str] = field(default_factory=dict)
    times: int = 100
    delay_s: float = 0


class Hub(ThreadingHTTPServer):
    def __init__(self, home: Path, files: dict[str, str | bytes]) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.home = home
        self.files = files
        self.is_gated = False
        self.gguf = None  # what the hub has read from a GGUF file's header
        self.faults: list[Fault] = []
        self.requests: list[str] = []
        self.downloads: list[str] = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_) -> None:
        self.stop()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()

    def environment(self) -> dict[str, str]:
        """For a process that knows no other hub, and keeps its cache in `home`."""
        others = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUG"))}
        return others | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home),
            "no_proxy": "127.0.0.1",
        }


class Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        hub = self.server
        hub.requests.append(self.path)
        for fault in hub.faults:
            if fault.times and f"{self.command} {self.path}".startswith(fault.request):
                self.fail(fault)
                return
        match self.path.partition("?")[0].split("/")[1:]:
            case ["api", "models", "acme", "tiny", "revision", name] if name != COMMIT:
                self.reply(404, code="RevisionNotFound")
            case ["api", "models", "acme", "tiny", *_]:
                files = [{"rfilename": name, "size": len(text)} for name, text in hub.files.items()]
                info = {"id": MODEL, "sha": COMMIT, "siblings": files, "gguf": hub.gguf}
                self.reply(200, json.dumps(info))
            case ["acme", "tiny", "resolve", *_] if hub.is_gated:
                self.reply(401, code="GatedRepo")
            case ["acme", "tiny", "resolve", _, *path]:
                name = "/".join(path)
                if self.command == "GET":
                    hub.downloads.append(name)
                self.reply(200, hub.files[name])
            case _:
                self.reply(401, code="RepoNotFound")

    do_HEAD = do_GET

    def fail(self, fault: Fault) -> None:
        fault.times -= 1
        time.sleep(fault.delay_s)
        if fault.status:
            self.send_response(fault.status)
            for header in (fault.headers | {"Content-Length": "0"}).items():
                self.send_header(*header)
            self.end_headers()

    def reply(self, status: int, body: str | bytes = "", code: str = "") -> None:
        data = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_) -> None:
        pass
