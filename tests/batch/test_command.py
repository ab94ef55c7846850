"""`stretto batch` as a user runs it, with the server's answers as the oracle."""

import os
import pty
import random
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from stretto.config import EngineConfig
from tests.batch.files import as_text, read_results, request
from tests.server.harness import CHAT, COMPLETIONS, MODEL, ROOT, serving_on_a_thread, wait_for
from tests.support.image_chats import build_chat_model
from tests.worker.puppet import PUPPET

SLOW = {"extra_args": {"first_token_delay_s": 0.01}}
# They differ from one asking to the next, or by what was asked before.
TIMES = {"created", "created_at", "completed_at"}
PASSING = {"id", *TIMES, "prompt_tokens_details", "input_tokens_details"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_chat_model(tmp_path_factory.mktemp("model"), "idefics3")


@pytest.fixture(scope="module")
def oracle(model):
    config = EngineConfig(str(model), threads=1, logits_processors=[PUPPET])
    with serving_on_a_thread(config) as running:
        yield running


def command(model, source, output):
    flags = ["--served-model-name", MODEL, "--threads", "1", "--max-num-seqs", "2"]
    flags += ["--logits-processors", PUPPET]
    return [sys.executable, "-m", "stretto", "batch", model, source, "-o", output, *flags]


def finish(*files):
    ended = subprocess.run(command(*files), cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout) == (0, ""), ended.stderr
    return ended.stderr


@contextmanager
def begun(model, source, output, results, stderr=subprocess.PIPE):
    """Gives the process once the output has that many lines."""

    def has_written():
        assert process.poll() is None
        return output.exists() and output.read_bytes().count(b"\n") >= results

    with subprocess.Popen(command(model, source, output), cwd=ROOT, stderr=stderr) as process:
        try:
            wait_for(has_written)
            yield process
        finally:
            process.kill()


def lasting(value):
    if isinstance(value, dict):
        return {name: lasting(each) for name, each in value.items() if name not in PASSING}
    return list(map(lasting, value)) if isinstance(value, list) else value


def assert_answered_once(requests, output, server):
    results = read_results(output)
    assert sorted(each["custom_id"] for each in results) == sorted(r["custom_id"] for r in requests)
    results = {each["custom_id"]: each for each in results}
    for number, each in enumerate(requests, 1):
        expected, result = (
            server.http.post(each["url"], json=each["body"]),
            results[each["custom_id"]],
        )
        assert result["response"]["status_code"] == expected.status_code
        assert lasting(result["response"]["body"]) == lasting(expected.json())
        assert (result["error"] or {}).get("line") == (None if expected.is_success else number)


def mixed(count):
    def one(seed):
        text = f"Line {seed} 🦩"
        shapes = [
            (CHAT, {"messages": [{"role": "user", "content": text}], "logprobs": True}),
            (COMPLETIONS, {"prompt": [text, "b"], "n": 2}),
            ("/v1/responses", {"input": text, "max_output_tokens": 4}),
        ]
        url, body = shapes[seed % 3]
        return request(f"r{seed}", url, seed=seed, max_tokens=4, **SLOW, **body)

    return [
        request("unknown", model="other", prompt="a"),
        request("refused", prompt="a", temperature=-1),
        request("failed", prompt="a", extra_args={"fail_at": 0}),
        *map(one, range(count)),
    ]


@pytest.mark.parametrize("kills", [2, pytest.param(12, marks=pytest.mark.slow)])
def test_killed_at_any_moment_it_gives_the_servers_answers_once(
    model, oracle, source, output, kills
):
    requests = mixed(15 * kills + 15)
    source.write_text(as_text(requests))
    rng, kept = random.Random(kills), b""
    for _ in range(kills):
        with begun(model, source, output, kept.count(b"\n") + rng.randint(1, 10)):
            pass
        assert output.read_bytes().startswith(kept)
        kept = output.read_bytes().rpartition(b"\n")[0] + b"\n"
    said = finish(model, source, output)
    assert f"Going on from {len(kept.splitlines())} of {len(requests)} lines" in said
    assert f"Done: {len(requests)} of {len(requests)} lines, 3 with an error." in said
    assert output.read_bytes().startswith(kept)
    assert_answered_once(requests, output, oracle)


def test_embeddings_are_the_servers(small_encoder, source, output):
    requests = [
        request("one", "/v1/embeddings", input="a b", model="text-embedding-3-small"),
        request("many", "/v1/embeddings", input=["a", "b a"] * 20, encoding_format="base64"),
        request("chat", prompt="a"),
    ]
    source.write_text(as_text(requests))
    finish(small_encoder(), source, output)
    with serving_on_a_thread(EngineConfig(str(small_encoder()), threads=1)) as server:
        assert_answered_once(requests, output, server)


@pytest.mark.parametrize(
    "stop", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_a_terminal_shows_a_bar_and_a_stop_says_how_to_go_on(model, source, output, ctrl_c, stop):
    source.write_text(as_text(mixed(3000)[3:]))
    screen, terminal = pty.openpty()
    with begun(model, source, output, 2, terminal) as process:
        os.close(terminal)
        process.send_signal(stop)
        shown = b""
        with os.fdopen(screen, "rb", 0) as reader, suppress(OSError):  # at its end, on Linux
            while piece := reader.read(4096):
                shown += piece
        assert process.wait(60) == 130
    results = read_results(output)
    assert f"Stopped at {len(results)} of 3,000 lines. Run" in shown.decode().splitlines()[-1]
    assert "━" in shown.decode()
    assert "Traceback" not in shown.decode()
    assert not any(each["error"] or "abort" in str(each) for each in results)


@pytest.mark.slow
def test_a_request_that_kills_the_worker_fails_alone(model, oracle, source, output):
    requests = mixed(9)
    source.write_text(
        as_text([*requests, request("fatal", prompt="a", extra_args={"crash_at": 0})])
    )
    finish(model, source, output)
    lines = output.read_text().splitlines(True)
    (fatal,) = (line for line in lines if '"custom_id":"fatal"' in line)
    assert '"status_code":500' in fatal
    output.write_text("".join(line for line in lines if line != fatal))
    assert_answered_once(requests, output, oracle)
