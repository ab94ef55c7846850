"""SmolVLM and Idefics3: a Llama that reads a picture as tiles, each through a SigLIP tower."""

from dataclasses import dataclass

from stretto.backends.ops import Ops, T
from stretto.models.llama import Llama, LlamaConfig, read_llama, text_settings
from stretto.models.model import Weights
from stretto.models.settings import Settings
from stretto.models.siglip import Siglip, SiglipConfig, read_siglip

# The published configs leave out whatever equals these.
_TEXT_DEFAULTS = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
_TOWER_DEFAULTS = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


@dataclass(frozen=True)
class Idefics3Config:
    text: LlamaConfig
    vision: SiglipConfig


def read_idefics3(settings: Settings, max_model_len: int | None) -> Idefics3Config:
    text = text_settings(settings.with_values(model_type="llama")).with_defaults(**_TEXT_DEFAULTS)
    if text.text("model_type", "llama") != "llama":
        raise text.refuse("model_type", "llama for the text model")
    vision = read_siglip(settings, merge=settings.count("scale_factor", 2), **_TOWER_DEFAULTS)
    return Idefics3Config(read_llama(text, max_model_len), vision)


class Idefics3(Llama):
    def __init__(self, c: Idefics3Config, weights: Weights) -> None:
        super().__init__(c.text, weights, "model.text_model")
        outputs = {"model.connector.modality_projection.proj": self.width}
        self.projection = weights.linear(outputs, c.vision.tower.merged_width)
        self.encoder = Siglip(c.vision, weights, "model.vision_model", self.connect, c.text)

    def connect(self, ops: Ops[T], merged: T) -> T:
        return ops.linear(merged, self.projection)

    def before_layer(self, ops: Ops[T], x: T, layer: int) -> T:
        return x if layer else ops.splice(x)
