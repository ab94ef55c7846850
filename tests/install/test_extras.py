"""Each extra does its job when it alone is added, and without it the feature names it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from PIL import Image

from tests.install.declared import extra_of, modules, requirements
from tests.install.environments import QUESTION, SMOKE, call, chat
from tests.install.smoke import WORDS, write_counter
from tests.support.diffusion import (
    DDPM,
    build_stable_diffusion,
    largest_difference,
    reference_images,
)
from tests.support.speech import muxed, whisper_tiny
from tests.support.voices import real_voice

pytestmark = pytest.mark.slow

ONLY_LOOPBACK = (
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
)
IMPORT_ALL = "import sys; [__import__(name) for name in sys.argv[1:]]"


@pytest.fixture
def adding(empty, wheel):
    """Adds an extra to the core, with the command that Stretto's messages give."""

    def add(extra):
        empty.install(wheel)
        (pins := empty.folder / "pins.txt").write_text(str(requirements("dev")["torch"]))
        empty.install("--constraint", pins, f"stretto[{extra}]")
        check_alone(empty, extra)
        return empty

    return add


def check_alone(environment, extra):
    """No other extra has come with it, and all that it leads to can be imported."""
    signs = {"diffusers", "opentelemetry-exporter-otlp-proto-http", "piper-tts", "ray", "torch"}
    assert environment.packages() & signs == requirements(extra).keys() & signs
    names = (name for name in modules() if extra_of(name) == extra and "__main__" not in name)
    names = (f"stretto.{name}".removesuffix(".__init__") for name in names)
    environment.call("python", "-c", IMPORT_ALL, *names)


def test_the_core_needs_no_extra(core):
    check_alone(core, None)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run rhasspy/piper-voices:en_US-ljspeech-medium Hello", "'stretto[speech]'"),
        ("run {whisper} --audio {aac}", "'stretto[speech]'"),
        (f"run {DDPM} -o image.png", "'stretto[diffusion]'"),
        ("serve {chat} --port 0 --otlp-traces-endpoint http://127.0.0.1:1", "'stretto[otel]'"),
        ("serve {chat} --port 0 --replicas 1", "'stretto[ray]'"),
        ("batch {chat} {requests} -o results.jsonl --replicas 1", "'stretto[ray]'"),
        ("run {chat} Hello --device torch", "`torch` extra"),
        ("run {chat} Hello --device cuda", "`torch` extra"),
    ],
)
def test_a_feature_names_the_extra_that_it_lacks(core, smollm, tmp_path, arguments, words):
    assert "ray" not in core.packages()  # so none can start
    (aac := tmp_path / "a.aac").write_bytes(muxed(np.zeros((16000, 2), "f4"), 16000, "adts", "aac"))
    paths = {"chat": smollm, "whisper": whisper_tiny(), "aac": aac}
    paths["requests"] = write_requests(tmp_path)
    filled = (argument.format(**paths) for argument in arguments.split())
    done = core.attempt("stretto", *filled, TRITON_INTERPRET="1")  # which stands in for a GPU
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert words in done.stderr.splitlines()[-1]


def test_vllms_names_name_the_extra_that_they_lack(core):
    assert "'stretto[torch]'" in core.attempt("python", "-c", "import stretto.compat.vllm").stderr


def test_speech_says_what_whisper_then_hears(adding):
    environment = adding("speech")
    steady = ("--param", "noise_scale=0", "--param", "noise_w_scale=0")
    environment.call("stretto", "run", real_voice(), QUESTION, *steady, "-o", "said.aac")
    heard = environment.call("stretto", "run", whisper_tiny(), "--audio", "said.aac")
    assert "capital of france" in heard.lower()


def test_diffusion_paints_what_diffusers_does(adding, tmp_path):
    environment, model = adding("diffusion"), build_stable_diffusion(tmp_path / "model")
    flags = ("--seed", "1", "--param", "num_inference_steps=3", "-o", tmp_path / "image.png")
    environment.call("stretto", "run", model, "a cat", *flags)
    expected = reference_images(model, 1, prompt="a cat", num_inference_steps=3)
    with Image.open(tmp_path / "image.png") as image:
        assert largest_difference(np.asarray(image)[None], expected) <= 2


def test_torch_runs_the_reference_and_the_gpus_kernels(adding, smollm, tmp_path):
    environment = adding("torch")
    assert "Paris" in environment.answer(smollm, "--device", "torch")
    command = ("run", write_counter(tmp_path), "one", "--temperature", "0", "--device", "cuda")
    assert environment.call("stretto", *command, TRITON_INTERPRET="1").split() == WORDS[2:]


def test_otel_sends_spans_to_a_collector(adding, smollm):
    environment, names = adding("otel"), set()

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                names.update(span.name for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        flags = ("--otlp-traces-endpoint", f"http://127.0.0.1:{listener.server_port}/v1/traces")
        with environment.serving(smollm, *flags, no_proxy="127.0.0.1") as url:
            assert "Paris" in chat(url)
        listener.shutdown()
    assert names == {"POST /v1/chat/completions", "queue", "prefill", "decode"}


@pytest.mark.ray
def test_ray_serves_and_answers_a_file(adding, smollm, tmp_path):
    environment, results = adding("ray"), tmp_path / "results.jsonl"

    def apart(program, *arguments):
        command = (environment.bin / program, *arguments, "--replicas", "1")
        return call(*ONLY_LOOPBACK, "sh", *command, cwd=tmp_path, HF_HUB_OFFLINE="1")

    assert "serve counts" in apart("python", SMOKE)
    apart("stretto", "batch", smollm, write_requests(tmp_path), "-o", results)
    (choice,) = json.loads(results.read_text())["response"]["body"]["choices"]
    assert "Paris" in choice["message"]["content"]


def write_requests(folder):
    body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 12}
    path = folder / "requests.jsonl"
    path.write_text(json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body}))
    return path
