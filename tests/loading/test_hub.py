"""Models are found in folders, in the cache and on a hub, or refused in one sentence."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from stretto.errors import ModelError
from stretto.loading.hub import resolve_model
from tests.support.hub import COMMIT, MODEL, Fault, Hub

SHARDS = {"model-1.safetensors": "one", "model-2.safetensors": "two"}
NEEDED = {
    "config.json": '{"model_type": "llama"}',
    "tokenizer.json": "{}",
    "chat_template.jinja": "{{ messages }}",
    "generation_config.json": '{"top_k": 5}',
    "model.safetensors.index.json": json.dumps(
        {"weight_map": dict(zip("ab", SHARDS, strict=True))}
    ),
    **SHARDS,
}
STRAYS = dict.fromkeys(["consolidated.safetensors", "pytorch_model.bin", "modeling.py"], "stray")
MODULES = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Norm": "Normalize"}
EXTRAS = {
    "modules.json": json.dumps(
        [{"path": path, "type": f"sentence_transformers.models.{k}"} for path, k in MODULES.items()]
    ),
    "1_Pooling/config.json": "pooling",
    "2_Dense/config.json": "dense",
    "2_Dense/model.safetensors": "weights",
    "sentence_bert_config.json": "length",
    "config_sentence_transformers.json": "prompts",
    "preprocessor_config.json": "sizes",
    "processor_config.json": "markers",
}
COPIES = dict.fromkeys(
    ["onnx/model.onnx", "openvino/config.json", "2_Dense/pytorch_model.bin"], "x"
)
PARTS = [f"Q8_0/tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
GGUFS = {name: name for name in (*PARTS, "tiny-Q4_K_M.gguf", "tiny-F16.gguf", "mmproj-Q8_0.gguf")}
PIPELINE_INDEX = {
    "_class_name": "StableDiffusionPipeline",
    "unet": ["diffusers", "UNet2DConditionModel"],
    "safety_checker": ["stable_diffusion", "StableDiffusionSafetyChecker"],
    "scheduler": ["diffusers", "PNDMScheduler"],
    "tokenizer": ["transformers", "CLIPTokenizer"],
}
PIPELINE = {
    "model_index.json": json.dumps(PIPELINE_INDEX),
    "unet/config.json": "unet",
    "unet/diffusion_pytorch_model.safetensors": "whole",
    "safety_checker/config.json": "checker",
    "safety_checker/model.safetensors.index.fp16.json": json.dumps(
        {"weight_map": {"a": "model.fp16-1.safetensors"}}
    ),
    "safety_checker/model.fp16-1.safetensors": "half",
    "scheduler/scheduler_config.json": "scheduler",
    "tokenizer/vocab.json": "vocab",
    "tokenizer/merges.txt": "merges",
}
PIPELINE_COPIES = dict.fromkeys(
    [
        "v1-5-pruned.safetensors",
        "unet/diffusion_pytorch_model.bin",
        "unet/diffusion_pytorch_model.fp16.safetensors",
        "unet/diffusion_pytorch_model.non_ema.safetensors",
        "vae_decoder/config.json",
    ],
    "x",
)

# The hub's client reads its settings once, on import, so each call gets a process of its own.
RESOLVE = """
import json, os, sys
from stretto.errors import ModelError
from stretto.loading import hub

resolve = getattr(hub, os.environ.get("RESOLVER", "resolve_model"))

def check(folder):
    if folder.is_dir() and "llama" not in (folder / "config.json").read_text():
        raise ModelError("unsupported architecture")

try:
    result = {"folder": str(resolve(*sys.argv[1:], check=check))}
except ModelError as error:
    result = {"error": str(error)}
print(json.dumps(result | {"used_client": "huggingface_hub.file_download" in sys.modules}))
"""


class ResolvingHub(Hub):
    def resolve(self, *arguments: str, **settings: str) -> dict:
        command, env = [sys.executable, "-c", RESOLVE, *arguments], self.environment() | settings
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout) | {"stderr": done.stderr}


@pytest.fixture
def hub(tmp_path):
    with ResolvingHub(tmp_path, NEEDED | STRAYS) as server:
        yield server


def test_only_what_is_needed_is_downloaded_and_then_the_cache_is_enough(hub):
    first = hub.resolve(MODEL)
    assert {path.name: path.read_text() for path in Path(first["folder"]).iterdir()} == NEEDED
    assert hub.downloads[0] == "config.json"
    assert "model-2.safetensors (3 B, 2 of 2)" in first["stderr"]
    hub.stop()
    for arguments in ([MODEL], [MODEL, COMMIT]):
        assert hub.resolve(*arguments) == first | {"used_client": False, "stderr": ""}


def test_a_quantised_model_needs_no_file_beyond_those_of_a_float_one(hub):
    copies = ["original/config.json", "original/model.safetensors", "metal/model.bin"]
    hub.files |= dict.fromkeys([*copies, "quantize_config.json", "recipe.yaml", "Q8_0.gguf"], "x")
    hub.resolve(MODEL)
    assert sorted(hub.downloads) == sorted(NEEDED)


@pytest.mark.parametrize("name", ["model-1.safetensors", "tuned.safetensors.index.json"])
def test_the_weights_that_the_config_names_are_the_only_ones_downloaded(hub, name):
    hub.files["config.json"] = json.dumps({"model_type": "llama", "transformers_weights": name})
    hub.files["tuned.safetensors.index.json"] = '{"weight_map": {"a": "model-1.safetensors"}}'
    first = hub.resolve(MODEL)
    assert {n for n in hub.downloads if "safetensors" in n} == {name, "model-1.safetensors"}
    hub.stop()
    assert hub.resolve(MODEL) == first | {"used_client": False, "stderr": ""}


def test_processors_and_modules_are_downloaded_without_their_other_copies(hub):
    hub.files |= EXTRAS | COPIES
    first = hub.resolve(MODEL)
    assert sorted(hub.downloads) == sorted(NEEDED | EXTRAS)
    hub.stop()
    assert hub.resolve(MODEL) == first | {"used_client": False, "stderr": ""}


@pytest.mark.parametrize(
    "lost", ["model-2.safetensors", "chat_template.jinja", "2_Dense/model.safetensors"]
)
def test_a_half_cached_model_is_completed(hub, lost):
    hub.files |= EXTRAS
    path = Path(hub.resolve(MODEL)["folder"]) / lost
    path.resolve().unlink()
    hub.downloads.clear()
    hub.resolve(MODEL)
    assert (path.read_text(), hub.downloads) == (hub.files[lost], [lost])


def test_without_the_hub_a_cached_model_is_used_if_it_can_run(hub):
    folder = Path(hub.resolve(MODEL)["folder"])
    hub.stop()
    (folder / "generation_config.json").unlink()
    result = hub.resolve(MODEL)
    assert result["folder"] == str(folder)
    assert "If it has any of generation_config.json, it is running without" in result["stderr"]
    (folder / "model-1.safetensors").unlink()
    assert "cannot be reached" in hub.resolve(MODEL)["error"]


def test_an_unsupported_model_is_refused_before_its_weights_arrive(hub):
    hub.files["config.json"] = '{"model_type": "other"}'
    assert hub.resolve(MODEL)["error"] == "unsupported architecture"
    assert hub.downloads == ["config.json"]


def test_a_gated_model_says_where_to_accept_its_terms(hub):
    hub.is_gated = True
    assert f"{MODEL} is gated: accept its terms at http" in hub.resolve(MODEL)["error"]


@pytest.mark.parametrize(
    ("arguments", "settings", "reason"),
    [
        (["acme/tinny"], {}, "check the spelling"),
        ([MODEL, "v9"], {}, "has no revision 'v9'"),
        ([MODEL], {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE is set"),
    ],
)
def test_a_model_that_cannot_be_had_is_refused_in_one_line(hub, arguments, settings, reason):
    error = hub.resolve(*arguments, **settings)["error"]
    assert reason in error
    assert error.startswith(arguments[0]) and "\n" not in error


LISTING, HEAD, BODY = "GET /api/models", f"HEAD /{MODEL}", f"GET /{MODEL}"
AT_ONCE = {"Retry-After": "0"}


def test_passing_failures_that_the_client_does_not_retry_are_waited_out(hub):
    hub.faults = [
        Fault(LISTING, None, times=1),
        Fault(LISTING, 429, AT_ONCE, times=1),
        Fault(LISTING, 503, AT_ONCE, times=1),
        Fault(BODY, 502, AT_ONCE, times=2),
    ]
    result = hub.resolve(MODEL)
    assert {path.name: path.read_text() for path in Path(result["folder"]).iterdir()} == NEEDED
    assert not any(fault.times for fault in hub.faults)


def said(message):
    return {"X-Error-Message": message}


FAULTS = {
    "busy": (Fault(LISTING, 503, AT_ONCE), 4, "failed (HTTP 503)"),
    "limited": (Fault(LISTING, 429, {"RateLimit": '"api";r=0;t=240'}), 1, "again in 240 s"),
    "disabled": (Fault(HEAD, 403, said("Access to this resource is disabled.")), 1, "disabled"),
    "token": (
        Fault(LISTING, 401, said("Invalid credentials in Authorization header")),
        1,
        "does not accept your token",
    ),
    "forbidden": (Fault(HEAD, 403, said("Enable gated access")), 1, "403: Enable gated access"),
    "lost": (Fault(HEAD, 404, {"X-Error-Code": "EntryNotFound"}), 1, "lists a file that it"),
    "portal": (Fault(LISTING, 200), 1, "does not answer as a hub does"),
}


@pytest.mark.parametrize(("fault", "tries", "reason"), FAULTS.values(), ids=FAULTS)
def test_a_lasting_failure_is_told_by_its_cause(hub, fault, tries, reason):
    hub.faults = [replace(fault)]
    error = hub.resolve(MODEL)["error"]
    assert reason in error and "\n" not in error
    assert fault.times - hub.faults[0].times == tries


def test_the_listing_waits_as_long_as_the_client_is_told_to(hub):
    hub.faults = [Fault(LISTING, None, delay_s=3)]
    assert "timed out" in hub.resolve(MODEL, HF_HUB_ETAG_TIMEOUT="1")["error"]


def test_an_index_that_outlived_its_shards_gives_way_to_the_single_file(hub):
    hub.files = {n: text for n, text in NEEDED.items() if n not in SHARDS}
    hub.files["model.safetensors"] = "whole"
    first = hub.resolve(MODEL)
    assert (Path(first["folder"]) / "model.safetensors").read_text() == "whole"
    assert hub.resolve(MODEL) == first | {"used_client": False, "stderr": ""}


def test_a_gguf_model_is_found_in_the_cache_however_deep_it_lies(hub):
    hub.files = {"gguf/small/tiny-Q4_0.gguf": "deep"}
    first = hub.resolve(f"{MODEL}:Q4_0")
    assert hub.resolve(f"{MODEL}:Q4_0") == first | {"used_client": False, "stderr": ""}


def test_a_cache_that_cannot_be_written_is_named(hub):
    (hub.home / "hub").write_text("a file where the cache should be")
    assert "cannot be saved in" in hub.resolve(MODEL)["error"]


@pytest.mark.parametrize(
    ("lacking", "reason"),
    [
        ("model.safetensors.index.json", "has no model.safetensors"),
        ("tokenizer.json", "has no tokenizer.json"),
        ("model-2.safetensors", "lacks model-2.safetensors"),
    ],
)
def test_an_incomplete_model_is_refused_before_its_weights_arrive(hub, lacking, reason):
    del hub.files[lacking]
    assert reason in hub.resolve(MODEL)["error"]
    assert not SHARDS.keys() & hub.downloads


def test_a_pipeline_downloads_one_copy_of_each_part_and_then_the_cache_is_enough(hub):
    hub.files = PIPELINE | PIPELINE_COPIES
    assert "stretto.Pipeline" in hub.resolve(MODEL)["error"]
    assert not hub.downloads
    first = hub.resolve(MODEL, RESOLVER="resolve_any_model")
    assert sorted(hub.downloads) == sorted(PIPELINE)
    for lost in ("tokenizer/merges.txt", "safety_checker/model.fp16-1.safetensors"):
        (Path(first["folder"]) / lost).resolve().unlink()
        hub.downloads.clear()
        hub.resolve(MODEL, RESOLVER="resolve_any_model")
        assert hub.downloads == [lost]
    hub.stop()
    again = hub.resolve(MODEL, RESOLVER="resolve_any_model")
    assert again == first | {"used_client": False, "stderr": ""}
    assert "stretto.Pipeline" in hub.resolve(MODEL)["error"]


def test_a_pipeline_with_a_pickled_part_is_refused_before_any_weights_arrive(hub):
    hub.files = {name: text for name, text in PIPELINE.items() if "fp16" not in name}
    hub.files["safety_checker/pytorch_model.bin"] = "pickle"
    assert "for its safety_checker" in hub.resolve(MODEL, RESOLVER="resolve_any_model")["error"]
    assert all(name.endswith(".json") for name in hub.downloads)


def test_a_cached_language_model_needs_no_network_where_a_pipeline_would_do(hub):
    first = hub.resolve(MODEL, RESOLVER="resolve_any_model")
    hub.stop()
    again = hub.resolve(MODEL, RESOLVER="resolve_any_model")
    assert again == first | {"used_client": False, "stderr": ""}


def test_a_gguf_type_downloads_only_its_parts_and_then_the_cache_is_enough(hub):
    hub.files = NEEDED | GGUFS
    first = hub.resolve(f"{MODEL}:q8_0")
    assert (Path(first["folder"]).read_text(), hub.downloads) == (PARTS[0], PARTS)
    Path(first["folder"]).with_name(Path(PARTS[1]).name).resolve().unlink()
    assert hub.resolve(f"{MODEL}:Q8_0", COMMIT)["folder"] == first["folder"]
    assert hub.downloads == [*PARTS, PARTS[1]]
    assert (Path(hub.resolve(MODEL)["folder"]) / "config.json").exists()
    hub.stop()
    for revision in ([], [COMMIT]):
        again = hub.resolve(f"{MODEL}:Q8_0", *revision)
        assert again == first | {"used_client": False, "stderr": ""}
    assert "cannot be reached" in hub.resolve(f"{MODEL}:F16")["error"]


@pytest.mark.parametrize("default", ["tiny-Q4_K_M.gguf", PARTS[0]])
def test_a_model_that_is_only_gguf_has_a_default_type(hub, default):
    hub.files = {name: name for name in ("config.json", "tiny-F16.gguf", *PARTS, default)}
    hub.resolve(f"{MODEL}:F16")
    path = hub.resolve(MODEL)["folder"]
    assert Path(path).read_text() == default
    hub.stop()
    assert hub.resolve(MODEL)["folder"] == path


def test_a_gguf_model_that_cannot_be_had_is_refused_before_any_download(hub):
    hub.files = dict(GGUFS)
    assert "one of F16, Q4_K_M, Q8_0." in hub.resolve(f"{MODEL}:Q4_K")["error"]
    assert "has no revision 'v9'" in hub.resolve(f"{MODEL}:F16", "v9")["error"]
    del hub.files[PARTS[1]]
    assert f"lacks the part {PARTS[1]}" in hub.resolve(f"{MODEL}:Q8_0")["error"]
    hub.gguf = {"architecture": "bloom"}
    assert "'bloom', which is not supported" in hub.resolve(f"{MODEL}:F16")["error"]
    assert not hub.downloads


def test_a_name_that_ends_in_gguf_is_a_hub_id_if_a_type_follows(hub):
    assert "check the spelling" in hub.resolve("acme/tiny.GGUF:Q4_0")["error"]
    assert "does not exist" in hub.resolve("acme/tiny.GGUF")["error"]


def test_a_local_folder_gives_its_one_gguf_model_or_the_type_asked_for(tmp_path):
    for name in ("tiny-Q4_0.gguf", "mmproj-F16.gguf", "config.json"):
        (tmp_path / name).write_text("{}")
    assert resolve_model(str(tmp_path)) == tmp_path / "tiny-Q4_0.gguf"
    (tmp_path / "tiny-F16.gguf").touch()
    assert resolve_model(f"{tmp_path}:f16") == tmp_path / "tiny-F16.gguf"
    (tmp_path / "model.safetensors").touch()
    assert resolve_model(str(tmp_path)) == tmp_path


def test_a_local_folder_is_checked_and_used(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").touch()
    checked = []
    assert resolve_model(str(tmp_path), check=checked.append) == tmp_path
    assert checked == [tmp_path]


@pytest.mark.parametrize(
    ("files", "name", "reason"),
    [
        ([], "nowhere", "does not exist"),
        ([], "x" * 5000, "cannot be opened"),
        (["model.safetensors"], "", "has no config.json"),
        (["config.json", "pytorch_model.bin"], "", "whose weights are safetensors"),
        (["config.json"], "config.json", "is a file"),
        ([], "tiny.gguf", "The file .* does not exist"),
        (["tiny.gguf"], "tiny.gguf:Q4_0", "is a file, and so of one type"),
        (["a-Q4_0.gguf", "a-Q8_0.gguf"], "", "several GGUF models: .* one of Q4_0, Q8_0"),
    ],
    ids=range(8),
)
def test_a_bad_path_is_refused(tmp_path, files, name, reason):
    for file in files:
        (tmp_path / file).write_text("{}")
    with pytest.raises(ModelError, match=reason):
        resolve_model(str(tmp_path / name))
