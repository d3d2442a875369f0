"""The errors that a client is told of, and the log of those that it is not."""

import logging
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

logger = logging.getLogger("diffusion_lfm")


class ApiError(Exception):
    """A refusal with its HTTP status, and the parameter that is at fault. Each protocol gives it its own shape."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code

    def renamed(self, param_names: Mapping[str, str]) -> "ApiError":
        """The same error, with its parameter called what the client's protocol calls it."""
        if self.param is None or self.param not in param_names:
            return self
        param = param_names[self.param]
        return ApiError(str(self).replace(f"{self.param}: ", f"{param}: ", 1), param, self.status, self.code)


def internal_error() -> ApiError:
    return ApiError("The server failed on this request. Its log has the cause.", status=500)


def too_busy(cause: str) -> ApiError:
    return ApiError(f"{cause} Try again later.", status=429, code="rate_limit_exceeded")


def context_overflow(param: str, length: int, longest: int, cause: str) -> ApiError:
    """LiteLLM, LangChain and agents know an overflow by the first two phrases, and can then shorten their history."""
    message = (
        f"{param}: Input tokens exceed the configured limit, so the prompt is too long: {length} tokens > {longest} "
        f"maximum. That leaves no room for an answer in {cause}. Shorten it."
    )
    return ApiError(message, param, code="context_length_exceeded")


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Report what the engine's checks refuse in this block as the fault of a parameter."""
    try:
        yield
    except (ValueError, TypeError, RecursionError) as error:
        raise ApiError(f"{param}: {error}", param) from error


def forget_frames(error: BaseException) -> None:
    """Cut an error off from its stack frames, whose variables may hold a whole pass or the KV cache."""
    error.__traceback__ = None
    error.__cause__ = None
    error.__context__ = None


def log_failure(message: str, error: BaseException) -> None:
    """Log a traceback as text. A record with `exc_info` would keep its frames for as long as any handler keeps it."""
    logger.error("%s\n%s", message, "".join(traceback.format_exception(error)).rstrip())
    forget_frames(error)
