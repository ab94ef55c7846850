"""Builds the byte-level BPE that GGUF calls `gpt2`."""

import logging

import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers

from stretto.text.gguf.fields import Fields
from stretto.text.gguf.splits import SPLITS, Split
from stretto.text.gguf.vocabulary import Vocabulary

logger = logging.getLogger("stretto")


def read_split(fields: Fields) -> Split:
    name = fields.value("pre", str, "")
    if not name:
        logger.warning(
            "%s does not say how to split a text into words, so its tokens may not be those that "
            "the model was trained on. Use a newer conversion.",
            fields.path,
        )
        name = "default"
    if name not in SPLITS:
        raise fields.error(
            "pre",
            f"is {name!r:.60}, a pre-tokenizer that Stretto does not have",
            "run the model from its safetensors folder",
        )
    return SPLITS[name]


def build_byte_level(fields: Fields, vocabulary: Vocabulary, split: Split) -> tokenizers.Tokenizer:
    merges = read_merges(fields, vocabulary)
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary.ids, merges, ignore_merges=split.keeps_known_words)
    )
    steps: list[pre_tokenizers.PreTokenizer] = [
        pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns
    ]
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    # A byte that has no token is dropped, and nothing merges across the place where it was.
    if absent := sorted(set(pre_tokenizers.ByteLevel.alphabet()).difference(vocabulary.ids)):
        characters = "".join(rf"\x{{{ord(character):X}}}" for character in absent)
        steps.append(pre_tokenizers.Split(Regex(f"[{characters}]"), "removed"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()
    return backend


def read_merges(fields: Fields, vocabulary: Vocabulary) -> list[tuple[str, str]]:
    tokens, ids, merges = vocabulary.tokens, vocabulary.ids, []
    for merge in dict.fromkeys(fields.values("merges", str)):  # a repeat keeps its first rank
        left, _, right = merge.partition(" ")
        if left in ids and right in ids:  # any other can never apply
            if left + right not in ids:
                raise fields.error("merges", f"has {merge!r:.60}, which makes no token")
            merges.append((tokens[ids[left]], tokens[ids[right]]))  # shared, to save memory
    return merges
