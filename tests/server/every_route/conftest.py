"""A small random model with the awkward habits of real ones, which says what a test tells it to."""

import pytest

from stretto.config import EngineConfig
from tests.server.every_route.wire import CHATS, ROUTES, serving_with_its_worker
from tests.support.chat_templates import THINKER
from tests.support.models import FAMILIES, build_model
from tests.text import vocabularies
from tests.worker.puppet import PUPPET

_STRICT = (
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('One only') }}{% endif %}"
    "{% if m.content == 'swordfish' %}{{ raise_exception('No fish here') }}{% endif %}"
    "{% endfor %}"
)


@pytest.fixture(params=ROUTES)
def route(request):
    return request.param


@pytest.fixture(params=CHATS)
def dialect(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture(scope="session")
def pieces():
    return vocabularies.sentencepiece(prepends=False)


@pytest.fixture(scope="session")
def awkward(pieces, tmp_path_factory):
    """It has SentencePiece, three end tokens, and a strict template that thinks and writes BOS."""
    folder = tmp_path_factory.mktemp("awkward")
    vocabularies.save(folder, pieces, chat_template="{{ bos_token }}" + _STRICT + THINKER)
    sizes = {"vocab_size": pieces.get_vocab_size(), "max_position_embeddings": 2**16}
    recipe = FAMILIES["llama"].but(**sizes, eos_token_id=pieces.token_to_id("<image>"))
    build_model(folder, recipe)
    generation = f'{{"eos_token_id": {pieces.token_to_id("<|im_end|>")}}}'
    (folder / "generation_config.json").write_text(generation)
    return str(folder)


@pytest.fixture(scope="module")
def small(awkward):
    config = EngineConfig(
        awkward, threads=1, cache_memory="16MiB", max_model_len=512, logits_processors=[PUPPET]
    )
    with serving_with_its_worker(config) as running:
        yield running


@pytest.fixture(scope="session")
def saying(pieces):
    """The fields that make the model begin with exactly this text, and that cap it there."""

    def fields(text):
        token_ids = pieces.encode(f"<s>{text}", add_special_tokens=False).ids[1:]
        return {"extra_args": {"say": token_ids}, "max_tokens": len(token_ids)}

    return fields
