"""`stretto run` for a pipeline, a voice or an image model."""

import logging
import sys
import tomllib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from stretto.cli.flags import only_adapter
from stretto.cli.products import Products
from stretto.cli.terminal import show
from stretto.config import EngineConfig
from stretto.errors import ConfigError, RequestError
from stretto.media.sound_file import recognise
from stretto.outputs import OmniRequestOutput
from stretto.pipeline.file import read_file
from stretto.pipeline.graph import Graph, Stage
from stretto.pipeline.nodes.custom import CustomNode
from stretto.pipeline.nodes.node import UNKNOWN_PARAM
from stretto.pipeline.nodes.registry import tasks_of
from stretto.pipeline.session import Session
from stretto.pipeline.spec import single_stage

logger = logging.getLogger("stretto")


def run_once(
    config: EngineConfig,
    prompt: str | None,
    read_prompt: Callable[[], str | None],
    *,
    audio: Path | None,
    images: Sequence[str],
    system: str | None,
    flags: Mapping[str, Any],
    assignments: Sequence[str],
    files: Sequence[Path],
) -> None:
    """`flags` are those for sampling and the like that were given."""
    products, own = Products(files), [_read_assignment(each) for each in assignments]
    if not logger.isEnabledFor(logging.DEBUG):  # a failure ends the command, with its own line
        logger.addFilter(lambda record: record.levelno < logging.ERROR)
    if config.model.lower().endswith(".toml"):
        config.refuse_one_models_settings()
        spec = read_file(Path(config.model), config)
    else:
        only_adapter(config)
        spec = single_stage(config)
    with closing(Session(spec, config)) as session:
        graph = session.graph
        products.plan(graph)
        if system is not None and graph.answerer is None:
            raise ConfigError(f"{graph.name} has no chat stage for --system. Leave it out.")
        if prompt and audio is None and "audio" in graph.takes and _is_sound_file(prompt):
            raise ConfigError(f"PROMPT is text, but names a sound file. Write --audio {prompt}.")
        if prompt is None and not (audio or images) and "text" in graph.takes:
            prompt = read_prompt()
        request = session.read(
            prompt,
            _by_stage(graph, flags, own),
            sys.stdin.buffer if str(audio) == "-" else audio,
            images or None,
            None,
            {"request_id": "run", "stream": True, "system": system},
        )
        printer = _Printer()
        for output in session.generate(request, None):
            (printer if output.final_output_type == "text" else products).add(output)


class _Printer:
    """Prints one stage's text as it comes, and holds the others' until that one has ended."""

    def __init__(self) -> None:
        self._held: dict[object, str] = defaultdict(str)
        self._ended: set[object] = set()

    def add(self, output: OmniRequestOutput) -> None:
        self._held[output.stage_id] += output.outputs[0].text
        if output.finished:
            self._ended.add(output.stage_id)
        for stage, text in list(self._held.items()):
            show(text + "\n" * (stage in self._ended))
            self._held[stage] = ""
            if stage not in self._ended:
                return
            del self._held[stage]


def _is_sound_file(name: str) -> bool:
    with suppress(OSError, ValueError):  # most prompts cannot even be a file's name
        if Path(name).is_file():
            with Path(name).open("rb") as file:
                return recognise(file, 0) is not None
    return False


def _read_assignment(text: str) -> tuple[str, str, Any]:
    """A value is read as TOML, or else is plain text."""
    name, equals, value = text.partition("=")
    if not equals:
        raise ConfigError(f"--param {text!r} must be KEY=VALUE, or STAGE.KEY=VALUE.")
    stage, _, key = name.strip().rpartition(".")
    try:
        return stage, key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return stage, key, value


def _by_stage(
    graph: Graph, flags: Mapping[str, Any], own: Sequence[tuple[str, str, Any]]
) -> dict[str, dict[str, Any]]:
    params: dict[str, dict[str, Any]] = {name: {} for name in graph.stages}
    for key, value in flags.items():
        if not (names := _stages_for(graph, key)):
            flag = "--" + key.replace("_", "-")
            raise ConfigError(f"{graph.name} has no stage that takes {flag}. Leave it out.")
        for name in names:
            params[name][key] = value
    for stage, key, value in own:
        if not stage and len(params) > 1:
            owners = [f"{name}.{key}" for name in _owners(graph, key, value)]
            if not owners:
                raise ConfigError(f"{graph.name} has no stage with the param {key}. Leave it out.")
            raise ConfigError(f"--param {key} needs its stage, as in {' or '.join(owners)}.")
        params.setdefault(stage or next(iter(params)), {})[key] = value
    return params


def _owners(graph: Graph, key: str, value: Any) -> list[str]:
    """A user's own stage takes any key, so it is named only if its file gives one, or none fits."""
    takers = [stage for stage in graph.stages.values() if _takes(stage, key, value)]
    sure = [s for s in takers if key in s.spec.params or not isinstance(s.node, CustomNode)]
    return [stage.name for stage in sure or takers]


def _takes(stage: Stage, key: str, value: Any) -> bool:
    try:
        stage.node.read_params({key: value})
    except RequestError as error:
        return error.code != UNKNOWN_PARAM
    return True


def _stages_for(graph: Graph, key: str) -> list[str]:
    tasks = {"language": {"transcribe"}, "seed": {"generate", "diffuse"}, "detail": {"generate"}}
    if key not in tasks:
        return [graph.answerer.name] if graph.answerer else []
    stages = graph.stages.values()
    return [stage.name for stage in stages if tasks[key] & {*tasks_of(stage.node.engine)}]
