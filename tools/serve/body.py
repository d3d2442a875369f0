"""Reads a request's body as a JSON object, within the server's limits."""

from typing import Any

import anyio
from pydantic_core import from_json
from starlette.requests import Request as HttpRequest

from .errors import ApiError
from .limits import Limits
from .memory import Reservation

_TYPES_THAT_MAY_BE_JSON = ("application/json", "application/x-www-form-urlencoded", "")
"""`curl -d` labels JSON as a form, and some scripts give no type. A form on a web page can't send JSON in either way,
but it can as text/plain."""


async def receive_body(http: HttpRequest, limits: Limits, reservation: Reservation) -> bytearray:
    """The body's bytes, which count towards `reservation` as they arrive."""
    _check_type(http.headers.get("content-type", ""))
    _check_size(int(http.headers.get("content-length", 0)), limits)
    body = bytearray()
    with anyio.move_on_after(limits.client_seconds):
        async for part in http.stream():
            _check_size(len(body) + len(part), limits)
            reservation.resize(len(body) + len(part))
            body += part
        return body
    raise ApiError(f"The body took over {limits.client_seconds} seconds to arrive.", status=408)


def parse_body(body: bytearray) -> dict[str, Any]:
    try:
        fields = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from error
    if not isinstance(fields, dict):
        raise ApiError("The body must be a JSON object.")
    return fields


def _check_type(content_type: str) -> None:
    media_type = content_type.partition(";")[0].strip().lower()
    if media_type not in _TYPES_THAT_MAY_BE_JSON:
        raise ApiError("The body must be JSON. Send it with 'Content-Type: application/json'.", status=415)


def _check_size(size: int, limits: Limits) -> None:
    if size > limits.max_body_kib << 10:
        raise ApiError(f"The body is over the limit of {limits.max_body_kib} KiB. Shorten it.", status=413)
