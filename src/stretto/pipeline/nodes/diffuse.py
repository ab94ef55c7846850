"""A model that paints."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from stretto.front.jobs import JobEngine
from stretto.media.values import from_plain, to_plain
from stretto.outputs import OmniRequestOutput
from stretto.pipeline.leg import Leg
from stretto.pipeline.nodes.node import Node, Pieces, check_keys, field_names, text_of
from stretto.stages.diffuse.params import ImageParams, ImageTraits


class DiffuseNode(Node[ImageParams]):
    engine: JobEngine

    def __init__(self, engine: JobEngine) -> None:
        self.engine = engine
        self.traits = ImageTraits(**engine.info.traits)
        self.takes = ("text",) if self.traits.takes_prompt else ()
        self.gives = ("image", "latents") if self.traits.gives_latents else ("image",)

    def read_params(self, given: Mapping[str, Any]) -> ImageParams:
        check_keys(given, field_names(ImageParams))
        return self.traits.resolve(ImageParams(**given))

    def needs_input(self, params: ImageParams) -> bool:
        return False

    async def run(self, leg: Leg, params: ImageParams) -> Pieces:
        if not (text := text_of(await leg.whole())) and leg.has_upstream:
            return
        kind = params.output_type
        params = self.traits.resolve(
            replace(
                params,
                prompt=to_plain("text", text or params.prompt),
                output_type="latents" if "latents" in leg.wanted else kind,
                partial_images=params.partial_images if leg.request.stream else 0,
            )
        )
        settings = {key: getattr(params, key) for key in ("seed", "size", "num_inference_steps")}
        with (
            self.engine.open(asdict(params) | {"adapter": self.adapter}, leg.priority) as job,
            leg.steering(job.set_paused),
        ):
            async for piece in job:
                output = OmniRequestOutput.from_diffusion(
                    leg.request.request_id,
                    from_plain("image", piece["images"]),
                    params.prompt,
                    settings | {"e2e_ms": leg.metrics().e2e_ms},
                    from_plain("latents", piece.get("latents")),
                    {key: piece[key] for key in ("indices", "preview") if key in piece},
                    kind,
                )
                is_last = "preview" not in piece and piece["indices"][-1] == params.n - 1
                yield replace(output, finished=is_last)
