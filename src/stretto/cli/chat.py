"""`stretto run` for a text model: one answer, or a chat in the terminal."""

import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING

from stretto.cli.attachments import Attachment, attach, read_typed_path
from stretto.cli.flags import only_adapter
from stretto.cli.terminal import note, show
from stretto.config import EngineConfig
from stretto.errors import EngineError, RequestError
from stretto.front.prompts import ChatPrompt, Message, RawPrompt
from stretto.params import SamplingParams

if TYPE_CHECKING:
    from stretto.front.local_engine import LocalEngine
    from stretto.text.parts import Detail

logger = logging.getLogger("stretto")


def converse(
    config: EngineConfig,
    prompt: str | None,
    params: SamplingParams,
    *,
    system: str | None,
    raw: bool,
    image_names: Sequence[str],
    detail: "Detail",
) -> None:
    """With no `prompt`, it reads questions until its input ends."""
    adapter = only_adapter(config)
    read_image = partial(attach, config, detail)
    images = [read_image(name) for name in image_names]

    from stretto.front.local_engine import LocalEngine
    from stretto.front.tasks import require_task

    engine = LocalEngine.load(config)
    require_task(engine.intake.info, "generate")
    if images and engine.intake.codec.vision is None:
        engine.intake.codec.refuse_images("--image")
    answer = partial(_answer, engine, params, adapter)
    raw = raw or (system is None and engine.intake.codec.template.is_absent)
    history: list[Message] = [] if system is None else [{"role": "system", "content": system}]
    if prompt is None:
        _chat(answer, history, raw, images, read_image)
    elif raw:
        answer(RawPrompt(prompt, images=images))
    else:
        answer(ChatPrompt([*history, _question(prompt, images)]))


def _question(text: str, images: list[Attachment]) -> Message:
    return {"role": "user", "content": [*images, text]}


def _chat(
    answer: Callable[[RawPrompt | ChatPrompt], str],
    opening: list[Message],
    raw: bool,
    first_images: list[Attachment],
    read_image: Callable[[str], Attachment],
) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` line editing and a history)

    if raw:
        note("This model has no chat template, so each line is a prompt by itself.")
    note("Ctrl-C stops an answer, /image FILE shows an image, /clear starts afresh, Ctrl-D leaves.")
    history, images = opening, first_images  # the images wait for the next question
    while (line := _ask()) is not None:
        command, _, argument = line.strip().partition(" ")
        if line.strip() == "/clear":
            history, images = opening, first_images
        elif command == "/image":
            try:
                images = [*images, read_image(read_typed_path(argument))]
            except RequestError as error:
                note(str(error))
        elif command:
            turn = [*history, _question(line, images)]
            try:
                reply = answer(RawPrompt(line, images=images) if raw else ChatPrompt(turn))
            except KeyboardInterrupt:
                note("Stopped. That turn is left out of the chat.")
            except RequestError as error:
                if error.code != "context_length_exceeded" and not images:
                    raise
                note(f"{error} That turn is left out of the chat. /clear starts afresh.")
                images = []
            else:
                history, images = [*turn, {"role": "assistant", "content": reply}], []


def _ask() -> str | None:
    try:
        if sys.stdout.isatty():
            return input("> ")
        print("> ", end="", file=sys.stderr, flush=True)  # a file gets only the answers
        return input()
    except (EOFError, KeyboardInterrupt):
        note("")
        return None


def _answer(
    engine: "LocalEngine",
    params: SamplingParams,
    adapter: str | None,
    prompt: RawPrompt | ChatPrompt,
) -> str:
    request = engine.intake.open(
        "run", prompt, params, adapter=engine.intake.adapters.find(adapter)
    )
    is_thinking = False
    try:
        with closing(engine.steps([request])) as steps:
            for _ in steps:
                for piece in request.take():
                    if piece.reasoning:  # a file gets only the answer
                        show(piece.reasoning, sys.stderr)
                    if is_thinking and piece.text:
                        note("\n")
                    is_thinking = not piece.text and (is_thinking or bool(piece.reasoning))
                    show(piece.text)
    finally:
        show("\n")
    if request.record.error is not None:
        raise EngineError(request.record.error)
    (choice,) = request.record.choices
    if choice.finish_reason == "length" and len(choice.token_ids) != params.max_tokens:
        logger.warning("The answer was cut short, because the model's context is full.")
    return choice.text
