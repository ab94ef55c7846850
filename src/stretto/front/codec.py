"""The parts of a model that the front holds: its tokenizer, chat template and defaults."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from stretto.config import EngineConfig
from stretto.front.prompts import ChatPrompt, EncodedPrompt, RawPrompt
from stretto.loading.folder import GenerationDefaults
from stretto.loading.source import open_source
from stretto.text.chat import ChatTemplate
from stretto.text.source import open_text
from stretto.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Codec:
    """Needs no weights, so it can be loaded while the worker loads those."""

    path: Path  # as `resolve_model` gave it
    tokenizer: Tokenizer
    template: ChatTemplate
    defaults: GenerationDefaults
    end_token_ids: frozenset[int]  # the config's, the generation config's and the tokenizer's
    digest: str  # of all that decides a request's tokens and defaults

    @classmethod
    def load(cls, path: Path, config: EngineConfig) -> Self:
        model = open_source(path)
        text = open_text(path, model.vocabulary())
        tokenizer = text.tokenizer()
        template = ChatTemplate.load(
            text, tokenizer, config.chat_template, config.trust_control_tokens
        )
        defaults = model.generation_defaults()
        end_token_ids = frozenset({*defaults.end_token_ids, *tokenizer.end_token_ids})
        facts = (
            template.sources,
            config.trust_control_tokens,
            tokenizer.named_tokens,
            defaults,
            sorted(end_token_ids),
        )
        digest = hashlib.sha256(text.digest() + ascii(facts).encode())
        return cls(path, tokenizer, template, defaults, end_token_ids, digest.hexdigest())

    def encode(self, prompt: RawPrompt | ChatPrompt) -> EncodedPrompt:
        if isinstance(prompt, ChatPrompt):
            return self._encode_chat(prompt)
        if isinstance(prompt.content, str):
            token_ids = self.tokenizer.encode(prompt.content, prompt.add_special_tokens)
            return EncodedPrompt(token_ids, prompt.content, is_continued=True)
        return EncodedPrompt(prompt.content, None, is_continued=True)

    def _encode_chat(self, chat: ChatPrompt) -> EncodedPrompt:
        text, token_ids = self.template.encode(
            chat.messages,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            chat_template_kwargs=chat.chat_template_kwargs,
        )
        return EncodedPrompt(token_ids, text, is_continued=chat.continue_final_message)
