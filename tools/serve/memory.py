"""Divides the free memory between the KV cache and the requests, and keeps the requests within their share.

The scheduler keeps the KV cache within its own. What is left over is for the passes and the vision encoder.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ...engine.model.free_memory import available_memory
from .errors import ApiError, too_busy
from .limits import Limits
from .request import Request

KV_CACHE_SHARE = 0.5
REQUESTS_SHARE = 0.15

# These are generous estimates of what Python's objects, the tokenizer and llguidance take, in bytes.
_PER_BYTE_OF_TEXT = 64  # This holds while a request is parsed and tokenised.
_PER_BYTE_OF_JSON = 32
_PER_BYTE_OF_IMAGE = 2
_PER_PIXEL = 16  # Turning a picture upright and laying it over white takes four copies of it.
_PER_PROMPT_TOKEN = 64
_PER_ANSWER_TOKEN = 256
_PER_LOGPROB = 256
_PER_GRAMMAR = 1 << 20
_PER_BYTE_OF_SCHEMA = 128


class Budgets(NamedTuple):
    """The bytes that one server may use for each purpose."""

    kv_cache: int
    requests: int


def plan_memory(limits: Limits, device: torch.device, servers: int) -> Budgets:
    """Call it when the model is loaded, so that the weights count as used. So many `servers` share what is free."""
    kv_cache = KV_CACHE_SHARE * available_memory(device) / servers
    requests = REQUESTS_SHARE * available_memory(torch.device("cpu")) / servers
    return Budgets(
        kv_cache=limits.kv_cache_mib << 20 if limits.kv_cache_mib else int(kv_cache),
        requests=limits.requests_mib << 20 if limits.requests_mib else int(requests),
    )


def bytes_to_prepare(request: Request, body_bytes: int) -> int:
    """The memory that a request takes from being parsed until it has its sequences."""
    image_bytes = sum(len(image.base64) for image in request.images)
    return (body_bytes - image_bytes) * _PER_BYTE_OF_TEXT + image_bytes * _PER_BYTE_OF_IMAGE


def bytes_to_repeat(json_bytes: int) -> int:
    return json_bytes * _PER_BYTE_OF_JSON


def bytes_to_decode(pixels: int) -> int:
    return pixels * _PER_PIXEL


def bytes_to_answer(prompt_tokens: int, answer_tokens: int, logprobs: int, schema_bytes: int) -> int:
    """The memory that one answer may take outside the KV cache, with all its text kept for a client that is slow."""
    total = prompt_tokens * _PER_PROMPT_TOKEN + answer_tokens * _PER_ANSWER_TOKEN + logprobs * _PER_LOGPROB
    if schema_bytes:
        total += _PER_GRAMMAR + schema_bytes * _PER_BYTE_OF_SCHEMA
    return total


class RequestMemory:
    """The memory that all requests have reserved. Any thread may use it."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.reserved = 0
        self.lock = threading.Lock()

    @contextmanager
    def reservation(self) -> Iterator["Reservation"]:
        reservation = Reservation(self)
        try:
            yield reservation
        finally:
            reservation.close()


class Reservation:
    """One request's part of the memory. It is resized before the request takes more, and when it has let some go."""

    def __init__(self, memory: RequestMemory) -> None:
        self.memory = memory
        self.size = 0
        self.closed = False

    def resize(self, size: int) -> None:
        """Refuse the request if that much can never fit, or does not fit now."""
        memory = self.memory
        if size > memory.budget:
            raise ApiError(
                f"The request needs {size >> 20} MiB, and this server has {memory.budget >> 20} for all requests. "
                "Shorten it, scale its images down, lower n or max_tokens, or give the server a larger --requests-mib.",
                code="request_too_large",
            )
        with memory.lock:
            if self.closed:  # Its client has left while a thread was still preparing it.
                raise ApiError("The request has ended.")
            if memory.reserved - self.size + size > memory.budget:
                raise too_busy("The memory for waiting requests is full.")
            memory.reserved += size - self.size
            self.size = size

    def close(self) -> None:
        with self.memory.lock:
            self.memory.reserved -= self.size
            self.size = 0
            self.closed = True
