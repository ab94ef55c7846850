"""Transcribes on an engine in this process."""

from collections.abc import Sequence
from typing import Any

from stretto.front.local_engine import LocalEngine
from stretto.front.speech.options import SpeechOptions
from stretto.front.speech.reader import Reader
from stretto.front.speech.transcriber import Transcriber
from stretto.media.recording import Recording
from stretto.outputs import Transcription


def transcribe(
    engine: LocalEngine, sources: Sequence[object], *, lora_request: object = None, **options: Any
) -> list[Transcription]:
    """Checks every recording's header before it computes anything."""
    intake = engine.intake
    reader = Reader(intake, SpeechOptions(**options), intake.adapters.find(lora_request))
    transcribers = [
        Transcriber(reader, Recording(source, f"audio[{index}]" if len(sources) > 1 else "audio"))
        for index, source in enumerate(sources)
    ]
    for _ in engine.follow([transcriber.rounds() for transcriber in transcribers]):
        pass
    return [transcriber.result() for transcriber in transcribers]
