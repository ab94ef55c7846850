"""How each family of byte-level BPE splits a text into words, by `tokenizer.ggml.pre`.

A file holds only the name. Where llama.cpp's pattern for it differs from the one in the model's
tokenizer.json, this is llama.cpp's.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Split:
    patterns: tuple[str, ...]  # each cuts the pieces of the one before, around its matches
    keeps_known_words: bool = False  # a word that is a token is not built up by merges
    adds_bos: bool = False  # unless the file says


_SPACES = r"\s+(?!\S)|\s+"
_LINES = rf"\s*[\r\n]+|{_SPACES}"
_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_DIGIT, _DIGITS, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}", "[0-9]{3}"
_GPT2 = rf"'(?:[stmd]|re|ve|ll)| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"

# llama.cpp tells the cases apart only in ASCII: any other letter counts as both.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORD = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"

_DEEPSEEK_CJK = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}&&\S]+"
_DEEPSEEK_LETTERS = (  # the cased letters, less some scripts and the mathematical ones
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8F}\x{2D00}-\x{2D2F}"
    r"\x{A790}-\x{A7FF}\x{AB30}-\x{AB6F}\x{10570}-\x{105BF}\x{10D00}-\x{10DFF}\x{16E40}-\x{1DFFF}]]"
)


def _gpt4(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_LINES}"


def _cased(digits: str, suffix: str = "") -> str:
    return rf"(?:{_CASED_WORD}){suffix}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_LINES}"


_FAMILIES = {
    "default": Split((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", _THREE_DIGITS)),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum": Split(
        (_GPT2,)
    ),
    "modern-bert": Split((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Split((_DIGIT, _GPT2)),
    "falcon": Split((r"[\p{P}$+<=>^~|`]+", _GPT2, _THREE_DIGITS)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": Split(
        (_gpt4(_DIGITS),), keeps_known_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Split((_gpt4(_DIGITS),)),
    "glm4 glm5": Split((_gpt4(_DIGITS),), keeps_known_words=True),
    "minicpm5": Split((_DIGITS, _gpt4(r"\p{N}+")), keeps_known_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan solar-open grok-2": Split(
        (_gpt4(_DIGIT),)
    ),
    "f2llmv2 domyn-edge": Split((_gpt4(_DIGIT),)),
    "qwen35": Split((_gpt4(_DIGIT, letters=r"\p{L}\p{M}"),)),
    "seed-coder": Split(
        (rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_DIGIT}| ?[^\s\p{{L}}\p{{N}}]+|{_LINES}",)
    ),
    "tekken pixtral": Split((_cased(_DIGIT),), keeps_known_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2 talkie": Split((_cased(_DIGITS, f"(?:{_CONTRACTION})?"),)),
    "bloom poro-chat gpt3-finnish": Split((r" ?[^(\s|.,!?…。，、।۔،)]+",)),
    "viking": Split((r" ?[^(\s|.,!?…。，、।۔،)]+", _DIGIT)),
    "deepseek-coder": Split((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
    "deepseek-llm": Split(
        (
            r"[\r\n]",
            rf"\s?{_DEEPSEEK_LETTERS}+",
            r"\s?[!-/:-~！-／：-～‘-‟、。]+",
            r"\s+\z",
            _DEEPSEEK_CJK,
            r"\p{N}+",
        )
    ),
    "deepseek-v3 hunyuan-dense joyai-llm": Split(
        (
            _DIGITS,
            r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_LINES}",
        )
    ),
}
SPLITS = {name: split for names, split in _FAMILIES.items() for name in names.split()}
