"""Who may use a server, and what one key can learn of another."""

import logging

import pytest
from starlette.datastructures import Headers

from stretto.errors import ConfigError
from stretto.server.app import route_families
from stretto.server.core.guard import Guard, warn_if_exposed
from stretto.server.options import ServerOptions
from stretto.server.sending.errors import HTTPError
from tests.server.harness import BODIES, CHAT, MODEL, QUESTION, serving

PAGE = "https://chat.example.com"
ONE, TWO = ({"Authorization": f"Bearer {key}"} for key in ("one", "two"))


def passes(headers, **options):
    try:
        Guard(ServerOptions(**options)).check_source(Headers(headers))
    except HTTPError as error:
        assert error.status == 403
        return False
    return True


@pytest.mark.parametrize(
    "host",
    ["localhost", "LOCALHOST:80", "127.0.0.1:8000", "[::1]:8000", "host.docker.internal:8000"],
)
def test_a_keyless_loopback_server_answers_to_local_names(host):
    assert passes({"host": host})


@pytest.mark.parametrize("host", ["example.com", "localhost.example.com:80", "127.0.0.1.example"])
def test_other_names_need_a_key_or_another_address_or_a_flag(host):
    headers = {"host": host}
    assert not passes(headers)
    assert passes(headers, api_keys=("key",))
    assert passes(headers, host="0.0.0.0")
    assert passes(headers, allowed_hosts=(host.partition(":")[0],))
    assert passes(headers, allowed_hosts=("*",))
    assert not passes(headers, api_keys=("key",), allowed_hosts=("another",))


@pytest.mark.parametrize("origin", [PAGE, "http://localhost:3000", "null"])
def test_another_origin_is_refused_unless_it_is_named(origin):
    headers = {"host": "localhost:8000", "origin": origin}
    assert not passes(headers)
    assert not passes(headers, api_keys=("key",), allowed_origins=("http://localhost:3001",))
    assert passes(headers, allowed_origins=("*",))


def test_the_servers_own_pages_pass_also_behind_a_proxy():
    assert passes({"host": "localhost:8000", "origin": "http://localhost:8000"})
    assert passes({"host": "127.0.0.1:8000", "origin": PAGE, "sec-fetch-site": "same-origin"})


@pytest.mark.parametrize(
    ("options", "warns"),
    [
        ({}, False),
        ({"host": "::1"}, False),
        ({"host": "0.0.0.0"}, True),
        ({"host": ""}, True),
        ({"host": "0.0.0.0", "api_keys": ("key",)}, False),
    ],
)
def test_an_exposed_server_without_a_key_warns(caplog, options, warns):
    with caplog.at_level(logging.WARNING, "stretto"):
        warn_if_exposed(ServerOptions(**options))
    assert ("--api-key" in caplog.text) == warns


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"api_keys": ("key", "")}, "--api-key"),
        ({"allowed_origins": ("example.com",)}, "--allowed-origins"),
        ({"allowed_origins": (f"{PAGE}/chat",)}, "--allowed-origins"),
        ({"allowed_hosts": ("http://example.com",)}, "--allowed-hosts"),
        ({"max_queue": -1}, "--max-queue"),
        ({"drain_timeout": float("nan")}, "--drain-timeout"),
        ({"otlp_traces_endpoint": "collector:4318"}, "--otlp-traces-endpoint"),
    ],
)
def test_a_bad_option_is_refused_by_its_flag(options, flag):
    with pytest.raises(ConfigError, match=flag):
        ServerOptions(**options)


def test_a_refused_page_or_name_starts_no_work(server):
    for headers in ({"Origin": PAGE}, {"Host": "example.com"}):
        response = server.http.post(CHAT, json={"messages": QUESTION}, headers=headers)
        assert response.status_code == 403
        assert "--allowed-" in response.json()["error"]["message"]
        assert "access-control-allow-origin" not in response.headers


class TestWithKeys:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(smollm, tmp_path_factory):
        flags = ["--api-key", "one,two", "--api-key", "three", "--allowed-origins", PAGE + "/"]
        with serving(smollm, *flags, "--lora-dir", tmp_path_factory.mktemp("lora")) as running:
            yield running

    def test_every_route_needs_a_key_but_the_probes_and_the_playground(self, server, tmp_path):
        public = set()
        for family in route_families(ServerOptions(lora_dir=tmp_path)):
            for route in family.router.routes:
                if server.http.request(min(route.methods), route.path).status_code != 401:
                    public.add(route.path.split("/")[1])
        assert public == {"health", "ready", "", "playground"}

    @pytest.mark.parametrize("key", ["one", "two", "three"])
    def test_each_key_passes_in_either_header(self, server, key):
        for headers in ({"Authorization": f"bearer {key}"}, {"X-Api-Key": key}):
            assert server.http.get("/v1/models", headers=headers).status_code == 200

    @pytest.mark.parametrize("header", ["", "one", "Basic one", "Bearer one,two", b"Bearer \xf6ne"])
    def test_anything_else_is_refused(self, server, header):
        assert server.http.get("/v1/models", headers={"Authorization": header}).status_code == 401

    def test_a_named_origin_can_read_replies_and_errors(self, server):
        asking = {
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization,x-stainless-lang",
        }
        for response, status in (
            (server.http.options(CHAT, headers={"Origin": PAGE} | asking), 200),
            (server.http.get("/v1/models", headers={"Origin": PAGE} | ONE), 200),
            (server.http.get("/v1/models", headers={"Origin": PAGE}), 401),
        ):
            assert response.status_code == status
            assert response.headers["access-control-allow-origin"] == PAGE

    def test_a_key_reaches_only_its_own_requests_even_under_the_same_id(self, server):
        http = server.http
        body = {"messages": QUESTION, "stream": True, "ignore_eos": True, "request_id": "job"}

        def listed(key):
            data = http.get("/v1/requests", headers=key).json()["data"]
            return [(each["id"], each["status"] == "paused") for each in data]

        def ask(action, key):
            return http.post(f"/v1/requests/chatcmpl-job/{action}", headers=key).status_code

        with http.stream("POST", CHAT, json=body, headers=ONE):
            assert ask("pause", ONE) == 200
            assert listed(TWO) == []
            assert [ask(action, TWO) for action in ("pause", "resume", "cancel")] == [404] * 3
            with http.stream("POST", CHAT, json=body, headers=TWO):
                assert listed(TWO) == [("chatcmpl-job", False)]
                assert [ask(action, TWO) for action in ("resume", "cancel")] == [200] * 2
            assert listed(ONE) == [("chatcmpl-job", True)]

    def test_keys_share_no_prefix_whatever_salt_they_send(self, server, route):
        text = f"{route} is asked the same thing, over and over. " * 8
        long = {"prompt": text, "messages": [{"role": "user", "content": text}]}

        def cached(key, **fields):
            body = {"model": MODEL, "max_tokens": 1} | {name: long[name] for name in BODIES[route]}
            usage = server.http.post(route, json=body | fields, headers=key).json()["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        salt = route.replace("/", "")
        assert cached(ONE, cache_salt=salt) == 0
        assert cached(ONE, cache_salt=salt) > 64
        assert cached(TWO, cache_salt=salt) == 0
        assert cached(TWO, cache_salt=ascii((1, salt))) == 0
        assert max(cached(ONE), cached(TWO)) < 64  # the template's opening, from their own requests


def test_a_key_is_the_same_caller_wherever_it_is_listed():
    def caller(key, listed):
        return Guard(ServerOptions(api_keys=listed)).identify(Headers({"x-api-key": key}))

    assert caller("one", ("one", "two")) == caller("one", ("two", "one"))
    assert caller("one", ("one",)) != caller("two", ("two",))
