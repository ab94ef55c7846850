"""Starts `stretto serve` as a user would, and talks to it."""

import asyncio
import json
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import psutil

from stretto.server.core.service import Service
from stretto.server.http import HTTPServer
from stretto.server.lineup import Lineup
from stretto.server.options import ServerOptions
from stretto.server.serve import listen
from stretto.server.served.catalogue import Catalogue
from stretto.startup import start_fleet

ROOT = Path(__file__).parents[2]
MODEL = "smol"
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
QUESTION = [{"role": "user", "content": "Name the capital of France."}]
ABORTED = ("length", "abort")  # the `ending_of` a cancelled request
# The least that each route for generating text needs.
BODIES = {CHAT: {"messages": QUESTION}, COMPLETIONS: {"prompt": "Once upon a time"}}


def wait_for(condition, timeout_s=60):
    """Returns the first true result of `condition`."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {condition}"
        time.sleep(0.01)
    return result


class Server:
    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path
        self.url = wait_for(self._announced_url)
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def worker(self):
        (worker,) = psutil.Process(self.process.pid).children()
        return worker

    def post(self, route, /, **fields):
        """A short greedy request, unless `fields` say otherwise."""
        body = {"model": MODEL, "max_tokens": 6, "temperature": 0} | BODIES[route] | fields
        return self.http.post(route, content=json.dumps(body))

    def answer(self, route, /, **fields):
        response = self.post(route, **fields)
        assert response.status_code == 200, response.text
        return response.json()

    def chunks(self, route, /, **fields):
        response = self.post(route, stream=True, **fields)
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        *events, done = (e for e in response.text.split("\n\n") if e.startswith("data: "))
        assert done == "data: [DONE]"
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def refusal(self, route, /, **fields):
        response = self.post(route, **fields)
        assert response.status_code == 400, response.text
        assert response.headers["content-type"] == "application/json"
        return response.json()["error"]

    def prompt_tokens(self, messages, **fields):
        """What the model read for a chat, from its second token on."""
        reply = self.answer(CHAT, messages=messages, max_tokens=0, prompt_logprobs=0, **fields)
        scored = [next(iter(position.values())) for position in reply["prompt_logprobs"][1:]]
        return [token["decoded_token"] for token in scored]

    def _announced_url(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"(http://\S+)/v1", self.log)
        return found and found[1]


def text_of(choice):
    """The text of a choice, from either route, streamed or not."""
    message = choice.get("message") or choice.get("delta")
    return message["content"] if message else choice["text"]


def ending_of(reply):
    """Why the first choice of a client's reply or chunk has ended."""
    return reply.choices[0].finish_reason, reply.choices[0].stop_reason


def pieces_of(chunks, index=0):
    return [text_of(c) for chunk in chunks for c in chunk["choices"] if c["index"] == index]


@contextmanager
def serving(folder, *flags, quantize="q8"):
    command = [sys.executable, "-m", "stretto", "serve", str(folder), "--port", "0"]
    command += [
        "--served-model-name",
        MODEL,
        *(["--quantize", quantize] if quantize else []),
        *flags,
    ]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, cwd=ROOT, stderr=log)
        try:
            server = Server(process, Path(log.name))
            with server.http, server.openai:
                yield server
        finally:
            process.kill()  # the worker follows by itself
            process.wait()


@contextmanager
def serving_on_a_thread(config, **options):
    """For tests that must watch the server's stages. It takes a config, or a whole `Lineup`."""
    lineup = config if isinstance(config, Lineup) else Lineup.of(config, [config.model], [MODEL])
    fleet, options = start_fleet(lineup.wanted), ServerOptions(**options)
    engine = next(iter(fleet.engines), None)
    service = Service(Catalogue(lineup, fleet, options), options)
    server = HTTPServer(service)
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    with listen("127.0.0.1", 0) as listener:
        url = "http://{}:{}".format(*listener.getsockname())
        thread = threading.Thread(target=loop.run_until_complete, args=[server.serve([listener])])
        thread.start()
        with (
            httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
            openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
        ):
            yield SimpleNamespace(
                address=listener.getsockname(),
                engine=engine,
                http=http,
                openai=client,
                service=service,
                stats=lambda of=engine: asyncio.run_coroutine_threadsafe(of.stats(), loop).result(
                    60
                ),
            )
        loop.call_soon_threadsafe(server.handle_exit, signal.SIGINT, None)
        thread.join()
    runner.close()  # which cancels the tasks that are left
