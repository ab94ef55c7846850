"""A stand-in for a model server, which streams one word over and over."""

import argparse
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

parser = argparse.ArgumentParser()
parser.add_argument("--host", required=True)
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--word", default=" Paris")
parser.add_argument("--stop-after", type=int, default=1000)
options = parser.parse_args()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        tokens = min(body["max_tokens"], options.stop_after)
        usage = {"prompt_tokens": len(body["prompt"].split()), "completion_tokens": tokens}
        events = [{"choices": [{"text": options.word}]}] * tokens
        self.do_GET()
        for event in (*events, {"choices": [], "usage": usage}):
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")


ThreadingHTTPServer((options.host, options.port), Handler).serve_forever()
