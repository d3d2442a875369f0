"""The routes of OpenAI's protocol."""

from ...request import Request
from ..base import Json, ModelCard, Protocol, Writer, validate
from .answers import ChatWriter, CompletionWriter, error_body
from .requests import ChatBody, CompletionBody


def _chat(fields: Json, card: ModelCard) -> tuple[Request, Writer]:
    body = validate(ChatBody, fields)
    writer = ChatWriter(body.model or card.name, body.logprobs, bool(body.stream_options.include_usage))
    return body.translate(), writer


def _completion(fields: Json, card: ModelCard) -> tuple[Request, Writer]:
    body = validate(CompletionBody, fields)
    with_logprobs = body.logprobs is not None
    writer = CompletionWriter(body.model or card.name, with_logprobs, bool(body.stream_options.include_usage))
    return body.translate(), writer


def _model(card: ModelCard, name: str) -> Json:
    return {"id": name, "object": "model", "created": card.created, "owned_by": "diffusion-lfm"}


def _models(card: ModelCard) -> Json:
    return {"object": "list", "data": [_model(card, card.name)]}


OPENAI = Protocol(
    answering={"/v1/chat/completions": _chat, "/v1/completions": _completion},
    describing={"/v1/models": _models, "/v1/models/{name:path}": _model},
    error_body=error_body,
)
