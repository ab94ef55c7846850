"""The worker's process starts without surprises, and leaves nothing behind."""

import subprocess
import sys

import psutil
import pytest

from stretto import AsyncLLM, ConfigError, ModelError
from tests.worker.puppet import Puppet

SCRIPT = """
import asyncio, sys
import psutil
from stretto import AsyncLLM, SamplingParams
from beside_the_script import Quiet

async def main():
    async for output in llm.generate("1, 2,", SamplingParams(temperature=0, max_tokens=2), "id"):
        pass
    print(repr(output.outputs[0].text))

print("started")
llm = AsyncLLM(sys.argv[1], quantize="q8", logits_processors=[Quiet])
asyncio.run(main())
print(psutil.Process().children()[0].pid)
"""
MODULE = """
from stretto.logits import AdapterLogitsProcessor

class Quiet(AdapterLogitsProcessor):
    def is_argmax_invariant(self): return True
    def new_req_logits_processor(self, params): return None
"""


def test_a_script_needs_no_main_guard_and_no_shutdown(smollm, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "beside_the_script.py").write_text(MODULE)
    command = [sys.executable, tmp_path / "script.py", smollm]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    started, answer, worker_pid = result.stdout.splitlines()
    assert (started, answer) == ("started", "' 3'")
    assert not psutil.pid_exists(int(worker_pid))


def test_a_processor_that_the_worker_cannot_import_is_refused_with_the_remedy(smollm):
    class Local(Puppet):
        pass

    with pytest.raises(ConfigError, match=r"Local.*module of its own"):
        AsyncLLM(smollm, logits_processors=[Local])


def test_a_load_error_reaches_the_front_and_no_worker_is_left(smollm, tmp_path):
    for path in smollm.glob("*.json"):
        (tmp_path / path.name).symlink_to(path)
    with (smollm / "model.safetensors").open("rb") as weights:
        (tmp_path / "model.safetensors").write_bytes(weights.read(100_000))
    before = psutil.Process().children()
    with pytest.raises(ModelError, match=r"model\.safetensors"):
        AsyncLLM(tmp_path)
    assert psutil.Process().children() == before
