"""Adapters as models, and the routes that load them. The oracle is `LLM`, with one request."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from stretto import LLM, LoRARequest, SamplingParams
from tests.peft_folders import save_adapter, save_base
from tests.server.harness import BODIES, COMPLETIONS, MODEL, QUESTION, serving, text_of

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def root(smollm, tmp_path_factory):
    """`inside` is the server's --lora-dir. Its neighbour's name starts with that on purpose."""
    root = tmp_path_factory.mktemp("adapters")
    save_base(root / "base", smollm)
    for seed, name in enumerate(["given", "inside/one", "inside/two", "inside-not"]):
        save_adapter(root / name, seed)
    return root


@pytest.fixture(scope="module")
def tuned(root):
    flags = ["--lora", f"team/given={root / 'given'}", "--lora-dir", root / "inside"]
    with serving(root / "base", *flags, "--api-key", "none") as running:
        running.http.headers["Authorization"] = "Bearer none"
        yield running
        assert "Exception in ASGI application" not in running.log


@pytest.fixture(scope="module")
def alone(root):
    llm = LLM(root / "base", quantize="q8")

    def text(adapter, route=COMPLETIONS, max_tokens=6):
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        request = adapter and LoRARequest("", 0, root / adapter)
        method = llm.generate if route == COMPLETIONS else llm.chat
        return method(*BODIES[route].values(), params, lora_request=request)[0].outputs[0].text

    return text


def load(server, name, path, **fields):
    body = {"lora_name": name, "lora_path": str(path)} | fields
    return server.http.post("/v1/load_lora_adapter", json=body)


def unload(server, name):
    return server.http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def text(server, model):
    return text_of(server.answer(COMPLETIONS, model=model)["choices"][0])


def test_an_adapters_name_is_a_model(tuned, alone, route):
    with ThreadPoolExecutor(2) as pool:
        given, plain = pool.map(lambda name: tuned.answer(route, model=name), ["team/given", None])
    assert (given["model"], plain["model"]) == ("team/given", MODEL)
    assert text_of(given["choices"][0]) == alone("given", route) != alone(None, route)
    assert text_of(plain["choices"][0]) == alone(None, route)
    assert given["system_fingerprint"] != plain["system_fingerprint"]
    assert {chunk["model"] for chunk in tuned.chunks(route, model="team/given")} == {"team/given"}


def test_adapters_are_listed_with_their_parent_and_in_the_404(tuned):
    parents = {model.id: model.parent for model in tuned.openai.models.list()}
    assert (parents[MODEL], parents["team/given"]) == (None, MODEL)
    assert tuned.openai.models.retrieve("team/given").parent == MODEL
    with pytest.raises(openai.NotFoundError, match=f"{MODEL}, team/given"):
        tuned.openai.chat.completions.create(model="other", messages=QUESTION)


def test_a_name_answers_with_what_was_last_loaded_or_written_under_it(tuned, alone, root):
    assert load(tuned, "name", "one").status_code == 200
    assert text(tuned, "name") == alone("inside/one")
    assert load(tuned, "name", "two").json()["error"]["param"] == "lora_name"
    assert load(tuned, "name", root / "inside/two", load_inplace=True).status_code == 200
    assert text(tuned, "name") == alone("inside/two")

    assert [unload(tuned, "name").status_code for _ in range(2)] == [200, 404]
    assert tuned.post(COMPLETIONS, model="name").status_code == 404
    shutil.copytree(root / "inside/one", root / "inside/copy")
    assert load(tuned, "name", "copy").status_code == 200
    before = tuned.answer(COMPLETIONS, model="name")
    shutil.copyfile(root / "given" / WEIGHTS, root / "inside/copy" / WEIGHTS)
    after = tuned.answer(COMPLETIONS, model="name")
    assert text_of(before["choices"][0]) == alone("inside/one")
    assert text_of(after["choices"][0]) == alone("given")
    assert before["system_fingerprint"] != after["system_fingerprint"]


def test_unloading_lets_an_open_request_finish(tuned, alone):
    load(tuned, "brief", "two")
    body = {"model": "brief", "temperature": 0, "max_tokens": 2000, "ignore_eos": True}
    body |= BODIES[COMPLETIONS] | {"stream": True}
    with tuned.http.stream("POST", COMPLETIONS, json=body) as stream:
        url = f"/v1/requests/{stream.headers['x-request-id']}"
        assert tuned.http.post(f"{url}/pause").status_code == 200
        assert unload(tuned, "brief").status_code == 200
        assert tuned.http.post(f"{url}/resume").status_code == 200
        chunks = [json.loads(line[6:]) for line in stream.iter_lines() if line[6:7] == "{"]
    answer = "".join(chunk["choices"][0]["text"] for chunk in chunks)
    assert answer == alone("inside/two", max_tokens=2000)


def test_nothing_is_read_from_outside_the_folder(tuned, root):
    inside, outside = root / "inside", root / "inside-not"
    (inside / "folder-link").symlink_to(outside)
    shutil.copytree(inside / "one", inside / "file-link")
    (inside / "file-link" / WEIGHTS).unlink()
    (inside / "file-link" / WEIGHTS).symlink_to(outside / WEIGHTS)
    for path in ("../inside-not", outside, root / "absent", "folder-link", "file-link", "a\0"):
        response = load(tuned, "escape", path)
        assert response.status_code == 400
        assert "not inside --lora-dir" in response.json()["error"]["message"]
    assert tuned.post(COMPLETIONS, model="escape").status_code == 404


def test_a_link_is_followed_only_while_it_stays_inside(tuned, alone, root):
    link = root / "inside/latest"
    link.symlink_to("one")
    assert load(tuned, "latest", "latest").status_code == 200
    assert text(tuned, "latest") == alone("inside/one")
    link.unlink()
    link.symlink_to(root / "inside-not")
    assert "not inside --lora-dir" in tuned.refusal(COMPLETIONS, model="latest")["message"]


def test_a_bad_load_is_a_400_that_names_its_field(tuned):
    responses = [load(tuned, "a", "absent"), load(tuned, "a", ""), load(tuned, "", "one")]
    responses += [load(tuned, MODEL, "one", load_inplace=True), unload(tuned, MODEL)]
    assert {response.status_code for response in responses} == {400}
    fields = [response.json()["error"]["param"] for response in responses]
    assert fields == ["lora_path"] * 2 + ["lora_name"] * 3


@pytest.mark.parametrize("path", ["load_lora_adapter", "unload_lora_adapter", "requests/id/pause"])
def test_these_routes_need_the_key(tuned, path):
    assert tuned.http.post(f"/v1/{path}", headers={"Authorization": ""}).status_code == 401


def test_without_the_flag_there_are_no_such_routes(server):
    assert load(server, "name", "one").status_code == unload(server, MODEL).status_code == 404
