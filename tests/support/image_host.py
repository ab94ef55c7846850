"""A web server on the loopback address that serves an image, and misbehaves on request."""

import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.support.images import noise, saved

FILE = saved(noise(20, 20))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        with suppress(ConnectionError):
            self._answer(*self.path.partition("?")[::2])

    def _answer(self, path, query):
        ok = b"HTTP/1.1 200 OK\r\n"
        match path:
            case "/to" | "/loop":
                self.wfile.write(f"HTTP/1.1 302 Found\r\nLocation: {unquote(query)}".encode())
                self.wfile.write(b"/loop\r\n\r\n" if path == "/loop" else b"\r\n\r\n")
            case "/absent":
                self.send_error(404)
            case "/nonsense":
                self.wfile.write(b"a secret\r\n")
            case "/huge":
                self.wfile.write(ok + b"Content-Length: 1000000000\r\n\r\n")
            case "/endless":
                self.wfile.write(ok + b"\r\n")
                while True:
                    self.wfile.write(bytes(2**16))
            case "/slow-headers" | "/slow-body":
                self.wfile.write(ok + (b"\r\n" if path == "/slow-body" else b""))
                while True:
                    self.wfile.write(b"x")
                    time.sleep(0.02)
            case _:
                if path == "/held":
                    self.server.release.wait(60)
                self.wfile.write(ok + b"Content-Type: text/plain\r\n\r\n" + FILE)

    def log_message(self, *_):
        pass


@contextmanager
def image_host():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.asked, server.release = [], threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.release.set()
            server.shutdown()
