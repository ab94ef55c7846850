"""Refuses work that the loaded model is not made for, and says what it is made for."""

from stretto.errors import RequestError
from stretto.models.model import Task
from stretto.stages.stage import StageInfo

_USES: dict[Task, tuple[str, str]] = {  # what it is called, and how to ask for it
    "generate": (
        "generate text",
        "/v1/chat/completions, /v1/completions, LLM.chat or LLM.generate",
    ),
    "transcribe": (
        "transcribe speech",
        "/v1/audio/transcriptions, LLM.transcribe or `stretto run MODEL --audio FILE`",
    ),
    "embed": ("embed text", "/v1/embeddings (of `stretto serve`) or LLM.embed"),
    "score": ("score documents", "/v1/rerank (of `stretto serve`) or LLM.score"),
}


def require_task(info: StageInfo, task: Task) -> None:
    if task not in info.tasks:
        uses = "".join(" It can {}: use {}.".format(*_USES[own]) for own in info.tasks)
        raise RequestError(f"This model cannot {_USES[task][0]}.{uses}", "model")
