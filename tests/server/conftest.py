"""The server that most tests share, and the oracles for its replies."""

import json

import jsonschema
import pytest
import tokenizers

from tests.server.harness import BODIES, ROOT, serving
from tests.worker.puppet import PUPPET


@pytest.fixture(scope="session")
def server(smollm):
    with serving(smollm, "--max-model-len", "256", "--logits-processors", PUPPET) as running:
        yield running
        assert "Exception in ASGI application" not in running.log


@pytest.fixture(params=BODIES)
def route(request):
    return request.param


@pytest.fixture(scope="session")
def vocabulary(smollm):
    return tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))


@pytest.fixture(scope="session")
def say(vocabulary):
    """The fields that make the shared server answer with a given text, and then end."""

    def fields(text):
        token_ids = vocabulary.encode(text + "<|im_end|>").ids
        return {"extra_args": {"say": token_ids}, "max_tokens": len(token_ids)}

    return fields


@pytest.fixture(scope="session")
def validate():
    path = ROOT.parent / "shared" / "openai" / "schemas.json"
    if not path.exists():
        pytest.skip(f"OpenAI's schemas are not at {path}")
    schemas = json.loads(path.read_text())

    def check(reply, name):
        schema = {**schemas, "$ref": f"#/components/schemas/{name}"}
        jsonschema.Draft202012Validator(schema).validate(reply)

    return check
