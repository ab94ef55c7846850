"""What users stored with the first release still opens. The files in `stored` are never changed."""

import shutil
import string
from pathlib import Path

from stretto.config import EngineConfig
from stretto.pipeline.file import read_file
from stretto.server.dialects.seal import unseal
from tests.batch.files import echo

STORED = Path(__file__).with_name("stored")


def test_a_finished_batch_is_not_asked_again(tmp_path):
    output = Path(shutil.copy(STORED / "results.jsonl", tmp_path))
    assert echo(STORED / "requests.jsonl", output, name="m").bodies == []
    assert output.read_bytes() == (STORED / "results.jsonl").read_bytes()


def test_a_pipelines_file_means_what_it_did():
    spec = read_file(STORED / "pipeline.toml", EngineConfig(""))
    ears, mind, mouth = spec.stages
    assert (spec.name, ears.params, ears.final) == ("stored", {"language": "en"}, False)
    assert (mind.system, mind.remember, mind.final) == ("Be brief.", True, True)
    assert (mind.model.config.quantize, mind.model.config.max_model_len) == ("q8", 1024)
    (edge,) = mouth.inputs
    assert (edge.name, edge.stream, edge.transform) == ("mind.text", True, string.capwords)


def test_thinking_that_a_client_kept_can_be_sent_back():
    assert unseal("stretto:MiDDlyAzID0gNg==") == "2 × 3 = 6"
