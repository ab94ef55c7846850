"""With a model for every route, the description's examples work, and Schemathesis finds no 500."""

import json
import re
import subprocess
import sys

import hypothesis
import jsonschema
import numpy as np
import pytest
import schemathesis
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from benchmarks.speech import RATE, book
from stretto.server.description.spec import FORM
from stretto.server.routes.openapi import OPERATIONS
from tests.server.harness import serving
from tests.support.diffusion import build_stable_diffusion
from tests.support.image_chats import build_chat_model
from tests.support.speech import encoded, whisper_tiny
from tests.support.voices import real_voice

pytestmark = pytest.mark.slow

CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]
SOUND = encoded(np.zeros(RATE // 2, np.float32), RATE, "WAV")
ADAPTERS = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")  # there is none to load
WORKING = [path for path, each in OPERATIONS.items() if each.shapes and path not in ADAPTERS]
# A picture of this size, or by this many steps, is a proper answer that takes minutes.
MOST_STEPS = 4


@pytest.fixture(scope="module")
def server(tmp_path_factory, small_encoder):
    """It has every route, and a model for each. It fetches no URL, as by default."""
    folder = tmp_path_factory.mktemp
    others = [
        small_encoder(),
        whisper_tiny(),
        real_voice(),
        build_stable_diffusion(folder("paint")),
    ]
    flags = ["--lora-dir", folder("adapters"), "--max-model-len", 256, "--threads", 1]
    chat = build_chat_model(folder("chat"), "idefics3")
    with serving(chat, *map(str, others + flags), quantize=None) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def spec(server):
    return server.http.get("/openapi.json").json()


@pytest.fixture(scope="module")
def api(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json")


@pytest.mark.parametrize("path", WORKING)
def test_each_example_fits_its_schema_and_is_answered(server, spec, path):
    ((kind, content),) = spec["paths"][path]["post"]["requestBody"]["content"].items()
    if kind == FORM:
        response = server.http.post(path, files={"file": SOUND})
    else:
        jsonschema.validate(
            content["example"], content["schema"] | {"components": spec["components"]}
        )
        response = server.http.post(path, json=content["example"])
    assert response.status_code == 200, response.text


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({}, "CreateTranscriptionResponseJson"),
        ({"response_format": "verbose_json"}, "CreateTranscriptionResponseVerboseJson"),
    ],
)
def test_a_translation_fits_openais_schema_for_a_transcription(server, validate, fields, name):
    file = {"file": book()[1].wav()}
    reply = server.http.post("/v1/audio/translations", data=fields, files=file).json()
    assert reply["text"]
    validate(reply, name)


def test_streamed_images_fit_openais_schema(server, validate):
    path = "/v1/images/generations"
    body = OPERATIONS[path].example | {"stream": True, "partial_images": 1}
    preview, image = re.findall(r"^data: (.*)", server.http.post(path, json=body).text, re.M)
    for event in map(json.loads, (preview, image)):
        assert event["size"] == "32x32"  # the schema lists only the sizes of OpenAI's models
        validate(event | {"size": "auto"}, "ImageGenStreamEvent")


def fuzz(api, path, examples, seed):
    """Returns the statuses. Half of the bodies are the example, with a few generated fields."""
    operation, statuses = api[path]["POST"], []
    base = OPERATIONS[path].example or {"file": SOUND}
    cases = st.one_of([operation.as_strategy(mode) for mode in schemathesis.GenerationMode])

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases, st.randoms(use_true_random=True))
    def send(case, random):
        if isinstance(body := case.body, dict):
            if random.random() < 0.5:
                names = sorted(body.keys() - {"model", "file"})
                kept = random.sample(names, min(len(names), random.randint(1, 3)))
                case.body = body = base | {name: body[name] for name in kept}
            if "num_inference_steps" in base and body.get("num_inference_steps") is None:
                body["num_inference_steps"] = MOST_STEPS
        statuses.append(case.call_and_validate(checks=CHECKS, timeout=120).status_code)

    send()
    return statuses


@pytest.mark.parametrize("path", WORKING)
def test_fuzzing_around_the_example_reaches_the_model_and_finds_no_500(api, path):
    assert {200, 400} <= set(fuzz(api, path, examples=300, seed=1))


@pytest.mark.parametrize("path", OPERATIONS)
def test_the_schemathesis_command_finds_no_500(server, tmp_path, path):
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()"]
    command += ["run", f"{server.url}/openapi.json", "--include-path", path, "--seed", "0"]
    command += ["--checks", ",".join(check.__name__ for check in CHECKS)]
    command += ["--max-examples", "100", "--suppress-health-check", "all"]
    command += ["--request-timeout", "120", "--generation-database", "none"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
