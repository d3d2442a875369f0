"""The routes of Ollama's protocol."""

import hashlib

from ...card import ModelCard
from ...request import Request
from ..base import Json, Protocol, Writer, timestamp
from ..bodies import validate
from .answers import ChatWriter, GenerateWriter, error_body
from .requests import ChatBody, GenerateBody

VERSION = "0.13.0"
"""Clients decide by Ollama's version whether they may send tools, schemas, `think` and `logprobs`."""

_NEVER = "9999-01-01T00:00:00Z"


def _chat(fields: Json, card: ModelCard) -> tuple[Request, Writer]:
    return validate(ChatBody, fields).translate(), ChatWriter(card.name)


def _generate(fields: Json, card: ModelCard) -> tuple[Request, Writer]:
    return validate(GenerateBody, fields).translate(), GenerateWriter(card.name)


def _details(card: ModelCard) -> Json:
    return {"family": card.architecture, "families": [card.architecture], "quantization_level": card.precision}


def _model(card: ModelCard) -> Json:
    return {
        "name": card.name,
        "model": card.name,
        "modified_at": timestamp(card.created),
        "size": card.weight_bytes,
        # Clients use it only to tell models apart, so it is not worth reading the weights for.
        "digest": hashlib.sha256(f"{card.name} {card.precision}".encode()).hexdigest(),
        "details": _details(card),
    }


def _tags(card: ModelCard) -> Json:
    return {"models": [_model(card)]}


def _running(card: ModelCard) -> Json:
    return {"models": [_model(card) | {"expires_at": _NEVER, "context_length": card.context}]}


def _show(card: ModelCard) -> Json:
    capabilities = {"completion": True, "tools": True, "thinking": card.thinks, "vision": card.reads_images}
    return {
        "modified_at": timestamp(card.created),
        "template": card.chat_template,
        "details": _details(card),
        "model_info": {"general.architecture": card.architecture, f"{card.architecture}.context_length": card.context},
        "capabilities": [name for name, is_there in capabilities.items() if is_there],
    }


def _version(card: ModelCard) -> Json:
    return {"version": VERSION}


OLLAMA = Protocol(
    answering={"/api/chat": _chat, "/api/generate": _generate},
    describing={
        ("GET", "/api/tags"): _tags,
        ("GET", "/api/ps"): _running,
        ("POST", "/api/show"): _show,
        ("GET", "/api/version"): _version,
    },
    error_body=error_body,
)
