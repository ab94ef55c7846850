"""Gives the suite's small models what the front needs to take text, pictures and sound."""

import json
import string
from dataclasses import replace
from itertools import islice, product
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.encoders import edit_json, write_json
from tests.support.image_chats import build_chat_model
from tests.support.models import FAMILIES, VOCAB_SIZE, build_model
from tests.support.speech import RULES, build_whisper
from tests.support.vision import build_vision_model, varied

_CHARACTERS = ["Ġ", "Ċ", *string.ascii_letters, *string.digits, *string.punctuation]
_WHISPERS_CONTROLS = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe"]
_WHISPERS_CONTROLS += ["startoflm", "startofprev", "nospeech", "notimestamps"]


def build_writer(folder: Path, family: str) -> Path:
    ends = ["<pad>", "<s>", "</s>"]  # the families' configs have their end token among these ids
    _write_tokenizer(folder, ends, VOCAB_SIZE, ends)
    return build_model(folder, FAMILIES[family])


def build_seer(folder: Path, like: str, model_type: str) -> Path:
    """A model of another type, with the tower and the chats of one of `VISION_FAMILIES`."""
    config = json.loads((build_chat_model(folder, like) / "config.json").read_text())
    text = {key: config["text_config"][key] for key in ("vocab_size", "eos_token_id")}
    text |= FAMILIES[model_type].settings if model_type in FAMILIES else {}
    recipe = varied(like, text, image_token_id=config["image_token_id"])
    return build_vision_model(folder, replace(recipe, model_type=model_type))


def build_listener(folder: Path) -> Path:
    _write_tokenizer(folder, [], RULES.end_id, [f"<|{name}|>" for name in _WHISPERS_CONTROLS])
    edit_json(build_whisper(folder) / "generation_config.json", is_multilingual=True)
    return folder


def _write_tokenizer(folder: Path, first: list[str], size: int, controls: list[str]) -> None:
    """After `first` come ASCII's characters, pairs of letters up to `size`, and new controls."""
    pieces = [*first, *_CHARACTERS]
    merges = list(islice(product("etaoinshrdlu", repeat=2), size - len(pieces)))
    pieces += map("".join, merges)
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(controls)
    tokenizer.save(str(folder / "tokenizer.json"))
    end = controls[-1 if first else 0]
    write_json(folder / "tokenizer_config.json", {"eos_token": end})
