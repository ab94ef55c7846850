"""/openapi.json: the description of this server's routes."""

from functools import cache

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stretto.params import SAMPLING_NUMBERS, SamplingParams
from stretto.server.app import route_families
from stretto.server.core.service import Service
from stretto.server.description.loose_shapes import Conversation, Structure, Upload
from stretto.server.description.spec import (
    EVENTS,
    FORM,
    JSON,
    TEXT,
    Operation,
    build_spec,
    part_of,
    shape_of,
)
from stretto.server.dialects.anthropic_request import MessagesBody
from stretto.server.dialects.responses_request import ResponsesBody
from stretto.server.generation.chat_body import PROMPT_FIELDS, ChatBody
from stretto.server.generation.params import CAPS, NO_CAP, PLAIN_PARAMS
from stretto.server.options import ServerOptions
from stretto.server.pipelines.request import PipelineBody
from stretto.server.router import Router
from stretto.server.routes.adapters import LoadBody, UnloadBody
from stretto.server.routes.audio import AudioBody
from stretto.server.routes.completions import CompletionBody
from stretto.server.routes.embeddings import EmbeddingBody
from stretto.server.routes.images import IMAGE_PARAMS, ImageBody
from stretto.server.routes.rerank import RerankBody
from stretto.server.routes.speech import SPEECH_PARAMS, SpeechBody
from stretto.server.routes.tokenize import DetokenizeBody, TokenizeBody
from stretto.stages.diffuse.params import ImageParams
from stretto.stages.speak.params import SpeechParams

router = Router()

_BOUNDS = {
    name: (kind, NO_CAP if name in CAPS else low, high, is_optional)
    for name, (kind, low, high, is_optional) in SAMPLING_NUMBERS.items()
}
_THINKING = {"thinking_token_budget"}
_SAMPLING = shape_of(SamplingParams, PLAIN_PARAMS - _THINKING, _BOUNDS)
_BUDGET = shape_of(SamplingParams, _THINKING, _BOUNDS, "Budget")
_SPEAKING = shape_of(SpeechParams, SPEECH_PARAMS)
_PAINTING = shape_of(ImageParams, IMAGE_PARAMS)
_PROMPTING = part_of(ChatBody, PROMPT_FIELDS)
_QUESTION = [{"role": "user", "content": "Name the capital of France."}]
_STREAMS = (JSON, EVENTS)
_RERANK = Operation(
    "Documents in order of relevance, in Cohere's shape",
    (RerankBody,),
    {"query": "A pet", "documents": ["A cat purrs.", "Rain fell."]},
)

OPERATIONS = {
    "/v1/chat/completions": Operation(
        "The answer to a conversation",
        (_SAMPLING, _BUDGET, ChatBody, PipelineBody, Conversation, Structure),
        {"messages": _QUESTION, "max_tokens": 16},
        gives=_STREAMS,
    ),
    "/v1/completions": Operation(
        "The continuation of one or more prompts",
        (_SAMPLING, CompletionBody, Structure),
        {"prompt": "Once upon a time", "max_tokens": 16},
        gives=_STREAMS,
    ),
    "/v1/responses": Operation(
        "The answer to a conversation, in OpenAI's Responses API",
        (ResponsesBody,),
        {"input": _QUESTION, "max_output_tokens": 16},
        gives=_STREAMS,
    ),
    "/v1/responses/input_tokens": Operation(
        "The length of a response's prompt", (ResponsesBody,), {"input": _QUESTION}
    ),
    "/v1/messages": Operation(
        "The answer to a conversation, in Anthropic's Messages API",
        (MessagesBody,),
        {"messages": _QUESTION, "max_tokens": 16},
        gives=_STREAMS,
    ),
    "/v1/messages/count_tokens": Operation(
        "The length of a conversation's prompt", (MessagesBody,), {"messages": _QUESTION}
    ),
    "/tokenize": Operation(
        "The token ids of a text or a conversation",
        (TokenizeBody, _PROMPTING),
        {"prompt": "Once upon a time"},
    ),
    "/detokenize": Operation("The text of token ids", (DetokenizeBody,), {"tokens": [72, 105]}),
    "/v1/embeddings": Operation(
        "A vector for each text", (EmbeddingBody,), {"input": ["A cat purrs.", "Rain fell."]}
    ),
    "/v1/rerank": _RERANK,
    "/v2/rerank": _RERANK,
    "/v1/audio/transcriptions": Operation(
        "The text of a recording", (AudioBody, Upload), takes=FORM, gives=(*_STREAMS, TEXT)
    ),
    "/v1/audio/translations": Operation(
        "A recording's text in English", (AudioBody, Upload), takes=FORM, gives=(*_STREAMS, TEXT)
    ),
    "/v1/audio/speech": Operation(
        "Speech, as it is made",
        (SpeechBody, _SPEAKING),
        {"input": "Hello.", "response_format": "wav"},
        gives=("audio/*", EVENTS),
    ),
    "/v1/images/generations": Operation(
        "Images from a prompt",
        (ImageBody, _PAINTING),
        {"prompt": "A cat", "num_inference_steps": 4},
        gives=_STREAMS,
    ),
    "/v1/load_lora_adapter": Operation(
        "Loads an adapter from --lora-dir",
        (LoadBody,),
        {"lora_name": "poet", "lora_path": "poet"},
        gives=(TEXT,),
    ),
    "/v1/unload_lora_adapter": Operation(
        "Unloads an adapter", (UnloadBody,), {"lora_name": "poet"}, gives=(TEXT,)
    ),
    "/v1/models": Operation("The models, pipelines and adapters"),
    "/v1/models/{model}": Operation("One model"),
    "/v1/requests": Operation("The caller's open requests, and the use of the cache"),
    "/v1/requests/{id}/pause": Operation("Pauses a request, and frees its memory"),
    "/v1/requests/{id}/resume": Operation("Goes on with a paused request"),
    "/v1/requests/{id}/cancel": Operation("Ends a request with what it has so far"),
    "/health": Operation("Fails only if the server must be started again"),
    "/ready": Operation("Fails while new requests had better go elsewhere"),
    "/metrics": Operation("Figures for Prometheus", gives=(TEXT,)),
    "/": Operation("The playground", gives=("text/html",)),
    "/playground/{name}": Operation("A file of the playground, whose names vary", gives=("*/*",)),
    "/openapi.json": Operation("This description"),
}


@router.get("/openapi.json")
async def describe_routes(request: Request) -> Response:
    return Response(_spec(Service.of(request).options), media_type=JSON)


@cache
def _spec(options: ServerOptions) -> bytes:
    return msgspec.json.encode(build_spec(route_families(options), OPERATIONS))
