"""`stretto serve`."""

import logging
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from stretto.cli.flags import MODEL_HELP, PrefillReplicas, RayAddress, Replicas, engine_command
from stretto.config import EngineConfig
from stretto.errors import ConfigError
from stretto.server.options import ServerOptions

LogFormat = Literal["text", "json"]


def _flag(group: str, text: str, metavar: str | None = None, **bounds: Any) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel=group, **bounds)


@engine_command(log_level=logging.INFO)
def serve(
    config: EngineConfig,
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL", help=f"{MODEL_HELP} Also a voice, as REPO:NAME."),
    ] = None,
    pipeline: Annotated[
        list[Path] | None,
        _flag("Models", "Serve this pipeline too. Repeat it for more.", "FILE"),
    ] = None,
    served_model_name: Annotated[
        list[str] | None,
        _flag("Models", "What requests call each model, in order. By default, MODEL.", "NAME"),
    ] = None,
    model_dir: Annotated[
        list[str] | None,
        _flag("Models", "Offer the models in this folder on demand. Repeat it for more.", "DIR"),
    ] = None,
    idle_timeout: Annotated[
        float, _flag("Models", "Unload an on-demand model that is unused this long.", "SECONDS")
    ] = ServerOptions.idle_timeout,
    lora_dir: Annotated[
        str | None, _flag("Models", "Let clients load adapters, from this folder only.", "DIR")
    ] = None,
    host: Annotated[str, _flag("Access", "The address to listen on.")] = ServerOptions.host,
    port: Annotated[
        int, _flag("Access", "0 takes any free one.", min=0, max=65535)
    ] = ServerOptions.port,
    api_key: Annotated[
        list[str] | None, _flag("Access", "Require this key. Repeat it for more.", "KEY")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None,
        _flag("Access", "Let pages from this origin call the API. Repeat it for more.", "ORIGIN"),
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None, _flag("Access", "Answer to this name too. Repeat it for more.", "HOST")
    ] = None,
    max_queue: Annotated[
        int, _flag("Operation", "Give 429 once this many are open beyond --max-num-seqs.")
    ] = ServerOptions.max_queue,
    drain_timeout: Annotated[
        float, _flag("Operation", "After SIGTERM, give open requests this long.", "SECONDS")
    ] = ServerOptions.drain_timeout,
    log_format: Annotated[LogFormat, _flag("Operation", "The form of the log's lines.")] = "text",
    otlp_traces_endpoint: Annotated[
        str | None, _flag("Operation", "Send OpenTelemetry spans to this collector.", "URL")
    ] = None,
    replicas: Replicas = None,
    prefill_replicas: PrefillReplicas = 0,
    ray_address: RayAddress = None,
) -> None:
    """Serve models over OpenAI's and Anthropic's HTTP APIs, with a playground.

    With no MODEL, it offers those on disk, and loads each at its first request.

    --revision, --chat-template, --mmproj, --lora, --max-model-len and --logits-processors are for
    the first model.
    """
    from stretto.server.lineup import Lineup
    from stretto.server.serve import serve as run_server
    from stretto.server.watch.log import log_as_json

    if log_format == "json":
        log_as_json()
    options = ServerOptions.from_keywords(
        host=host,
        port=port,
        api_key=api_key or (),
        allowed_origins=allowed_origins or (),
        allowed_hosts=allowed_hosts or (),
        max_queue=max_queue,
        drain_timeout=drain_timeout,
        lora_dir=lora_dir,
        model_dir=model_dir or (),
        idle_timeout=idle_timeout,
        otlp_traces_endpoint=otlp_traces_endpoint,
    )
    lineup = Lineup.of(config, models or (), served_model_name or (), pipeline or ())
    placements = (wanted.placement for wanted in lineup.wanted)
    counts = [replicas, prefill_replicas, *(p.replicas or p.prefill_replicas for p in placements)]
    if ray_address is None and not any(counts):
        run_server(lineup, options)
        return
    from stretto.cluster.layout import Scale
    from stretto.cluster.on_ray.command import fleet_on_ray

    if options.model_dirs:
        raise ConfigError("Replicas load no model on demand. Name each, in place of --model-dir.")
    scale = Scale(replicas, prefill_replicas)
    run_server(lineup, options, lambda port: fleet_on_ray(lineup, scale, ray_address, port))
