"""What one server takes on. Each limit is a flag of the command."""

from dataclasses import dataclass, field, fields
from typing import Any


def flag_name(limit: str) -> str:
    return "--" + limit.replace("_", "-")


def _limit(default: int, text: str, minimum: int = 1) -> Any:
    return field(default=default, metadata={"help": f"{text} (default: {default})", "minimum": minimum})


def _memory_limit(text: str) -> Any:
    return field(default=None, metadata={"help": text, "minimum": 1})


@dataclass(frozen=True)
class Limits:
    max_running: int = _limit(16, "answers that are written at once")
    max_queue: int = _limit(128, "answers that may wait; beyond them, 429", minimum=0)
    max_context: int = _limit(32_768, "tokens of a prompt and its answer, if the backbone has room for so many")
    max_new_tokens: int = _limit(4096, "tokens of an answer")
    max_body_kib: int = _limit(2048, "size of a request; beyond it, 413")
    kv_cache_mib: int | None = _memory_limit("memory for keys and values (default: half of what the model leaves free)")
    prefix_cache_mib: int = _limit(1024, "how much of that may keep the prefixes of finished requests", minimum=0)
    requests_mib: int | None = _memory_limit(
        "memory for requests' bodies, grammars, images and answers (default: 15%% of what the model leaves free)"
    )
    client_seconds: int = _limit(60, "time that a client has to send its request, or to make room for a chunk")
    shutdown_seconds: int = _limit(600, "time that requests have to finish after SIGTERM")

    def __post_init__(self) -> None:
        for limit in fields(self):
            value = getattr(self, limit.name)
            minimum = limit.metadata["minimum"]
            if value is not None and value < minimum:
                raise ValueError(f"{flag_name(limit.name)} must be at least {minimum}, not {value}.")

    @property
    def places(self) -> int:
        """The number of answers that the server holds at once, running or waiting."""
        return self.max_running + self.max_queue
