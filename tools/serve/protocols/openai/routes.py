"""The routes of OpenAI's protocols."""

from ...card import ModelCard
from ...request import Request
from ..base import Json, Protocol, Writer
from ..bodies import validate
from .answers import ChatWriter, CompletionWriter, error_body
from .requests import ChatBody, CompletionBody
from .responses.answers import ResponseWriter
from .responses.requests import ResponseBody


def _chat(fields: Json, card: ModelCard) -> tuple[Request, Writer]:
    body = validate(ChatBody, fields)
    return body.translate(), ChatWriter(card.name, body.logprobs, body.stream_options.include_usage)


def _completion(fields: Json, card: ModelCard) -> tuple[Request, Writer]:
    body = validate(CompletionBody, fields)
    return body.translate(), CompletionWriter(card.name, body.logprobs is not None, body.stream_options.include_usage)


def _response(fields: Json, card: ModelCard) -> tuple[Request, Writer]:
    return validate(ResponseBody, fields).translate(), ResponseWriter(card.name, fields)


def _model(card: ModelCard) -> Json:
    return {
        "id": card.name,
        "object": "model",
        "created": card.created,
        "owned_by": "diffusion-lfm",
        "precision": card.precision,
        "context_length": card.context,
        "max_model_len": card.context,  # Clients that were written for vLLM look for the context here.
    }


def _models(card: ModelCard) -> Json:
    return {"object": "list", "data": [_model(card)]}


OPENAI = Protocol(
    answering={"/v1/chat/completions": _chat, "/v1/completions": _completion, "/v1/responses": _response},
    describing={("GET", "/v1/models"): _models, ("GET", "/v1/models/{name:path}"): _model},
    error_body=error_body,
)
