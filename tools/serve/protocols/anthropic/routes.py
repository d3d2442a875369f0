"""The routes of Anthropic's protocol."""

from dataclasses import replace

from ...card import ModelCard
from ...request import Request
from ..base import Json, Protocol, Writer, timestamp
from ..bodies import validate
from .answers import CountWriter, MessageWriter, error_body
from .requests import MessagesBody


def _message(fields: Json, card: ModelCard) -> tuple[Request, Writer]:
    return validate(MessagesBody, fields).translate(), MessageWriter(card.name)


def _count_tokens(fields: Json, card: ModelCard) -> tuple[Request, Writer]:
    request = validate(MessagesBody, fields).translate()
    return replace(request, max_tokens=0, stream=False), CountWriter(card.name)


def _model(card: ModelCard) -> Json:
    return {
        "type": "model",
        "id": card.name,
        "display_name": card.name,
        "created_at": timestamp(card.created),
        "lifecycle": "active",
        "precision": card.precision,
        "max_input_tokens": card.context,
        "max_tokens": card.max_new_tokens,
    }


def _models(card: ModelCard) -> Json:
    return {"data": [_model(card)], "has_more": False, "first_id": card.name, "last_id": card.name}


ANTHROPIC = Protocol(
    answering={"/v1/messages": _message, "/v1/messages/count_tokens": _count_tokens},
    describing={("GET", "/v1/models"): _models, ("GET", "/v1/models/{name:path}"): _model},
    error_body=error_body,
)
