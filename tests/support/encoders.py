"""Small random encoders with tokenizers, as transformers and sentence-transformers save them."""

import json
import string
from pathlib import Path

import numpy as np

from stretto import LLM
from tests.support.models import randomise

WIDTH = 72
POSITIONS = 160
TEXTS = [
    "a",
    "The cat sat on the mat.",
    "  Paris is the capital of France, and 42 is not.\n",
    "",
    "naïve 猫 🙂",
    "so on and so forth " * 7,
]
_LETTERS = string.ascii_letters + string.digits + ".,:?"
_WORDS = ["the", "cat", "is", "on", "and", "so"]


def write_tokenizer(folder: Path, model_type: str = "bert") -> None:
    """Cased, and mostly a token for each character. Its ids are below 203."""
    from transformers import BertTokenizer, XLMRobertaTokenizer

    if model_type == "xlm-roberta":
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "▁", *_LETTERS]
        vocabulary = [(piece, -1.0) for piece in (*pieces, *(f"▁{word}" for word in _WORDS))]
        tokenizer = XLMRobertaTokenizer(vocab=vocabulary)
    else:
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_LETTERS, *_WORDS]
        pieces += [f"##{letter}" for letter in _LETTERS]
        tokenizer = BertTokenizer({p: i for i, p in enumerate(pieces)}, do_lower_case=False)
    tokenizer.model_max_length = POSITIONS
    tokenizer.save_pretrained(folder)


def build_encoder(folder: Path, architecture: str) -> Path:
    import transformers

    model_class = getattr(transformers, architecture)
    is_bert = model_class.config_class.model_type == "bert"
    config = model_class.config_class(
        vocab_size=203,
        hidden_size=WIDTH,
        intermediate_size=100,
        num_hidden_layers=2,
        num_attention_heads=6,
        max_position_embeddings=POSITIONS + (0 if is_bert else 2),
        type_vocab_size=2 if is_bert else 1,
        layer_norm_eps=1e-3,
        num_labels=1,
    )
    randomise(model_class(config)).save_pretrained(folder)
    write_tokenizer(folder, config.model_type)
    return folder


def save_with_modules(folder: Path, base: Path, *modules, **options) -> Path:
    """Has the installed sentence-transformers save a model, with its modules' weights drawn."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Transformer

    modules = [Transformer(str(base)), *map(randomise, modules)]
    SentenceTransformer(modules=modules, **options).save(str(folder), create_model_card=False)
    return folder


def write_json(path: Path, value) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def edit_json(path: Path, **changes) -> None:
    write_json(path, json.loads(path.read_text()) | changes)


def open_llm(folder, **options) -> LLM:
    return LLM(folder, **{"threads": 1, "cache_memory": "16MiB", "kv_cache_dtype": "f32"} | options)


def embeddings(llm: LLM, texts, **options) -> np.ndarray:
    return np.array([each.outputs.embedding for each in llm.embed(texts, **options)], np.float32)


def scores(llm: LLM, query, documents, **options) -> list[float]:
    return [each.outputs.score for each in llm.score(query, documents, **options)]


def reference_embeddings(folder, texts, **options) -> np.ndarray:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(texts, **options)


def reference_scores(folder, query, documents, **options) -> np.ndarray:
    from sentence_transformers import CrossEncoder

    pairs = [(query, document) for document in documents]
    return CrossEncoder(str(folder), device="cpu", **options).predict(pairs)


def assert_close(actual, expected, atol=1e-4) -> None:
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol)
