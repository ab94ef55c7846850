"""Chooses the model for a request that names none."""

from collections.abc import Sequence

from stretto.errors import RequestError
from stretto.front.tasks import Use, describe_use, wrong_use
from stretto.server.demand.offer import Offer
from stretto.server.served.model import Served

Entry = Served | Offer

# Many clients can send no other name. These are beginnings, since dates and sizes get appended.
_STAND_INS: dict[Use, tuple[str, ...]] = {
    "chat": ("claude-",),
    "transcribe": ("whisper-1", "gpt-transcribe", "gpt-4o-transcribe", "gpt-4o-mini-transcribe"),
    "embed": ("text-embedding-",),
    "speak": ("tts-1", "gpt-4o-mini-tts"),
    "diffuse": ("dall-e-", "gpt-image-", "chatgpt-image-"),
}


def is_stand_in(name: str, use: Use) -> bool:
    """Whether it is OpenAI's or Anthropic's name for a model of that use."""
    return name.startswith(_STAND_INS.get(use, ()))


def fit(model: Entry, use: Use) -> int | None:
    """How well it suits, from 0, or `None`. A chat model can embed, but is not made for that."""
    if use == "chat" and "generate" in model.uses:
        use = "generate"
    if use in model.uses:
        return model.uses.index(use)
    return 1 + model.uses.index("embed") if use == "score" and "embed" in model.uses else None


def best_suited(tiers: Sequence[Sequence[Entry]], use: Use) -> list[Entry]:
    """At least one. Among those that suit equally well, the earliest tier wins."""
    models = [(tier, model) for tier, members in enumerate(tiers) for model in members]
    ranked = [((rank, tier), m) for tier, m in models if (rank := fit(m, use)) is not None]
    if ranked:
        best = min(rank for rank, _ in ranked)
        return [model for rank, model in ranked if rank == best]
    if len(models) == 1:
        raise wrong_use(models[0][1].uses, use)
    raise RequestError(
        f"No model here can {describe_use(use)}. Add one to `stretto serve`, which has "
        f"{', '.join(model.name for _, model in models)}.",
        "model",
    )


def only_one(models: Sequence[Entry], use: Use) -> Entry:
    if len(models) > 1:
        raise RequestError(
            f"Several models here can {describe_use(use)}, so set model to one of them: "
            f"{', '.join(model.name for model in models)}.",
            "model",
        )
    return models[0]
