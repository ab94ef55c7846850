"""Small diffusers pipelines built from a seed, a real one, and diffusers' own images."""

from functools import cache
from pathlib import Path

import numpy as np

from stretto.loading.hub import resolve_any_model

DDPM = "google/ddpm-cifar10-32"
SIDE = 32  # of every pipeline's own images
_WIDTH = 24  # of the text encoders
_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


@cache
def ddpm() -> Path:
    return resolve_any_model(DDPM)


def build_stable_diffusion(
    folder: Path, scheduler: str = "PNDMScheduler", safety: str | None = None
) -> Path:
    """`safety` gives it a checker that flags "everything" or "nothing"."""
    import diffusers
    import transformers

    checker, extractor = _safety_checker(safety) if safety else (None, None)
    diffusers.StableDiffusionPipeline(
        vae=_vae(),
        text_encoder=_text_encoder(transformers.CLIPTextModel),
        tokenizer=_tokenizer(),
        unet=_unet(cross_attention_dim=_WIDTH),
        scheduler=_scheduler(scheduler),
        safety_checker=checker,
        feature_extractor=extractor,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    return folder


def build_xl(folder: Path, kind: str = "StableDiffusionXLPipeline", **settings) -> Path:
    """A text-to-image pipeline that runs its own loop."""
    import diffusers
    import transformers

    getattr(diffusers, kind)(
        vae=_vae(),
        text_encoder=_text_encoder(transformers.CLIPTextModel),
        text_encoder_2=_text_encoder(transformers.CLIPTextModelWithProjection),
        tokenizer=_tokenizer(),
        tokenizer_2=_tokenizer(),
        unet=_unet(
            cross_attention_dim=2 * _WIDTH,
            addition_embed_type="text_time",
            addition_time_embed_dim=4,
            projection_class_embeddings_input_dim=6 * 4 + _WIDTH,
        ),
        scheduler=_scheduler("EulerAncestralDiscreteScheduler"),
        **settings,
    ).save_pretrained(folder)
    return folder


def build_flux(folder: Path) -> Path:
    """Its denoiser is a transformer, and some of that one's arguments have no rows."""
    import diffusers
    import transformers

    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=_WIDTH,
        pooled_projection_dim=_WIDTH,
        guidance_embeds=True,
        axes_dims_rope=(2, 2, 4),
    )
    t5 = transformers.T5Config(
        vocab_size=514, d_model=_WIDTH, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    )
    vae = _vae()
    vae.register_to_config(shift_factor=0.0)
    diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae,
        text_encoder=_text_encoder(transformers.CLIPTextModel),
        tokenizer=_tokenizer(),
        text_encoder_2=_randomise(transformers.T5EncoderModel(t5)),
        tokenizer_2=_tokenizer(),
        transformer=_randomise(transformer, gain=0.5),
    ).save_pretrained(folder)
    return folder


def build_unconditional(folder: Path, kind: str = "DDIMPipeline", channels: int = 3) -> Path:
    """`PNDMPipeline` runs its own loop."""
    import diffusers

    unet = diffusers.UNet2DModel(
        sample_size=SIDE,
        in_channels=channels,
        out_channels=channels,
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=4,
    )
    # Little noise, since a random denoiser removes none, and the image would saturate.
    scheduler = diffusers.DDIMScheduler(beta_end=0.0005)
    getattr(diffusers, kind)(_randomise(unet), scheduler).save_pretrained(folder)
    return folder


def save_image_adapter(folder: Path, model: Path, seed: int = 0, **settings) -> Path:
    """A LoRA on every layer that PEFT can adapt, in a folder for each component of the pipeline."""
    import peft
    import torch

    for name, component in _load(model).components.items():
        if name in ("unet", "transformer") or name.startswith("text_encoder"):
            kinds = torch.nn.Linear | torch.nn.Conv2d
            targets = [key for key, each in component.named_modules() if isinstance(each, kinds)]
            options = {"r": 2, "lora_alpha": 1, "init_lora_weights": False} | settings
            with torch.random.fork_rng():
                torch.manual_seed(seed)
                config = peft.LoraConfig(target_modules=targets, **options)
                peft.get_peft_model(component, config).save_pretrained(folder / name)
    return folder


def reference_images(
    folder: Path,
    seed: int,
    n: int = 1,
    size: str | None = None,
    lora: Path | None = None,
    **arguments,
) -> np.ndarray:
    """diffusers' own, as uint8 [n, height, width, 3]. `arguments` go to its pipeline's call.

    With `output_type="latent"` it returns the latents instead.
    """
    import torch

    pipeline = _reference_pipeline(folder, lora)
    if size:
        arguments["width"], arguments["height"] = map(int, size.split("x"))
    generators = (torch.Generator().manual_seed(seed + index) for index in range(n))
    outputs = [pipeline(generator=generator, **arguments).images[0] for generator in generators]
    return np.stack([o.numpy() if torch.is_tensor(o) else o.convert("RGB") for o in outputs])


def largest_difference(images: np.ndarray, expected: np.ndarray) -> int:
    assert (images.shape, images.dtype) == (expected.shape, np.uint8)
    return int(np.abs(images.astype(int) - expected).max())


@cache
def _reference_pipeline(folder: Path, lora: Path | None):
    """diffusers loads an adapter that is a file, and PEFT merges one that is a folder."""
    pipeline = _load(folder)
    if lora and lora.is_file():
        pipeline.load_lora_weights(lora.parent, weight_name=lora.name)
    elif lora:
        from peft import PeftModel

        for part in lora.iterdir():
            PeftModel.from_pretrained(getattr(pipeline, part.name), part).merge_and_unload()
    return pipeline


def _load(folder: Path):
    import diffusers

    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _randomise(module, gain: float = 1.0):
    """A convolution's scale must count its kernel too, or the activations grow at each layer."""
    import torch

    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(noise * gain / parameter[0].numel() ** 0.5)
            else:
                parameter.copy_(noise * 0.1 + (0 if name.endswith("bias") else 1))
    return module


def _scheduler(kind: str):
    import diffusers

    first = diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1, **_BETAS)
    return getattr(diffusers, kind).from_config({**first.config, "clip_sample": False})


def _unet(**settings):
    import diffusers

    unet = diffusers.UNet2DConditionModel(
        sample_size=SIDE // 2,
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        **settings,
    )
    return _randomise(unet)


def _vae():
    import diffusers

    vae = diffusers.AutoencoderKL(
        block_out_channels=(8, 16),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
        sample_size=SIDE,
    )
    return _randomise(vae, gain=0.6)


def _tokenizer():
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import CLIPTokenizer

    symbols = sorted(ByteLevel.alphabet())
    words = [*symbols, *(f"{s}</w>" for s in symbols), "<|startoftext|>", "<|endoftext|>"]
    vocab = {word: index for index, word in enumerate(words)}
    return CLIPTokenizer(vocab=vocab, merges=[], model_max_length=24)


def _text_encoder(kind):
    from transformers import CLIPTextConfig

    config = CLIPTextConfig(
        vocab_size=514,
        hidden_size=_WIDTH,
        projection_dim=_WIDTH,
        intermediate_size=40,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=24,
        bos_token_id=512,
        eos_token_id=513,
        pad_token_id=513,
    )
    return _randomise(kind(config))


def _safety_checker(flags: str):
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
    from transformers import CLIPConfig, CLIPImageProcessorPil

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    vision = sizes | {"image_size": 16, "patch_size": 8}
    config = CLIPConfig(text_config=sizes, vision_config=vision, projection_dim=8)
    checker = _randomise(StableDiffusionSafetyChecker(config))
    checker.concept_embeds_weights.data.fill_({"everything": -2, "nothing": 2}[flags])  # cosines
    return checker, CLIPImageProcessorPil(size=16, crop_size=16)
