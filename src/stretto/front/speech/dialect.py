"""What a Whisper model's files say about how to ask it: its control tokens and its window."""

from dataclasses import dataclass
from typing import Self

import tokenizers

from stretto.errors import ModelError, RequestError
from stretto.front.intake import Intake
from stretto.front.speech.languages import LANGUAGES, language_code
from stretto.front.tasks import require_task
from stretto.loading.folder import read_json, read_optional_json
from stretto.models.settings import Settings
from stretto.models.whisper import read_whisper
from stretto.sampling.timestamps import TimestampRules
from stretto.text.tokenizer import Tokenizer, well_formed

_MULTILINGUAL_VOCAB_SIZE = 51865  # and up: for a model whose files do not say which it is
_LATEST_START = 50  # timestamps: one second


@dataclass(frozen=True)
class Dialect:
    tokenizer: Tokenizer
    mels: int
    positions: int  # of the encoder, and so the timestamps in a window
    rules: TimestampRules
    start_id: int
    context_id: int  # goes before a prompt
    no_speech_id: int
    # By code and by task. A model that knows only English has neither.
    language_ids: dict[str, int]
    task_ids: dict[str, int]

    @classmethod
    def load(cls, intake: Intake) -> Self:
        require_task(intake.info, "transcribe")
        folder, tokenizer = intake.codec.path, intake.codec.tokenizer
        config = read_json(folder / "config.json")
        model = read_whisper(Settings(config), None)
        habits = Settings(config | read_optional_json(folder / "generation_config.json"))

        def find(*names: str) -> int:
            for name in names:
                token_id: int | None = tokenizer.backend.token_to_id(f"<|{name}|>")
                if token_id is not None and token_id + 1 < model.vocab_size:
                    return token_id
            raise ModelError(
                f"The tokenizer in {folder} has no <|{names[0]}|> that fits the model. "
                "Use the tokenizer of the Whisper model that this one was made from."
            )

        listed = habits.given.get("suppress_tokens") or ()
        end_id = find("endoftext")
        suppressed = tuple(t for t in listed if type(t) is int and 0 <= t < end_id)
        languages, tasks = {}, {}
        if habits.flag("is_multilingual", model.vocab_size >= _MULTILINGUAL_VOCAB_SIZE):
            known = (code for code in LANGUAGES if tokenizer.backend.token_to_id(f"<|{code}|>"))
            languages = {code: find(code) for code in known}
            tasks = {task: find(task) for task in ("transcribe", "translate")}
        return cls(
            tokenizer,
            model.mels,
            model.encoder.positions,
            TimestampRules(end_id, find("notimestamps") + 1, _LATEST_START, suppressed),
            find("startoftranscript"),
            find("startofprev"),
            find("nospeech", "nocaptions"),
            languages,
            tasks,
        )

    def language(self, given: str | None) -> str | None:
        """Its code, or `None` if it must be detected."""
        if not given or given.lower() == "auto":
            return None if self.language_ids else "en"
        known = self.language_ids or ["en"]
        if (code := language_code(given)) not in known:
            raise RequestError(
                f"language is {given!r:.80}, which this model does not know. Leave it out, or use "
                f"one of: {', '.join(known)}.",
                "language",
            )
        return code

    def context(self, prompt: str | None, most_tokens: int) -> list[int]:
        """The end of a user's prompt. Whatever it holds stays text."""
        if not (prompt and prompt.strip()) or most_tokens < 2:
            return []
        plain = tokenizers.Tokenizer(self.tokenizer.backend.model)  # it has no control tokens
        plain.pre_tokenizer = self.tokenizer.backend.pre_tokenizer
        (encoding,) = plain.encode_batch_fast([" " + well_formed(prompt.strip())])
        return [self.context_id, *encoding.ids[1 - most_tokens :]]

    def opening(self, language: str, task: str) -> list[int]:
        if not self.language_ids:
            return [self.start_id]
        return [self.start_id, self.language_ids[language], self.task_ids[task]]

    @property
    def no_timestamps_id(self) -> int:
        return self.rules.first_id - 1

    def text(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode(t for t in token_ids if t < self.rules.end_id)
