"""The table's rows: a small model of each family that Stretto serves, and what it is asked."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tests.composition.calls import Asker, chat, complete, embed, score, transcribe
from tests.composition.folders import build_listener, build_seer, build_writer
from tests.composition.jobs import IMAGES, SPEECH, Errands
from tests.support.diffusion import build_stable_diffusion, build_unconditional, build_xl
from tests.support.encoders import build_encoder
from tests.support.image_chats import build_chat_model
from tests.support.retrievers import EMBEDDERS, build_retriever
from tests.support.voices import real_voice


@dataclass(frozen=True)
class Model:
    """Several variants may share a row, whose cells then hold for each."""

    row: str
    name: str
    build: Callable[[Path], Path]
    ask: Asker | Errands


def _writers(row: str, *families: str) -> list[Model]:
    return [Model(row, f, partial(build_writer, family=f), complete) for f in families]


def _seer(row: str, family: str, like: str | None = None) -> Model:
    def build(path):
        return build_seer(path, like, family) if like else build_chat_model(path, family)

    return Model(f"{row}, with a picture", f"{family} with pictures", build, chat)


def _retrievers(row: str, *names: str) -> list[Model]:
    ask = embed if names[0] in EMBEDDERS else score
    return [Model(row, n, partial(build_retriever, name=n), ask) for n in names]


def _encoder(row: str, name: str, ask: Asker) -> Model:
    return Model(row, name, partial(build_encoder, architecture=name), ask)


WRITERS = [
    *_writers("Llama", "llama"),
    *_writers("Mistral", "mistral"),
    *_writers("SmolLM3", "smollm3"),
    *_writers("Qwen2", "qwen2"),
    *_writers("Qwen3", "qwen3"),
    *_writers("Qwen3 MoE", "qwen3_moe"),
    *_writers("Qwen3.5", "qwen3_5"),
    *_writers("Qwen3.5 MoE", "qwen3_5_moe"),
    *_writers("Gemma 3", "gemma3"),
    *_writers("Gemma 4", "gemma4"),
    *_writers("Gemma 4 MoE", "gemma4_moe"),
    *_writers("gpt-oss", "gpt_oss"),
    *_writers("LFM2", "lfm2"),
    *_writers("Phi-3", "phi3"),
    *_writers("GPT-2", "gpt2"),
    *_writers("Mamba", "mamba"),
    *_writers("Mamba-2", "mamba2"),
    *_writers("Granite 4", "granite_dense"),
    *_writers("Granite 4 MoE", "granite"),
    *_writers("T5", "t5", "flan_t5"),
    _seer("Idefics3", "idefics3"),
    _seer("SmolVLM", "smolvlm", like="idefics3"),
    _seer("Qwen3-VL", "qwen3_vl"),
    _seer("Qwen3.5", "qwen3_5"),
    _seer("Qwen3.5 MoE", "qwen3_5_moe", like="qwen3_5"),
    _seer("Gemma 3", "gemma3"),
    _seer("Gemma 4", "gemma4"),
    _seer("Gemma 4 MoE", "gemma4_moe"),
]
WHISPER = [Model("Whisper", "whisper", build_listener, transcribe)]
POOLING_DECODERS = [
    *_retrievers("Qwen3-Embedding", "Qwen3-Embedding"),
    *_retrievers("Qwen3-Reranker", "Qwen3-Reranker", "Qwen3-Reranker-8B"),
    *_retrievers("Qwen3 cross-encoder", "Qwen3-Reranker-seq-cls"),
]
ENCODERS = [
    *_retrievers("BERT embedder", "bge"),
    _encoder("BERT cross-encoder", "BertForSequenceClassification", score),
    _encoder("XLM-RoBERTa embedder", "XLMRobertaModel", embed),
    _encoder("XLM-RoBERTa cross-encoder", "XLMRobertaForSequenceClassification", score),
    *_retrievers("ModernBERT embedder", "gte-modernbert"),
    *_retrievers("ModernBERT cross-encoder", "gte-reranker", "biased-reranker"),
    *_retrievers("nomic-embed", "nomic-embed-text"),
    *_retrievers("EmbeddingGemma", "embeddinggemma"),
]
VOICES = [Model("Piper", "piper", lambda path: real_voice(), SPEECH)]
DRIVEN_PAINTERS = [
    Model("DDPM and DDIM", "ddpm", partial(build_unconditional, kind="DDPMPipeline"), IMAGES),
    Model("DDPM and DDIM", "ddim", build_unconditional, IMAGES),
    Model("Stable Diffusion", "stable diffusion", build_stable_diffusion, IMAGES),
]
OTHER_PAINTERS = [Model("SDXL and other pipelines", "sdxl", build_xl, IMAGES)]

GENERATORS = WRITERS + WHISPER
POOLERS = POOLING_DECODERS + ENCODERS
PAINTERS = DRIVEN_PAINTERS + OTHER_PAINTERS
WITH_TOKENS = GENERATORS + POOLERS
WITH_JOBS = VOICES + PAINTERS
MODELS = WITH_TOKENS + WITH_JOBS

WITH_EXPERTS = [model for model in WRITERS if "MoE" in model.row or model.row == "gpt-oss"]
WITH_CLASSIFIERS = [model for model in POOLERS if model.row.endswith("cross-encoder")]
