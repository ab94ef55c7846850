"""A stand-in for a model server, which streams one word over and over."""

import argparse
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

parser = argparse.ArgumentParser()
parser.add_argument("--host", required=True)
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--word", default=" Paris")
parser.add_argument("--stop-after", type=int, default=1000)
parser.add_argument("--status", type=int, default=200, help="of every completion")
parser.add_argument("--touch-bytes", type=int, default=0, help="and free them, on starting")
options = parser.parse_args()

_CHUNK_BYTES = 37  # cuts events in the middle


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        self.reply(200, b"")

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if options.status != 200:
            return self.reply(options.status, b"no room")
        tokens = min(body["max_tokens"], options.stop_after)
        usage = {"prompt_tokens": len(body["prompt"].split()), "completion_tokens": tokens}
        events = [{"choices": [{"text": options.word}]}] * tokens + [{"usage": usage}]
        lines = [*map(json.dumps, events), "[DONE]"]
        return self.reply(200, "".join(f"data: {line}\n\n" for line in lines).encode())

    def reply(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for start in range(0, len(body), _CHUNK_BYTES):
            chunk = body[start : start + _CHUNK_BYTES]
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")


class Server(ThreadingHTTPServer):
    request_queue_size = 64


len(b"x" * options.touch_bytes)
Server((options.host, options.port), Handler).serve_forever()
