"""`stretto run`."""

import logging
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from stretto.cli.chat import converse
from stretto.cli.flags import MODEL_HELP, engine_command
from stretto.config import EngineConfig
from stretto.errors import ConfigError
from stretto.params import SamplingParams
from stretto.text.files import decode_file


@engine_command(log_level=logging.WARNING)
def run(
    config: EngineConfig,
    model: Annotated[
        str, Argument(metavar="MODEL", help=f"{MODEL_HELP} Or a pipeline's .toml file.")
    ],
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="By default, standard input.")
    ] = None,
    system: Annotated[str | None, Option(help="The chat's system message.")] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt, with no chat template.")
    ] = False,
    image: Annotated[
        list[str] | None, Option(help="An image to ask about. Repeat it for more.", metavar="FILE")
    ] = None,
    detail: Annotated[
        Literal["auto", "low", "high"], Option(help="With low, images take fewer tokens.")
    ] = "auto",
    audio: Annotated[
        Path | None, Option(help="A recording, for Whisper or a pipeline.", metavar="FILE")
    ] = None,
    language: Annotated[
        str | None, Option(help="The recording's language, such as en. By default, detected.")
    ] = None,
    max_tokens: Annotated[int | None, Option(help="The most tokens in an answer.")] = None,
    temperature: Annotated[float | None, Option(help="0 always takes the likeliest token.")] = None,
    top_k: Annotated[int | None, Option(help="Draw from this many likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Draw from this share of the probability.")] = None,
    min_p: Annotated[float | None, Option(help="Drop tokens under this share of the best.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="Above 1 discourages repeats.")] = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same answer.")] = None,
    stop: Annotated[list[str] | None, Option(help="End at this text. Repeat it for more.")] = None,
    output: Annotated[
        list[Path] | None,
        Option("--output", "-o", help="Write the sound or image here.", metavar="FILE"),
    ] = None,
    param: Annotated[
        list[str] | None,
        Option(help="One of a stage's params. Repeat it for more.", metavar="[STAGE.]KEY=VALUE"),
    ] = None,
) -> None:
    """Answer one prompt, chat in the terminal, transcribe a recording, or run a pipeline once.

    A sampling flag that is left out takes its value from the model's generation config.
    """
    sampling: dict[str, Any] = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
        "stop": stop,
    }
    params = SamplingParams(**sampling)
    if output or param or model.lower().endswith(".toml") or _is_voice(model):
        if raw:
            raise ConfigError("--raw is for a text model by itself. Leave it out.")
        from stretto.cli.chain import run_once

        flags = sampling | {"language": language, "detail": None if detail == "auto" else detail}
        run_once(
            config,
            prompt,
            lambda: None if sys.stdin and sys.stdin.isatty() else _read_standard_input(),
            audio=audio,
            images=image or (),
            system=system,
            flags={key: value for key, value in flags.items() if value is not None},
            assignments=param or (),
            files=output or (),
        )
        return
    if audio is not None:
        samples_otherwise = params != SamplingParams(temperature=temperature, seed=seed)
        if image or raw or system is not None or detail != "auto" or samples_otherwise:
            raise ConfigError(
                "--audio takes a PROMPT, --language, --temperature and --seed. Leave out the "
                "other flags for images, chats and sampling."
            )
        from stretto.cli.transcribe import transcribe_file

        transcribe_file(config, audio, prompt, language, temperature=temperature, seed=seed)
        return
    if language is not None:
        raise ConfigError("--language is that of a recording. Give --audio, or leave it out.")
    if raw and system is not None:
        raise ConfigError("--raw has no chat to put --system in. Leave one of them out.")
    if prompt is None and (raw or sys.stdin is None or not sys.stdin.isatty()):
        prompt = _read_standard_input()
    if prompt is not None and not prompt.strip():
        raise ConfigError(
            "There is nothing to answer. Give a PROMPT, pipe one in, or run this in a terminal "
            "to chat. For an image model, give --output FILE.png."
        )
    converse(config, prompt, params, system=system, raw=raw, image_names=image or (), detail=detail)


def _is_voice(model: str) -> bool:
    from stretto.loading.voice import is_voice

    return is_voice(model)


def _read_standard_input() -> str:
    data = sys.stdin.buffer.read() if sys.stdin else b""
    return decode_file(data, errors="replace").removesuffix("\n")
