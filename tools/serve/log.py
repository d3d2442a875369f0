"""The server's log: a line at its start, and one for each request. No line holds any of a client's text."""

import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .events import Usage
    from .server import Server

logger = logging.getLogger("diffusion_lfm.serve")


def show_log() -> None:
    """Write the lines to stderr, unless the command or another host of the server has a place for them."""
    logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        logger.addHandler(handler)


def log_start(host: str, port: int, server: "Server") -> None:
    logger.info(
        f"Serving OpenAI's, Anthropic's and Ollama's protocols on {host}, port {port}: up to "
        f"{server.limits.max_running} answers at once, {server.card.context:,} tokens for each with its prompt, "
        f"and {server.budgets.kv_cache >> 20:,} MiB for the KV cache."
    )


def log_request(route: str, status: int, usage: "Usage | None", code: str | None) -> None:
    """An error is logged by its code, since its message may quote the request."""
    line = f"{route} {status}"
    if code:
        line += f" {code}"
    if usage:
        line += f": {_describe(usage)}"
    logger.info(line)


def _describe(usage: "Usage") -> str:
    text = f"{usage.prompt_tokens} prompt tokens ({usage.cached_tokens} cached) in {usage.prompt_seconds:.2f} s"
    if usage.completion_tokens:
        seconds = usage.prompt_seconds + usage.answer_seconds
        speed = usage.completion_tokens / seconds
        text += f", {usage.completion_tokens} new in {usage.answer_seconds:.2f} s, {speed:.1f} tokens/s overall"
    return text
