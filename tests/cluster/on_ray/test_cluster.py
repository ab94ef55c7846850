"""On a cluster of two nodes that was there already: `--ray-address`, and `serve deploy`."""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from stretto.cluster.on_ray.session import quiet_environment
from tests.batch.files import as_text, read_results, request
from tests.cluster.on_ray.harness import (
    SMALL,
    read_all,
    samples,
    streams,
    total,
    user,
    workers_under,
)
from tests.server.harness import CHAT, COMPLETIONS, MODEL, ROOT, serving, wait_for
from tests.support.adapters import adapters_for
from tests.worker.puppet import PUPPET

pytestmark = [pytest.mark.slow, pytest.mark.ray]

BIN = Path(sys.executable).parent
ADDRESS = "127.0.0.1:6379"
KEYS = ["first", "second"]


def run(program, *words):
    ended = subprocess.run([BIN / program, *words], capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.fixture(scope="module")
def nodes():
    """The raylet of each. The second has the resource `loud`."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home, pytest.MonkeyPatch.context() as patch:
        own = {"PYTHONPATH": str(ROOT), "RAY_TMPDIR": home}
        own["RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING"] = "0"  # so one proxy reaches all fronts
        for name, value in (quiet_environment(Path(home)) | own).items():
            patch.setenv(name, value)
        command = [sys.executable, Path(__file__).with_name("two_nodes.py")]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cluster:
            head, other = map(int, cluster.stdout.readline().split())
            yield psutil.Process(head), psutil.Process(other)


def deploy(folder, dropped=(), **args):
    """The example's config, for a small model."""
    import yaml

    config = yaml.safe_load((ROOT / "examples/cluster.yaml").read_text())
    config["proxy_location"] = "HeadOnly"  # the two nodes have one address
    own = config["applications"][0]["args"]
    own |= {"model": str(folder), "served_model_name": MODEL, "cache_memory": "32MiB"}
    own |= {"logits_processors": [PUPPET], "api_key": KEYS} | args
    for name in dropped:
        del own[name]
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(config, file)
        file.flush()
        run("serve", "deploy", file.name)
    wait_for(is_running, 120)


@contextmanager
def deployed(*arguments, **args):
    try:
        deploy(*arguments, **args)
        with client(KEYS[0]) as http:
            yield SimpleNamespace(http=http)
    finally:
        run("serve", "shutdown", "-y")


def client(key):
    headers = {"authorization": f"Bearer {key}"}
    return httpx.Client(
        base_url="http://127.0.0.1:8000", headers=headers, timeout=120, trust_env=False
    )


def is_running():
    status = run("serve", "status")
    assert "DEPLOY_FAILED" not in status, status
    return "status: RUNNING" in status


def has_serve():
    return "ServeController" in run("ray", "list", "actors", "--filter", "state=ALIVE")


def stored_objects():
    return int(
        re.search(
            r"Plasma memory usage \d+ MiB, (\d+) objects",
            run("ray", "memory", "--address", ADDRESS, "--stats-only"),
        )[1]
    )


def test_the_command_joins_and_its_transfers_leave_nothing_in_the_store(nodes, writer):
    """The prompts are long, since Ray sends anything under 100 KB without its store."""
    wide = ["--kv-cache-dtype", "f32"]
    flags = ["--replicas", "1", "--prefill-replicas", "1", "--ray-address", ADDRESS]
    with serving(writer(), *SMALL, *wide) as single:
        expected = read_all(single, streams(4, characters=450, max_tokens=8))
    with serving(writer(), *SMALL, *wide, *flags) as server:
        wait_for(lambda: total(server, "replicas") == 2)
        before = stored_objects()
        assert read_all(server, streams(4, characters=450, max_tokens=8)) == expected
        for salt in range(24):  # state that is freed too soon shows only now and then
            read_all(server, streams(4, characters=450, max_tokens=8, cache_salt=str(salt)))
        assert total(server, "state_transfers_total", outcome="delivered") == 100
        wait_for(lambda: stored_objects() == before)
        server.process.terminate()
        assert server.process.wait(60) == 0
    wait_for(lambda: not any(map(workers_under, nodes)))


def test_the_start_after_a_kill_leaves_no_serve_without_proxies_behind(nodes, writer):
    flags = ["--replicas", "1", "--ray-address", ADDRESS, "--port", "8123"]
    with serving(writer(), *SMALL, *flags) as killed:
        expected = killed.answer(CHAT, seed=1)["choices"]
    assert has_serve()
    with serving(writer(), *SMALL, *flags) as server:
        assert server.answer(CHAT, seed=1)["choices"] == expected
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert not has_serve()


def test_a_pipelines_stages_have_their_own_replicas_and_resources(nodes, writer, tmp_path):
    shutil.copyfile(ROOT / "tests/pipeline/parts.py", tmp_path / "own_parts.py")
    text = f"""
        [stages.mind]
        model = "{writer()}"
        params = {{ max_tokens = 20, seed = 1, allowed_token_ids = [64, 65, 66] }}
        [stages.shout]
        class = "own_parts:Shout"
        inputs = {{ from = "mind", transform = "own_parts:backwards" }}
    """
    (file := tmp_path / "talk.toml").write_text(text)
    asked = {"model": MODEL, "messages": [user("Hello")]}
    with serving(file) as single:
        expected = single.http.post(CHAT, json=asked).json()["choices"]
    file.write_text(text + "replicas = 2\nresources = { CPU = 0.5, loud = 1 }")
    with serving(file, "--threads", "1", "--ray-address", "auto") as server:
        wait_for(lambda: total(server, "replicas") == 3)
        assert server.http.post(CHAT, json=asked).json()["choices"] == expected
        assert total(server, "replicas", deployment="shout") == 2
        titles = [each.parent().cmdline()[0] for each in workers_under(nodes[1])]
        assert sum("shout" in title for title in titles) == 2
        server.process.terminate()
        server.process.wait(60)


def test_a_batch_is_spread_over_the_cluster(nodes, writer, tmp_path):
    lines = [request(n, prompt=f"Line {n}", seed=n, max_tokens=8) for n in range(60)]
    (source := tmp_path / "in.jsonl").write_text(as_text(lines))

    def answers(output, *flags):
        own = [writer(), source, "-o", tmp_path / output, "--served-model-name", MODEL]
        run("stretto", "batch", *own, *SMALL, *flags)
        results = read_results(tmp_path / output)
        return sorted((each["custom_id"], each["response"]["body"]["choices"]) for each in results)

    spread = answers("spread", "--replicas", "3", "--ray-address", ADDRESS)
    assert (len(spread), spread) == (60, answers("single"))
    wait_for(lambda: not any(map(workers_under, nodes)))


@pytest.fixture(scope="class")
def two_fronts(nodes, writer):
    folder = writer("granite")
    adapters = Path(adapters_for(folder)[0].folder).parent
    limits = {"max_num_seqs": 4, "max_queue": 8, "lora_dir": str(adapters)}
    with deployed(folder, ["autoscaling"], replicas=2, **limits) as server:
        yield server


@contextmanager
def held_open(server, count, gap_s=0):
    """Streams that are paused, and the replies that turned others away."""
    body = {"model": MODEL, "prompt": "a", "max_tokens": 400, "ignore_eos": True, "stream": True}
    body["extra_args"] = {"delay_s": max(0.1 / count, 0.02)}  # or one alone ends, on a busy machine
    with ExitStack() as stack:
        replies = []
        for number in range(count):
            own = body | {"request_id": str(number)}
            replies.append(stack.enter_context(server.http.stream("POST", COMPLETIONS, json=own)))
            server.http.post(f"/v1/requests/cmpl-{number}/pause")
            time.sleep(gap_s)
        yield replies
    wait_for(lambda: not server.http.get("/v1/requests").json()["data"])


class TestTwoFronts:
    """Serve's proxy sends each call to either, so whatever is asked 20 times has met both."""

    def test_the_answers_are_a_single_engines_and_are_all_counted(self, two_fronts, writer):
        with serving(writer("granite"), *SMALL) as single:
            expected = read_all(single, streams(8))
        before = total(two_fronts, "generated_tokens_total")
        for _ in range(3):
            assert read_all(two_fronts, streams(8)) == expected
        assert {total(two_fronts, "generated_tokens_total") for _ in range(20)} == {
            before + 3 * 8 * 40
        }
        assert sum(s.value > 0 for s in samples(two_fronts, "generated_tokens_total")) == 2
        assert total(two_fronts, "cache_limit_bytes") == 2 * 32 * 2**20

    def test_a_request_that_the_proxy_gives_up_has_hung_up_and_not_failed(self, two_fronts):
        body = {"model": MODEL, "prompt": "a", "max_tokens": 400, "ignore_eos": True}
        body |= {"extra_args": {"delay_s": 0.05}}
        before = total(two_fronts, "http_requests_total", outcome="hung_up")
        hurried = {"x-request-timeout-seconds": "1"}
        assert two_fronts.http.post(COMPLETIONS, json=body, headers=hurried).status_code == 408
        with pytest.raises(httpx.ReadTimeout):
            two_fronts.http.post(COMPLETIONS, json=body, timeout=1)
        wait_for(lambda: total(two_fronts, "replica_sequences") == 0)
        wait_for(lambda: total(two_fronts, "http_requests_total", outcome="hung_up") == before + 2)
        assert total(two_fronts, "http_requests_total", outcome="failed") == 0

    def test_a_request_is_controlled_through_either_but_only_with_its_key(self, two_fronts):
        with (
            held_open(two_fronts, 1) as (reply,),
            client(KEYS[1]) as stranger,
            client("no") as nobody,
        ):
            for action in ["resume", "pause"] * 10:
                route = f"/v1/requests/cmpl-0/{action}"
                assert (two_fronts.http.post(route).json()["status"] == "paused") == (
                    action == "pause"
                )
                assert (stranger.post(route).status_code, nobody.post(route).status_code) == (
                    404,
                    401,
                )
                assert len(two_fronts.http.get("/v1/requests").json()["data"]) == 1
                assert stranger.get("/v1/requests").json()["data"] == []
            assert (
                two_fronts.http.post("/v1/requests/cmpl-0/cancel").json()["status"] == "cancelled"
            )
            assert '"abort"' in reply.read().decode()
            assert reply.headers.get_list("x-request-id")[0] == "cmpl-0"  # the proxy adds its own

    def test_the_limit_is_that_of_the_whole(self, two_fronts):
        """Each request comes after the fronts have told each other of the last."""
        with held_open(two_fronts, 20, gap_s=0.5) as replies:
            statuses = [reply.status_code for reply in replies]
            assert (statuses.count(200), statuses.count(429)) == (2 * 4 + 8, 4)
        wait_for(lambda: total(two_fronts, "replica_sequences") == 0)

    def test_an_adapter_is_loaded_and_unloaded_for_both(self, two_fronts, writer):
        def statuses():
            body = {"model": "tuned", "prompt": "a", "max_tokens": 1}
            return {two_fronts.http.post(COMPLETIONS, json=body).status_code for _ in range(20)}

        body = {"lora_name": "tuned", "lora_path": adapters_for(writer("granite"))[0].folder}
        assert two_fronts.http.post("/v1/load_lora_adapter", json=body).status_code == 200
        assert statuses() == {200}
        assert two_fronts.http.post("/v1/unload_lora_adapter", json=body).status_code == 200
        assert statuses() == {404}


def test_it_scales_with_its_queues_and_a_drained_replicas_streams_go_on(nodes, writer):
    quickly = {"upscale_delay_s": 0, "downscale_delay_s": 1, "look_back_period_s": 2}
    scaling = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 8} | quickly
    with deployed(writer(), autoscaling=scaling, fronts=1) as server, ThreadPoolExecutor() as pool:
        expected = read_all(server, streams(4, max_tokens=400))
        assert total(server, "replicas") == 1
        crowd = streams(max_tokens=400, request_id="crowd", extra_args={"delay_s": 0.02})
        crowded = pool.submit(read_all, server, crowd)
        wait_for(lambda: total(server, "replicas") == 2)
        server.http.post("/v1/requests/chatcmpl-crowd/cancel")
        server.http.post("/v1/requests/cmpl-crowd/cancel")
        crowded.result()
        few = streams(4, max_tokens=400, cache_salt="new", extra_args={"delay_s": 0.015})
        assert read_all(server, few) == expected
        assert (total(server, "replicas"), total(server, "moved_requests_total")) == (1, 2)


def test_deployed_again_at_another_precision_every_front_follows(nodes, writer):
    def fingerprints():
        body = {"model": MODEL, "prompt": "a", "max_tokens": 1}
        replies = (server.http.post(COMPLETIONS, json=body) for _ in range(20))
        return {reply.json()["system_fingerprint"] for reply in replies}

    own = {"replicas": 2, "api_key": [], "step_timeout": 20}
    with deployed(writer(), ["autoscaling"], **own) as server:
        assert server.http.get("/v1/models", headers={"host": "evil.example"}).status_code == 403
        (before,) = fingerprints()
        deploy(writer(), ["autoscaling"], quantize="q4", **own)
        (after,) = fingerprints()
        assert after != before
