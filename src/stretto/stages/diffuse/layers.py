"""Finds the layers that adapters and quantising work on."""

from torch import nn

Layer = nn.Linear | nn.Conv2d

DENOISERS = ("unet", "transformer")


def is_denoiser_or_text_encoder(component: str) -> bool:
    return component in DENOISERS or component.startswith("text_encoder")


def layers_of(model: nn.Module) -> dict[str, Layer]:
    """Those that are called, and then do nothing but their product."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, Layer)
        and type(layer).forward in (nn.Linear.forward, nn.Conv2d.forward)
        and getattr(layer, "groups", 1) == 1
        # The owners of these two read their weights, and never call them.
        and not isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear)
        and not name.endswith("Conv2d_0")
    }
