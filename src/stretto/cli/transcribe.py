"""`stretto run --audio`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path

from stretto.cli.flags import only_adapter
from stretto.cli.terminal import show
from stretto.config import EngineConfig


def transcribe_file(
    config: EngineConfig,
    audio: Path,
    prompt: str | None,
    language: str | None,
    *,
    temperature: float | None = None,
    seed: int | None = None,
) -> None:
    """Prints the text as it is settled. An `audio` of `-` is standard input."""
    from stretto.front.local_engine import LocalEngine
    from stretto.front.speech.options import SpeechOptions
    from stretto.front.speech.reader import Reader
    from stretto.front.speech.transcriber import Transcriber
    from stretto.media.recording import Recording

    adapter = only_adapter(config)
    recording = Recording(sys.stdin.buffer if str(audio) == "-" else audio, "--audio")
    engine = LocalEngine.load(config)
    options = SpeechOptions(
        language=language, prompt=prompt, temperature=temperature or 0, seed=seed
    )
    reader = Reader(engine.intake, options, engine.intake.adapters.find(adapter))
    transcriber = Transcriber(reader, recording)
    shown, done_s = 0, 0.0
    with (
        _progress_bar(recording.duration_s) as report,
        closing(engine.follow([transcriber.rounds()])) as steps,
    ):
        for _ in steps:
            if transcriber.done_s > done_s:
                passages, done_s = transcriber.passages[shown:], transcriber.done_s
                shown += len(passages)
                report(done_s, "".join(passage.text for passage in passages))


@contextmanager
def _progress_bar(total_s: float | None) -> Iterator[Callable[[float, str], None]]:
    """Gives a function of the seconds done and the new text. Only a terminal gets the bar."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    has_bar = sys.stderr.isatty()
    # The bar redraws the line that the cursor is on, so text beside it must end its own.
    by_line = has_bar and sys.stdout.isatty()
    bar = Progress(
        *("{task.description}", BarColumn(), TaskProgressColumn(), TimeRemainingColumn()),
        console=Console(stderr=True),
        auto_refresh=False,  # its thread would take from the model's cores
        transient=True,
        redirect_stdout=False,
        disable=not has_bar,
    )
    task = bar.add_task(_clock(0), total=total_s)

    def report(done_s: float, text: str) -> None:
        if text and by_line:
            bar.stop()
            show(text.lstrip() + "\n")
            bar.start()
        else:
            show(text)
        bar.update(task, completed=done_s, description=_clock(done_s), refresh=True)

    bar.start()
    try:
        yield report
    finally:
        if has_bar:
            bar.stop()
        if not by_line:
            show("\n")


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
