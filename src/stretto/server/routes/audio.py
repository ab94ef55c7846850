"""/v1/audio/transcriptions and /v1/audio/translations."""

from contextlib import suppress
from typing import IO, Literal, cast, get_args

import msgspec
from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request
from starlette.responses import Response

from stretto.errors import RequestError
from stretto.front.rounds import Rounds
from stretto.front.speech.options import SpeechOptions
from stretto.front.speech.reader import Reader
from stretto.front.speech.transcriber import Transcriber
from stretto.media.recording import MAX_BYTES, Recording
from stretto.server.core.exchange import Exchange
from stretto.server.media.transcript import Format, TranscriptReply
from stretto.server.reading.fields import Fields, read_body
from stretto.server.reading.forms import read_form
from stretto.server.reading.unsupported import Refusals, refuse_listed, unsupported
from stretto.server.router import Router
from stretto.server.sending.delivery import Delivery

router = Router()

_TEXT_FIELDS = ("model", "language", "prompt", "cache_salt", "request_id", "structured_outputs")
_FLAG_FIELDS = ("stream", "use_beam_search")
_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_NO_SPEAKERS = "speakers are not told apart"
_ONLY_TEMPERATURE = "a transcript is sampled by temperature alone"
_UNSUPPORTED: Refusals = {
    "timestamp_granularities": ("only segments have timestamps", ("segment",)),
    "include": ("tokens' logprobs are not given, only each segment's mean", ()),
    "chunking_strategy": ("recordings are cut at Whisper's own timestamps", ("auto",)),
    "known_speaker_names": (_NO_SPEAKERS, ()),
    "known_speaker_references": (_NO_SPEAKERS, ()),
    "keywords": ("words to expect go in prompt", ()),
    "hotwords": ("words to expect go in prompt", ()),
    "languages": ("a recording has one language, which goes in language", ()),
    "to_language": ("/v1/audio/translations gives English, and there is no other target", ()),
    "max_completion_tokens": ("a transcript is always whole", ()),
    "use_beam_search": (_ONLY_TEMPERATURE, (False,)),
    "n": (_ONLY_TEMPERATURE, (1,)),
    "top_p": (_ONLY_TEMPERATURE, (1,)),
    "top_k": (_ONLY_TEMPERATURE, (0, -1)),
    "min_p": (_ONLY_TEMPERATURE, (0,)),
    "frequency_penalty": (_ONLY_TEMPERATURE, (0,)),
    "presence_penalty": (_ONLY_TEMPERATURE, (0,)),
    "repetition_penalty": (_ONLY_TEMPERATURE, (1,)),
}


class AudioBody(msgspec.Struct, frozen=True, kw_only=True):
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    response_format: str = "json"
    temperature: float = 0.0
    stream: bool = False
    timestamp_granularities: Literal["segment"] | None = None
    seed: int | None = None
    structured_outputs: str | None = None  # as JSON, since a form has only text
    priority: int = 0
    cache_salt: str | None = None
    request_id: str | None = None


@router.post("/v1/audio/transcriptions")
async def create_transcription(request: Request) -> Response:
    return await _answer(request, "transcribe", "transcription")


@router.post("/v1/audio/translations")
async def create_translation(request: Request) -> Response:
    return await _answer(request, "translate", "translation")


async def _answer(request: Request, task: str, prefix: str) -> Response:
    exchange = Exchange.of(request)
    await exchange.service.catalogue.candidates("transcribe")  # to refuse before a long upload
    form = await read_form(request, MAX_BYTES)
    try:
        body = read_body(_read_fields(form), AudioBody)
        format, file = _read_format(body), _read_file(form)
        client_id = exchange.name(prefix, body)
        model = await exchange.model(body.model, "transcribe")
        engine = model.engine
        options = SpeechOptions(
            language=body.language,
            task=task,
            prompt=body.prompt,
            temperature=body.temperature,
            seed=body.seed,
            structured_outputs=_read_structure(body.structured_outputs),
            priority=body.priority,
            cache_salt=exchange.salt(body.cache_salt),
        )

        def prepare() -> Transcriber:
            reader = Reader(engine.intake, options, model.source())
            return Transcriber(reader, Recording(file, "file"))

        transcriber = await engine.on_thread(prepare)
    except Exception:
        await form.close()
        raise

    def rounds() -> Rounds:
        with file:
            yield from transcriber.rounds()

    submission = await engine.submit_rounds(client_id, rounds(), exchange.follow(engine))
    return Delivery(engine, submission, TranscriptReply(transcriber, task, format), body.stream)


def _read_fields(form: FormData) -> Fields:
    """A form has only text. It names a list's items `name[]`, and an object's `name[member]`."""
    fields: Fields = {}
    for key, text in form.multi_items():
        if not isinstance(text, str) or text in ("", "null", "[]"):
            continue
        name = key.partition("[")[0]
        fields[name] = _read_value(name, text)
        refuse_listed({name: fields[name]}, _UNSUPPORTED)  # now, since a later item replaces it
    return fields


def _read_value(name: str, text: str) -> object:
    """Text that is not of the field's type stays text, to be refused by name."""
    if name in _TEXT_FIELDS:
        return text
    if name in _FLAG_FIELDS:
        return _FLAGS.get(text.lower(), text)
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return text.lower()


def _read_structure(text: str | None) -> object:
    try:
        return None if text is None else msgspec.json.decode(text, type=dict)
    except (ValueError, RecursionError):
        raise RequestError(
            f"structured_outputs is {text!r:.80}. Send it as one field that holds a JSON object, "
            'such as {"choice": ["Yes.", "No."]}.',
            "structured_outputs",
        ) from None


def _read_format(body: AudioBody) -> Format:
    format = body.response_format
    if format not in get_args(Format):
        raise RequestError(
            f"response_format is {format!r:.80}. Use one of {', '.join(get_args(Format))}.",
            "response_format",
        )
    is_timed = format not in ("json", "text")
    if body.stream and is_timed:
        raise RequestError(
            f"response_format is {format!r}, but a stream holds only text. Use json or text, or "
            "set stream to false.",
            "response_format",
        )
    if body.timestamp_granularities and not is_timed:
        raise unsupported(
            "timestamp_granularities", "segment", f"{format} has no timestamps, as verbose_json has"
        )
    return cast(Format, format)


def _read_file(form: FormData) -> IO[bytes]:
    upload = form.get("file")
    if not isinstance(upload, UploadFile):
        raise RequestError(
            "file is required, as an upload with a file name. With curl, send it as "
            "-F file=@talk.mp3.",
            "file",
        )
    return upload.file
