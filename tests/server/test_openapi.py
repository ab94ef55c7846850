"""The server's own OpenAPI description is valid, whole and true."""

import pytest
import schemathesis

from stretto.server.app import route_families
from stretto.server.description.spec import JSON, build_spec
from stretto.server.options import ServerOptions
from stretto.server.reading.fields import PLAIN_PARAMS
from stretto.server.routes.openapi import OPERATIONS
from tests.server.harness import CHAT


@pytest.fixture(scope="module")
def spec(server):
    return server.http.get("/openapi.json").json()


def test_it_is_valid_openapi(spec):
    schemathesis.openapi.from_dict(spec).validate()


def test_every_route_is_described_with_its_body(tmp_path):
    families = route_families(ServerOptions(lora_dir=tmp_path))
    spec = build_spec(families, OPERATIONS)
    routes = [route for family in families for route in family.router.routes]
    routes = [route for route in routes if route.include_in_schema]  # all but the playground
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
    assert {path for path, each in operations if each.get("security") == []} == {
        "/health",
        "/ready",
    }
