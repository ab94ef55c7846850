"""`stretto serve --replicas`, on the Ray that it starts. The oracle is a single engine."""

import ipaddress
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.cluster.on_ray.harness import (
    SLOWLY,
    SMALL,
    assert_ended,
    read_all,
    samples,
    streams,
    total,
    user,
    workers_under,
)
from tests.server.harness import CHAT, ROOT, Server, serving, wait_for
from tests.support.workers import has_exited

pytestmark = [pytest.mark.slow, pytest.mark.ray]

FAMILIES = ["llama", "granite", "t5"]  # dense, hybrid and encoder-decoder


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("flags", ["--replicas 2", "--replicas 1 --prefill-replicas 1"])
def test_the_answers_are_a_single_engines(writer, family, flags):
    with serving(writer(family), *SMALL) as single:
        expected, reply = read_all(single, streams()), single.answer(CHAT, seed=1)
    with serving(writer(family), *SMALL, *flags.split()) as server:
        wait_for(lambda: total(server, "replicas") == 2)
        assert read_all(server, streams()) == expected
        assert total(server, "state_transfers_total", outcome="delivered") == 16 * (
            "prefill" in flags
        )
        own = server.answer(CHAT, seed=1)
        assert (own["system_fingerprint"], own["choices"]) == (
            reply["system_fingerprint"],
            reply["choices"],
        )
        assert total(server, "cache_bytes", state="held") == 0
        assert total(server, "cache_limit_bytes") == 2 * 32 * 2**20


def test_a_replica_is_killed_under_16_streams_and_then_the_other(writer):
    with (
        serving(writer("granite"), *SMALL, "--replicas", "2") as server,
        ThreadPoolExecutor() as pool,
    ):
        wait_for(lambda: total(server, "replicas") == 2)
        expected = read_all(server, streams(max_tokens=300))
        disturbed = streams(max_tokens=300, **SLOWLY)
        answers = pool.submit(read_all, server, disturbed)
        wait_for(lambda: all(stream.tokens for stream in disturbed))
        assert [sample.value for sample in samples(server, "replica_sequences")] == [8, 8]
        first, second = workers_under(server.process)
        first.parent().kill()
        wait_for(lambda: total(server, "moved_requests_total") == 8)
        so_far = [len(stream.tokens) for stream in disturbed]
        wait_for(lambda: all(len(s.tokens) > n for s, n in zip(disturbed, so_far, strict=True)))
        second.parent().kill()
        assert answers.result() == expected
        assert total(server, "moved_requests_total") == 8 + 16
        wait_for(lambda: total(server, "replicas") == 2)
        assert has_exited(first) and has_exited(second)


def test_it_runs_on_a_ray_that_is_tuned_for_throughput(writer, monkeypatch):
    with serving(writer(), *SMALL) as single:
        expected = read_all(single, streams(4))
    monkeypatch.setenv("RAY_SERVE_THROUGHPUT_OPTIMIZED", "1")
    with serving(writer(), *SMALL, "--replicas", "1") as server:
        assert read_all(server, streams(4)) == expected


def test_other_programs_get_no_priority_over_a_replica(writer):
    with serving(writer(), *SMALL, "--replicas", "1") as server:
        (worker,) = workers_under(server.process)
        assert worker.nice() == psutil.Process().nice()


def test_a_chats_turns_find_their_prefix(writer):
    with serving(writer(), *SMALL, "--replicas", "2") as server:
        wait_for(lambda: total(server, "replicas") == 2)
        chats = [[user(letter * 60)] for letter in "abc"]
        for turn in range(3):
            for messages in chats:
                usage = server.answer(CHAT, messages=messages)["usage"]
                assert usage["prompt_tokens_details"]["cached_tokens"] >= 48 * turn
                messages += [{"role": "assistant", "content": "Yes."}, user("x" * 50)]


def test_its_ray_calls_nobody_asks_for_a_token_and_leaves_nothing(writer, tmp_path):
    calls, log = tmp_path / "calls", tmp_path / "log"
    traced = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "connect,sendto,sendmsg,sendmmsg"]
    serve = [sys.executable, "-m", "stretto", "serve", writer(), "--port", "0", "--replicas", "1"]
    with (
        log.open("w") as stderr,
        subprocess.Popen([*traced, "-s", "0", "-o", calls, *serve], stderr=stderr) as tracer,
    ):
        try:
            server = Server(tracer, log)
            # Not sooner, since strace begins with short-lived children of its own.
            (front,) = psutil.Process(tracer.pid).children()
            server.answer(CHAT, model=str(writer()))
            family = front.children(recursive=True)
            (replica,) = (worker.parent() for worker in workers_under(front))
            listening = [c for p in (front, *family) for c in p.net_connections() if not c.raddr]
            # Serve gives each replica a port on every address, and has no setting for that.
            (exposed,) = (each.laddr for each in listening if not is_loopback(each.laddr.ip))
            assert exposed in [each.laddr for each in replica.net_connections()]
            assert (
                status_without_token(exposed.port, "ray.serve.ASGIService/HandleRequest")
                == "UNAUTHENTICATED"
            )
            (gcs,) = (each for each in family if each.name() == "gcs_server")
            (port,) = {each.laddr.port for each in gcs.net_connections() if not each.raddr}
            assert (
                status_without_token(port, "ray.rpc.NodeInfoGcsService/GetAllNodeInfo")
                == "UNAUTHENTICATED"
            )
            folder = Path(gcs.environ()["HOME"])
        finally:
            for child in psutil.Process(tracer.pid).children():
                child.terminate()
    assert (tracer.returncode, folder.exists()) == (0, False)
    assert all(map(has_exited, family))
    reached = re.findall(r'sin6?_port=htons\((\d+)\).*?"([^"]+)"', calls.read_text())
    assert len(reached) > 10
    assert [each for each in reached if each[0] == "53" or not is_loopback(each[1])] == []


def test_when_its_ray_dies_it_exits(writer):
    with serving(writer(), *SMALL, "--replicas", "1") as server:
        family = psutil.Process(server.process.pid).children(recursive=True)
        next(each for each in family if each.name() == "raylet").kill()
        assert server.process.wait(120) == 1
        assert "Ray has died" in server.log
        assert_ended(family)


def test_when_it_is_killed_its_ray_ends_too(writer):
    with serving(writer(), *SMALL, "--replicas", "1") as server:
        family = psutil.Process(server.process.pid).children(recursive=True)
        (home,) = {each.environ()["HOME"] for each in family if each.name() == "gcs_server"}
        server.process.kill()
        assert_ended(family)
        assert not Path(home).exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--replicas 1 --max-model-len 9999", "error: max_model_len is 9999, but this model takes"),
        (
            "--ray-address ray://127.0.0.1:1",
            "error: --ray-address is 'ray://127.0.0.1:1'. Run this",
        ),
        ("--ray-address 127.0.0.1:1", "error: No Ray answers at --ray-address 127.0.0.1:1"),
    ],
)
def test_a_mistake_is_one_clear_line(writer, flags, words):
    command = [sys.executable, "-m", "stretto", "serve", writer(), "--port", "0", *flags.split()]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, "Traceback" in ended.stderr) == (1, False), ended.stderr
    assert ended.stderr.splitlines()[-1].startswith(words)


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def status_without_token(port, method):
    import grpc

    with (
        grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
        pytest.raises(grpc.RpcError) as caught,
    ):
        channel.unary_unary(f"/{method}")(b"", timeout=20)
    return caught.value.code().name
