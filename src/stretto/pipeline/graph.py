"""A pipeline with its models loaded, and each edge's types checked against both of its ends."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stretto.errors import RequestError
from stretto.media.values import ValueType
from stretto.pipeline.leg import Edge
from stretto.pipeline.nodes.generate import GenerateNode
from stretto.pipeline.nodes.node import Node
from stretto.pipeline.nodes.registry import make_node
from stretto.pipeline.spec import REQUEST, EdgeSpec, PipelineSpec, StageSpec
from stretto.stages.registry import blaming
from stretto.startup import Engine

_REQUEST_TYPES: tuple[ValueType, ...] = ("text", "tokens", "audio", "image")


@dataclass(frozen=True)
class Stage:
    spec: StageSpec
    node: Node[Any]
    edges: list[Edge]

    @property
    def name(self) -> str:
        return self.spec.name


class Graph:
    def __init__(self, spec: PipelineSpec, engines: Sequence[Engine]) -> None:
        """Takes an engine for each stage. Raises a `ConfigError` that names the key at fault."""
        self.name = spec.name
        self.stages: dict[str, Stage] = {}  # each after those that it reads
        for stage, engine in zip(spec.stages, engines, strict=True):
            with blaming(stage.model.origin):
                node = make_node(engine)
            node.adapter = next(iter(stage.model.config.lora), None)
            _check_settings(stage, node)
            edges = [e for each in stage.inputs for e in self._connect(each, stage, node)]
            _check_edges(stage, edges)
            self.stages[stage.name] = Stage(stage, node, edges)

    @property
    def finals(self) -> list[Stage]:
        return [stage for stage in self.stages.values() if stage.spec.final]

    @property
    def answerer(self) -> Stage | None:
        """The stage that a chat's sampling fields and system message are for."""
        writers = [s for s in self.stages.values() if isinstance(s.node, GenerateNode)]
        return max(reversed(writers), key=lambda stage: stage.spec.remember, default=None)

    @property
    def remembers(self) -> bool:
        return any(stage.spec.remember for stage in self.stages.values())

    @property
    def takes(self) -> list[ValueType]:
        edges = (edge for stage in self.stages.values() for edge in stage.edges)
        return list(dict.fromkeys(edge.sends for edge in edges if edge.source == REQUEST))

    def needed_by(self, finals: Collection[str]) -> list[Stage]:
        needed = set(finals)
        for stage in reversed(self.stages.values()):
            if stage.name in needed:
                needed.update(edge.source for edge in stage.edges)
        return [stage for stage in self.stages.values() if stage.name in needed]

    def _connect(self, spec: EdgeSpec, stage: StageSpec, node: Node[Any]) -> Iterator[Edge]:
        """The request by itself stands for each of its types that the stage takes."""
        if spec.stream and not (node.takes_pieces and len(stage.inputs) == 1):
            why = "has several inputs" if node.takes_pieces else "needs its input whole"
            raise (spec.place / "stream").refuse(f"{stage.name} {why}. Leave it out.")
        if spec.source == REQUEST and spec.sends is None:
            if spec.transform is not None:
                raise spec.place.refuse(f"say what to transform, such as {REQUEST}.text.")
            kinds = [kind for kind in _REQUEST_TYPES if kind in node.takes]
            if node.takes and not kinds:
                raise spec.place.refuse(_mismatch("a request", _REQUEST_TYPES, stage, node))
            yield from (Edge(f"{REQUEST}.{k}", REQUEST, k, k, False, None) for k in kinds)
            return
        source = self.stages.get(spec.source)
        offered = source.node.gives if source else _REQUEST_TYPES
        if (sends := spec.sends or offered[0]) not in offered:
            raise spec.place.refuse(f"{spec.source} gives {_either(offered)}, and no {sends}.")
        if (gives := spec.gives or sends) not in node.takes:
            giver = "its transform" if spec.gives else spec.source
            raise spec.place.refuse(_mismatch(giver, [gives], stage, node))
        if source and gives == "tokens" and not spec.transform and _differ(source.node, node):
            raise spec.place.refuse(
                f"{source.name} and {stage.name} have different vocabularies. Send text."
            )
        by_default = node.streams_by_default and len(stage.inputs) == 1 and not spec.transform
        stream = by_default if spec.stream is None else spec.stream
        yield Edge(spec.name, spec.source, sends, gives, stream, spec.transform)


def read_params(stage: Stage, given: Mapping[str, Any]) -> Any:
    """A request's own prevail over the pipeline's."""
    return stage.node.read_params({**stage.spec.params, **given})


def _check_settings(stage: StageSpec, node: Node[Any]) -> None:
    try:
        node.read_params(stage.params)
    except RequestError as error:
        raise (stage.place / "params" / (error.param or "")).refuse(str(error)) from error
    chats = isinstance(node, GenerateNode) and node.chats
    for key in ("system", "remember"):
        if getattr(stage, key) and not chats:
            raise (stage.place / key).refuse(f"{stage.title} is not a chat model. Leave it out.")


def _check_edges(stage: StageSpec, edges: list[Edge]) -> None:
    names = [edge.name for edge in edges]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise (stage.place / "inputs").refuse(f"it names {twice} twice. Keep one.")


def _differ(first: Node[Any], second: Node[Any]) -> bool:
    if not (isinstance(first, GenerateNode) and isinstance(second, GenerateNode)):
        return False
    ours, theirs = (node.engine.intake.codec.tokenizer.backend for node in (first, second))
    return bool(ours.get_vocab() != theirs.get_vocab())


def _mismatch(giver: str, kinds: Collection[str], stage: StageSpec, node: Node[Any]) -> str:
    return (
        f"{giver} gives {_either(kinds)}, but {stage.name} ({stage.title}) takes "
        f"{_either(node.takes)}. Name another input, or add a transform."
    )


def _either(kinds: Collection[str]) -> str:
    return " or ".join(kinds) or "nothing"
