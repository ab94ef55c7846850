"""The server's own OpenAPI description is valid, whole and true."""

import pytest
import schemathesis

from stretto.server.app import route_families
from stretto.server.description.spec import JSON, build_spec
from stretto.server.generation.params import PLAIN_PARAMS
from stretto.server.options import ServerOptions
from stretto.server.routes.openapi import OPERATIONS
from tests.server.harness import CHAT, COMPLETIONS, QUESTION
from tests.support.chat_templates import CLOCK


@pytest.fixture(scope="module")
def spec(server):
    return server.http.get("/openapi.json").json()


def test_it_is_valid_openapi(spec):
    schemathesis.openapi.from_dict(spec).validate()


def test_every_route_is_described_with_its_body(tmp_path):
    families = route_families(ServerOptions(lora_dir=tmp_path))
    spec = build_spec(families, OPERATIONS)
    routes = [route for family in families for route in family.router.routes]
    assert {route.path_format for route in routes} == OPERATIONS.keys() == spec["paths"].keys()
    for route in routes:
        described = spec["paths"][route.path_format]
        assert described.keys() == set(map(str.lower, route.methods))
        if "post" in described and not route.param_convertors:
            assert "requestBody" in described["post"], route.path


def test_a_route_that_is_not_offered_is_not_described(spec):
    assert OPERATIONS.keys() - spec["paths"].keys() == {
        "/v1/load_lora_adapter",
        "/v1/unload_lora_adapter",
    }


def test_the_sampling_fields_have_the_bounds_that_are_enforced(server, spec):
    schema = spec["paths"][CHAT]["post"]["requestBody"]["content"][JSON]["schema"]
    assert schema["properties"].keys() >= PLAIN_PARAMS
    most = schema["properties"]["n"]["maximum"]
    assert len(server.answer(CHAT, n=most, max_tokens=1)["choices"]) == most
    assert server.refusal(CHAT, n=most + 1)["param"] == "n"


def test_only_the_probes_are_marked_as_open(spec):
    operations = [(path, each) for path, own in spec["paths"].items() for each in own.values()]
    operations = [(path, each) for path, each in operations if each["tags"] != ["playground"]]
    assert {path for path, each in operations if each.get("security") == []} == {
        "/health",
        "/ready",
    }


def fields_of(spec, path):
    return spec["paths"][path]["post"]["requestBody"]["content"][JSON]["schema"]["properties"]


def test_tokenize_lists_the_fields_that_shape_a_chats_prompt(server, spec):
    def count(**fields):
        return server.http.post("/tokenize", json={"messages": QUESTION} | fields).json()["count"]

    shaping = {"add_generation_prompt": False, "tools": [CLOCK]}
    assert all(count(**{name: value}) != count() for name, value in shaping.items())
    assert fields_of(spec, "/tokenize").keys() >= shaping.keys()


def test_a_field_that_a_route_always_refuses_is_not_listed(server, spec):
    assert server.refusal(COMPLETIONS, thinking_token_budget=1)["param"] == "thinking_token_budget"
    assert "thinking_token_budget" not in fields_of(spec, COMPLETIONS)
